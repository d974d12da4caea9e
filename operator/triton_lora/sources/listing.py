"""Which files a source would give, without downloading its weights."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_lora.api.addresses import parse_address
from triton_lora.sources.fetching import open_origin
from triton_lora.sources.origin import Access, Kind, Transfer
from triton_lora.sources.selection import choose, sole_archive
from triton_lora.sources.tree import Tree


def stable_names(uri: str, scratch: Path, *, kind: Kind, access: Access) -> set[str] | None:
    """Returns the stable names that a fetch would give, or None for a single file or archive."""
    address = parse_address(uri)
    with TemporaryDirectory(dir=scratch) as folder:
        transfer = Transfer(str(address), kind, access, Path(folder))
        origin = open_origin(address, transfer)
        if origin.named or sole_archive(origin.sizes, kind):
            return None
        return set(choose(Tree(origin.sizes, cache(origin.get), transfer.place), None, kind))
