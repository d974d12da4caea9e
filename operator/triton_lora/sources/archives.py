"""Unpacks untrusted zip and tar files.

A member's name never becomes a path: its bytes go to a file that we name.
"""

import gzip
import io
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from triton_lora.errors import Refusal
from triton_lora.lora.layouts.folders import is_clutter
from triton_lora.sources.filetypes import file_type
from triton_lora.sources.origin import MIB, Transfer

# Trained weights shrink by less than half, and deflate reaches 1000 to 1 on zeros.
_MAX_RATIO = 100
_ANY_RATIO_BELOW = 64 * MIB
# Python holds a zip's directory and a tar's extended headers in memory: 50,000 entries of 300 B.
_MAX_HEADER_BYTES = 16 * MIB
_MAX_NAME_LENGTH = 1024
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    ValueError,
    IndexError,
    OverflowError,
    RuntimeError,
)


class Unpacker:
    """Unpacks archives within limits that apply to their sum, as for the layers of an image."""

    def __init__(self, transfer: Transfer, *, skip_links: bool = False) -> None:
        self.skipped: list[str] = []
        """The links and devices of the last archive."""
        self._transfer = transfer
        self._skip_links = skip_links
        self._members = 0
        self._packed = 0
        self._unpacked = 0

    def unpack(self, archive: Path) -> dict[str, Path]:
        self._packed += archive.stat().st_size
        self.skipped = []
        kind = file_type(archive)
        try:
            if kind == "zip":
                return dict(self._zip(archive))
            with gzip.open(archive) if kind == "gzip" else archive.open("rb") as stream:
                return dict(self._tar(stream))
        except _DAMAGE as error:
            raise self._corrupt(str(error)[:200] or "it ends early") from error

    def _zip(self, archive: Path) -> Iterator[tuple[str, Path]]:
        with archive.open("rb") as file, zipfile.ZipFile(metered := self._metered(file)) as source:
            metered.allowance += self._packed
            # Windows' own zip tool has written backslashes.
            members = [(member.filename.replace("\\", "/"), member) for member in source.infolist()]
            for name, member in members:
                self._admit(name, member.file_size)
                if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
                    raise self._unsafe(name)
                if member.flag_bits & 1:
                    raise self._corrupt("it is encrypted")
                # zipfile puts no bound on what one read of the other methods expands to.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise self._corrupt("it is compressed with something other than deflate")
                if member.header_offset < 0:
                    raise self._corrupt("its start is missing")
            for name, member in members:
                if not name.endswith("/") and not is_clutter(_normal(name)):
                    with source.open(member) as content:
                        yield _normal(name), self._save(content)

    def _tar(self, stream: io.BufferedIOBase) -> Iterator[tuple[str, Path]]:
        metered = self._metered(stream)
        with tarfile.open(fileobj=metered, mode="r:") as source:
            for member in source:
                self._admit(member.name, member.size)
                if member.isreg() and (content := source.extractfile(member)):
                    metered.allowance += member.size
                    yield _normal(member.name), self._save(content)
                elif not member.isdir():
                    if not self._skip_links:
                        raise self._unsafe(member.name)
                    self.skipped.append(_normal(member.name))
                metered.allowance += 3 * tarfile.BLOCKSIZE
            has_end_marker = stream.tell() >= source.offset + tarfile.BLOCKSIZE
            if not has_end_marker and not isinstance(stream, gzip.GzipFile):
                raise self._corrupt("it ends early")
        # tarfile takes a damaged header for the end, and gzip checks its sum only at the end.
        while rest := metered.read(MIB):
            if any(rest):
                raise self._corrupt("a member's header is damaged")

    def _metered(self, stream: io.BufferedIOBase) -> "_Metered":
        refusal = self._bomb(f"has over {_MAX_HEADER_BYTES // MIB} MiB of headers")
        return _Metered(stream, _MAX_HEADER_BYTES, refusal)

    def _admit(self, name: str, size: int) -> None:
        """Checks a member's name and declared size, before any of it is read."""
        if name.startswith("/") or ".." in name.replace("\\", "/").split("/"):
            raise self._unsafe(name, "lies outside its folder")
        if size < 0 or len(name) > _MAX_NAME_LENGTH:
            raise self._corrupt("a member's header is damaged")
        self._members += 1
        self._unpacked += size
        self._transfer.limits.check_files(self._members, self._transfer.place)
        self._transfer.limits.check_bytes(self._unpacked, f"{self._transfer.place}, unpacked,")
        if self._unpacked > max(_ANY_RATIO_BELOW, _MAX_RATIO * self._packed):
            raise self._bomb(f"unpacks to over {_MAX_RATIO} times its size")

    def _save(self, content: IO[bytes]) -> Path:
        path = self._transfer.new_path()
        with path.open("wb") as file:
            shutil.copyfileobj(content, file, MIB)
        return path

    def _unsafe(self, name: str, fault: str = "is a link or a device") -> Refusal:
        return Refusal(
            "UnsafeArchive",
            f"{self._transfer.place} holds {name[:120]!r}, which {fault}: "
            "pack only regular files, by relative names.",
        )

    def _bomb(self, what: str) -> Refusal:
        return Refusal(
            "SourceTooLarge", f"{self._transfer.place} {what}: pack only the model's own files."
        )

    def _corrupt(self, cause: str) -> Refusal:
        return Refusal(
            "CorruptArchive",
            f"Cannot unpack {self._transfer.place} ({cause}): "
            "pack it again as a plain .zip or .tar.gz.",
        )


@dataclass(eq=False)
class _Metered(io.RawIOBase):
    """A stream that refuses a read beyond its allowance, before the memory is allocated."""

    stream: io.BufferedIOBase
    allowance: int
    refusal: Refusal

    def read(self, size: int = -1, /) -> bytes:
        if size > self.allowance:
            raise self.refusal
        data = self.stream.read(size if size >= 0 else self.allowance)
        self.allowance -= len(data)
        return data

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return self.stream.seek(offset, whence)


def _normal(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))
