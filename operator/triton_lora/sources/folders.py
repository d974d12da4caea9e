"""Sources on a file system: a local path, a pvc:// volume, or files that were just unpacked."""

import os
import stat
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from triton_lora.api.addresses import Address
from triton_lora.errors import Refusal
from triton_lora.lora.extra_files import sentence_modules
from triton_lora.lora.layouts.folders import is_clutter
from triton_lora.sources.origin import (
    LIMITS,
    MIB,
    Kind,
    Limits,
    Origin,
    Transfer,
    changed_meanwhile,
)
from triton_lora.sources.selection import neighbours, stands_for_folder


class Scratch(Origin):
    """Files that are already downloaded or unpacked."""

    def __init__(self, files: dict[str, Path], named: str | None = None) -> None:
        self._files = files
        self.sizes = {name: path.stat().st_size for name, path in files.items()}
        self.named = named

    def get(self, name: str) -> Path:
        return self._files[name]

    def announce(self, names: Collection[str], transfer: Transfer) -> None:
        """Counts nothing: the bytes were counted when they were downloaded."""


class Folder(Origin):
    """A user's own files, which are copied and never moved."""

    def __init__(self, path: Path, transfer: Transfer) -> None:
        self._transfer = transfer
        self._files, self.named = list_path(path, transfer.kind, transfer.place, self._may_read)
        self._versions = {name: _version(path) for name, path in self._files.items()}
        self.sizes = {name: version[0] for name, version in self._versions.items()}

    def get(self, name: str) -> Path:
        with self._open(name) as source:
            return self._transfer.save(iter(lambda: source.read(MIB), b""))

    def require_unchanged(self, names: Collection[str]) -> None:
        if any(_version(self._files[name]) != self._versions[name] for name in names):
            raise changed_meanwhile(self._transfer.place)

    def _may_read(self, path: Path) -> bool:
        return True

    def _open(self, name: str) -> BinaryIO:
        try:
            # Without O_NONBLOCK, opening a pipe waits for a writer for ever.
            descriptor = os.open(self._files[name], os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise unreadable(error, f"{name} in {self._transfer.place}") from error
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise Refusal(
                "CorruptSource",
                f"{name} in {self._transfer.place} is not a regular file: replace it with one.",
            )
        return os.fdopen(descriptor, "rb")


def list_path(
    path: Path, kind: Kind, place: str, may_read: Callable[[Path], bool] = lambda _: True
) -> tuple[dict[str, Path], str | None]:
    """Lists a folder, or a file with its neighbours. Also returns the name, if it is a file."""
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            return _walk(path, LIMITS[kind], place, may_read), None
        neighbour = [path.parent / name for name in neighbours(path.name, kind)]
        if stands_for_folder(path.name, kind):
            neighbour += _siblings(path, may_read)
        files = [path, *(other for other in neighbour if may_read(other) and other.is_file())]
    except OSError as error:
        raise unreadable(error, place) from error
    return {file.relative_to(path.parent).as_posix(): file for file in files}, path.name


def _siblings(path: Path, may_read: Callable[[Path], bool]) -> list[Path]:
    """Returns the files of a file's folder and of its modules, but of no other subfolder."""
    found, modules = list(path.parent.glob("*")), path.with_name(sentence_modules.MODULES)
    if may_read(modules) and modules.is_file():
        for name in sentence_modules.module_folders(modules, "CorruptSource"):
            found += path.with_name(name).rglob("*")
    return found


def real_path(path: Path) -> Path:
    """Resolves links. Unlike `Path.resolve`, it does not raise on a loop."""
    return Path(os.path.realpath(path))


def unreadable(error: OSError, place: str) -> Refusal:
    if isinstance(error, PermissionError):
        return Refusal("SourceDenied", f"{place} is not readable: give this user read access.")
    return Refusal("SourceNotFound", f"Cannot find {place} ({error.strerror}): check the path.")


def _walk(
    top: Path, limits: Limits, place: str, may_read: Callable[[Path], bool]
) -> dict[str, Path]:
    files: dict[str, Path] = {}
    # Each folder is queued with its ancestors, to detect a link that loops.
    pending = deque([(top, frozenset([real_path(top)]))])
    count = 0
    while pending:
        folder, above = pending.popleft()
        for path in folder.iterdir():
            # The root of an ext4 volume has a lost+found that only root may list.
            if is_clutter(path.name) or path.name == "lost+found":
                continue
            limits.check_files(count := count + 1, place)
            if not os.path.isdir(path):
                files[path.relative_to(top).as_posix()] = path
            elif (real := real_path(path)) not in above and may_read(path):
                pending.append((path, above | {real}))
    return files


def _version(path: Path) -> tuple[int, int, int]:
    try:
        status = path.stat()
    except OSError:
        # A broken link is an error only if the file turns out to matter.
        return (0, 0, 0)
    return (status.st_size, status.st_mtime_ns, status.st_ino)


class VolumeFolder(Folder):
    def __init__(self, address: Address, transfer: Transfer) -> None:
        if transfer.access.volume is None:
            raise Refusal(
                "InvalidSource",
                f"{address} can be read only in a cluster, where a Job mounts the claim: "
                "give the path of a local copy.",
            )
        self._address = address
        self._access = transfer.access
        self._volume = real_path(transfer.access.volume)
        path = self._volume / address.path
        self._require(path, str(address))
        super().__init__(path, transfer)

    def _may_read(self, path: Path) -> bool:
        real = real_path(path)
        if not real.is_relative_to(self._volume):
            return False
        place = replace(self._address, path="/".join(real.relative_to(self._volume).parts))
        return self._access.permits(place, self._address)

    def _open(self, name: str) -> BinaryIO:
        place = f"{name} in {self._address}"
        self._require(self._files[name], place)
        file = super()._open(name)
        try:
            # Whoever writes to the volume can swap in a link at any moment, so ask the kernel
            # which file it has really opened.
            self._require(Path(f"/proc/self/fd/{file.fileno()}"), place)
        except Refusal:
            file.close()
            raise
        return file

    def _require(self, path: Path, place: str) -> None:
        if not self._may_read(path):
            raise Refusal(
                "SourceNotAllowed",
                f"{place} is a link that leads outside the allowed path: "
                "replace it with the files themselves.",
            )
