"""The steps that every scheme shares: list, choose, download, unpack, name and digest."""

import errno
import tempfile
from collections.abc import Callable, Collection
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

from triton_lora.api.addresses import Address, parse_address
from triton_lora.errors import Outage, Refusal
from triton_lora.sources.access import Access
from triton_lora.sources.digest import digest_files
from triton_lora.sources.engines import Content, content_of
from triton_lora.sources.filetypes import ARCHIVES, file_type
from triton_lora.sources.folders import Folder, Scratch
from triton_lora.sources.limits import Kind
from triton_lora.sources.origin import Origin, Transfer, changed_meanwhile
from triton_lora.sources.schemes.volume import VolumeFolder
from triton_lora.sources.selection import choose, named_by_content, sole_archive

_MAX_NAME_BYTES = 255


class Fetched:
    def __init__(
        self,
        path: Path,
        resolved: str,
        digest: str | Callable[[], str],
        content: Content = "model",
    ) -> None:
        self.path = path
        self.content = content
        """For a base, what the source held."""
        self.resolved = resolved
        """The address, pinned to a commit or a digest where its scheme has them. No query."""
        self._digest = digest

    @cached_property
    def digest(self) -> str:
        return self._digest if isinstance(self._digest, str) else self._digest()


def fetch(
    uri: str,
    into: Path,
    *,
    kind: Kind,
    access: Access,
    expected_digest: str | None = None,
    room: int | None = None,
) -> Fetched:
    """Fills `into`, which must be new or empty, with the files that matter under stable names.

    A failure leaves it empty. A local path counts as an address only under unrestricted access.
    """
    source = parse_address(uri) if "://" in uri or access.allowed is not None else Path(uri)
    into.mkdir(parents=True, exist_ok=True)
    if any(into.iterdir()):
        raise FileExistsError(errno.EEXIST, "The folder to fetch into is not empty", str(into))
    with tempfile.TemporaryDirectory(prefix=".", dir=into) as scratch:
        transfer = Transfer(str(source), kind, access, Path(scratch), room=room)
        files, pinned = gather(source, transfer)
        digest = digest_files(files)
        if expected_digest not in (None, digest):
            raise Refusal(
                "DigestMismatch",
                f"The files at {source} have the digest {digest}, not {expected_digest}: "
                "restore the files, or correct the digest.",
            )
        arrange(files, into)
    return Fetched(into, pinned or str(source), digest, transfer.content)


def gather(source: Address | Path, transfer: Transfer) -> tuple[dict[str, Path], str | None]:
    """The files that matter by stable name, in the transfer's scratch, and the pinned address."""
    try:
        origin = open_origin(source, transfer)
        files = named_by_content(_download(origin, transfer))
        _require_plain_names(files, transfer.place)
        return files, origin.pinned
    except OSError as error:
        raise Outage(
            "StorageFailed",
            f"Cannot copy {transfer.place} ({error.strerror}): "
            "check the volumes, and that there is room for it.",
        ) from error


def arrange(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.rename(folder / name)


def _require_plain_names(names: Collection[str], place: str) -> None:
    """Side files keep their names, and an archive or a bucket allows more than a disk does."""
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
            _confirm(origin, [single], transfer)
            return _unpack(get(single), transfer)
    choice = choose(origin.sizes, single, transfer.kind, get, transfer.place)
    transfer.content = content_of(origin.sizes, choice)
    origin.announce([name for name in choice.values() if name != single], transfer)
    files = {stable: get(name) for stable, name in choice.items()}
    _confirm(origin, list(choice.values()), transfer)
    return files


def _unpack(archive: Path, transfer: Transfer) -> dict[str, Path]:
    from triton_lora.sources.archives import Unpacker

    members = Scratch(Unpacker(transfer).unpack(archive))
    archive.unlink()
    choice = choose(members.sizes, None, transfer.kind, members.get, transfer.place)
    transfer.content = content_of(members.sizes, choice)
    return {stable: members.get(name) for stable, name in choice.items()}


def _confirm(origin: Origin, names: list[str], transfer: Transfer) -> None:
    if origin.changed(names):
        raise changed_meanwhile(transfer.place)
