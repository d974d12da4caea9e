"""The router's version folder."""

from importlib import resources


def router_files() -> dict[str, bytes]:
    """Returns the contents of its files, by name."""
    modules = resources.files(__package__).joinpath("version").iterdir()
    code = {each.name: each.read_bytes() for each in modules if each.name.endswith(".py")}
    # A file of this name keeps Python from making the folder. Triton would take that for a change,
    # and reload the router with the next alias.
    return code | {"__pycache__": b""}
