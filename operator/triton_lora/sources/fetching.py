"""The steps that every scheme shares: list, choose, download, unpack, name and digest."""

import errno
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

from triton_lora.api.addresses import Address, parse_address
from triton_lora.errors import Outage, Refusal
from triton_lora.sources.digest import digest_files
from triton_lora.sources.engines import content_of
from triton_lora.sources.filetypes import ARCHIVES, file_type
from triton_lora.sources.folders import Folder, Scratch, VolumeFolder
from triton_lora.sources.origin import Access, Content, Kind, Origin, Transfer
from triton_lora.sources.selection import choose, named_by_content, sole_archive
from triton_lora.sources.tree import Tree

_MAX_NAME_BYTES = 255


@dataclass(frozen=True)
class Fetched:
    path: Path
    resolved: str
    """The address without its query, pinned to a commit or a digest if its scheme has them."""
    compute_digest: Callable[[], str]
    content: Content = "model"
    """For a base, what the source held."""

    @cached_property
    def digest(self) -> str:
        return self.compute_digest()


def fetch(
    uri: str,
    into: Path,
    *,
    kind: Kind,
    access: Access,
    expected_digest: str | None = None,
    room: int | None = None,
) -> Fetched:
    """Fills `into`, which must be new or empty, with the needed files under stable names.

    A failure leaves it empty. A local path counts as an address only under unrestricted access.
    """
    source = parse_address(uri) if "://" in uri or access.allowed is not None else Path(uri)
    into.mkdir(parents=True, exist_ok=True)
    if any(into.iterdir()):
        raise FileExistsError(errno.EEXIST, "The folder to fetch into is not empty", str(into))
    with tempfile.TemporaryDirectory(prefix=".", dir=into) as scratch:
        transfer = Transfer(str(source), kind, access, Path(scratch), room=room)
        files, resolved = gather(source, transfer)
        digest = digest_files(files)
        if expected_digest not in (None, digest):
            raise Refusal(
                "DigestMismatch",
                f"The files at {source} have the digest {digest}, not {expected_digest}: "
                "restore the files, or correct the digest.",
            )
        arrange(files, into)
    return Fetched(into, resolved, lambda: digest, transfer.content)


def gather(source: Address | Path, transfer: Transfer) -> tuple[dict[str, Path], str]:
    """Downloads to scratch, and returns the files by stable name and the pinned address."""
    try:
        origin = open_origin(source, transfer)
        files = named_by_content(_download(origin, transfer))
        _require_plain_names(files, transfer.place)
        return files, origin.pinned or str(source)
    except OSError as error:
        raise Outage(
            "StorageFailed",
            f"Cannot copy {transfer.place} ({error.strerror}): "
            "check the volumes, and that they have enough free space.",
        ) from error


def arrange(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.rename(folder / name)


def _require_plain_names(names: Collection[str], place: str) -> None:
    """Refuses names that an archive or a bucket allows, but a disk does not."""
    for name in names:
        # With a line break, one name could pass for two files in the digest.
        if (
            not name.isprintable()
            or any(len(part.encode()) > _MAX_NAME_BYTES for part in name.split("/"))
            or any(str(folder) in names for folder in PurePosixPath(name).parents)
        ):
            raise Refusal(
                "CorruptSource", f"{name[:120]!r} in {place} cannot be a file's name: rename it."
            )


def open_origin(source: Address | Path, transfer: Transfer) -> Origin:
    if isinstance(source, Path):
        return Folder(source, transfer)
    if source.scheme == "hf":
        from triton_lora.sources.schemes.hub import HubFiles

        return HubFiles(source, transfer)
    if source.scheme == "https":
        from triton_lora.sources.schemes.https import download_file

        return download_file(source, transfer)
    if source.scheme == "oci":
        from triton_lora.sources.schemes.oci import Artifact

        return Artifact(source, transfer)
    if source.scheme == "pvc":
        return VolumeFolder(source, transfer)
    from triton_lora.sources.schemes.s3 import S3Objects

    return S3Objects(source, transfer)


def _download(origin: Origin, transfer: Transfer) -> dict[str, Path]:
    get = cache(origin.get)
    single = origin.named or sole_archive(origin.sizes, transfer.kind)
    if single:
        origin.announce([single], transfer)
        if file_type(get(single)) in ARCHIVES:
            from triton_lora.sources.archives import Unpacker

            origin.require_unchanged([single])
            origin = Scratch(Unpacker(transfer).unpack(get(single)))
            get(single).unlink()
            get, single = cache(origin.get), None
    choice = choose(Tree(origin.sizes, get, transfer.place), single, transfer.kind)
    transfer.content = content_of(origin.sizes, choice)
    origin.announce([name for name in choice.values() if name != single], transfer)
    files = {stable: get(name) for stable, name in choice.items()}
    origin.require_unchanged(choice.values())
    return files


def stable_names(uri: str, scratch: Path, *, kind: Kind, access: Access) -> set[str] | None:
    """Returns the stable names that a fetch would give, or None for a single file or archive."""
    address = parse_address(uri)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        transfer = Transfer(str(address), kind, access, Path(folder))
        origin = open_origin(address, transfer)
        if origin.named or sole_archive(origin.sizes, kind):
            return None
        return set(choose(Tree(origin.sizes, cache(origin.get), transfer.place), None, kind))
