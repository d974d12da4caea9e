"""Files that a file system holds: a user's own, or those that a fetch has put in its scratch."""

import os
import stat
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path
from typing import BinaryIO

from triton_lora.errors import Refusal
from triton_lora.lora.beside import sentence_modules
from triton_lora.sources.limits import MIB, Kind, Limits
from triton_lora.sources.origin import Origin, Transfer
from triton_lora.sources.selection import is_clutter, neighbours, stands_for_folder


class Scratch(Origin):
    """Files that are already downloaded or unpacked."""

    def __init__(self, files: dict[str, Path], named: str | None = None) -> None:
        self._files = files
        self.sizes = {name: path.stat().st_size for name, path in files.items()}
        self.named = named

    def get(self, name: str) -> Path:
        return self._files[name]

    def announce(self, names: Collection[str], transfer: Transfer) -> None:
        """They were counted on their way here."""


class Folder(Origin):
    """Files that are not ours, so they are copied and never moved."""

    def __init__(self, path: Path, transfer: Transfer) -> None:
        self._transfer = transfer
        self._files, self.named = list_path(
            path, transfer.kind, transfer.limits, transfer.place, self._may_read
        )
        self._versions = {name: _version(path) for name, path in self._files.items()}
        self.sizes = {name: version[0] for name, version in self._versions.items()}

    def get(self, name: str) -> Path:
        target = self._transfer.new_folder() / "file"
        with self._open(name) as source, target.open("wb") as copy:
            while chunk := source.read(MIB):
                self._transfer.advance(len(chunk))
                copy.write(chunk)
        return target

    def changed(self, names: Collection[str]) -> bool:
        return any(_version(self._files[name]) != self._versions[name] for name in names)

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
    path: Path,
    kind: Kind,
    limits: Limits,
    place: str,
    may_read: Callable[[Path], bool] = lambda _: True,
) -> tuple[dict[str, Path], str | None]:
    """The files of a folder, or else a file with its companions, and that file's name."""
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            return _walk(path, limits, place, may_read), None
        beside = [path.parent / name for name in neighbours(path.name, kind)]
        if stands_for_folder(path.name, kind):
            beside += _beside(path, may_read)
        files = [path, *(other for other in beside if may_read(other) and other.is_file())]
    except OSError as error:
        raise unreadable(error, place) from error
    return {file.relative_to(path.parent).as_posix(): file for file in files}, path.name


def _beside(path: Path, may_read: Callable[[Path], bool]) -> list[Path]:
    """The folder's own files and its modules'. Its other subfolders may hold anything."""
    found, modules = list(path.parent.glob("*")), path.with_name(sentence_modules.MODULES)
    if may_read(modules) and modules.is_file():
        for name in sentence_modules.module_folders(modules, "CorruptSource"):
            found += path.with_name(name).rglob("*")
    return found


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, it does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def unreadable(error: OSError, place: str) -> Refusal:
    if isinstance(error, PermissionError):
        return Refusal("SourceDenied", f"{place} is not readable: give this user read access.")
    return Refusal("SourceNotFound", f"Cannot find {place} ({error.strerror}): check the path.")


def _walk(
    top: Path, limits: Limits, place: str, may_read: Callable[[Path], bool]
) -> dict[str, Path]:
    files: dict[str, Path] = {}
    # Each folder comes with those above it, because a link to one of them would never end.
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
