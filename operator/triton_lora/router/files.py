"""The version folders of our python models: the router, and the engine models behind it."""

from importlib import resources


def router_files() -> dict[str, bytes]:
    """Returns the contents of its files, by name."""
    return _version_folder("triton_lora.router")


def engine_files(backend: str | None) -> dict[str, bytes]:
    """Returns the files that a ModelFolder's `code` stands for."""
    return _version_folder(f"triton_lora.backends.{backend}") if backend else {}


def _version_folder(package: str) -> dict[str, bytes]:
    modules = resources.files(package).joinpath("version").iterdir()
    code = {each.name: each.read_bytes() for each in modules if each.name.endswith(".py")}
    # A file of this name keeps Python from making the folder. Triton would take that for a change,
    # and reload the model with the next alias.
    return code | {"__pycache__": b""}
