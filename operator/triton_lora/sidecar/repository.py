"""Triton's local model repository, in which a model's folder is whole or absent.

Triton reloads a live model when any time stamp in its folder moves, the inode's included. So a
folder is never touched once it is in place, and shares no file with another by a hard link.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from triton_lora.errors import Refusal
from triton_lora.identity.layout import PRIVATE
from triton_lora.identity.manifests import Record
from triton_lora.identity.names import DIGEST_LENGTH, ENGINE_PREFIX, ROUTER

_RECEIPT = "receipt.json"
_OURS = re.compile(
    rf"{ROUTER}|({ENGINE_PREFIX}|[a-z][-a-z0-9]{{0,62}}--)[0-9a-f]{{{DIGEST_LENGTH}}}"
)


class Receipt(Record):
    sizes: dict[str, int]
    """Of each file of the model's folder."""


def is_ours(model: str) -> bool:
    return _OURS.fullmatch(model) is not None


class Repository:
    """Every method blocks."""

    def __init__(self, folder: Path) -> None:
        # Links stay unresolved: Triton must find it under the path that both were given.
        self.folder = folder.absolute()
        # Inside, to be on the same file system, and too deep for Triton to take it for a model.
        self._work = self.folder / PRIVATE / "work"
        try:
            shutil.rmtree(self._work, ignore_errors=True)
            self._work.mkdir(parents=True)
        except OSError as error:
            raise Refusal(
                "SidecarMisconfigured",
                f"Cannot write to {self.folder}: {error.strerror}. Mount a writable volume there.",
            ) from error

    def models(self) -> list[str]:
        """Without those that someone else put there."""
        return sorted(filter(is_ours, os.listdir(self.folder)))

    def is_whole(self, model: str) -> bool:
        folder, receipt = self.folder / model, self._receipt(model)
        try:
            return receipt is not None and all(
                (folder / name).stat().st_size == size for name, size in receipt.sizes.items()
            )
        except OSError:
            return False

    def size_of(self, model: str) -> int:
        receipt = self._receipt(model)
        return sum(receipt.sizes.values()) if receipt else 0

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    @contextmanager
    def staged(self, model: str) -> Iterator[Path]:
        """A folder to fill, which becomes the model's unless the block raises."""
        stage = self._work / secrets.token_hex(8)
        try:
            (stage / "1").mkdir(parents=True)
            yield stage
            files = [path for path in stage.rglob("*") if path.is_file()]
            sizes = {path.relative_to(stage).as_posix(): path.stat().st_size for path in files}
            (stage / _RECEIPT).write_bytes(Receipt(sizes=sizes).to_bytes())
            # Or a node that loses power could come back with the names and without the bytes.
            for path in (*stage.rglob("*"), stage):
                _flush(path)
            if damaged := self.set_aside(model):
                erase(damaged)
            stage.rename(self.folder / model)
        finally:
            erase(stage)

    def set_aside(self, model: str) -> Path | None:
        """Takes a folder out of Triton's sight at once. Erasing it can take long."""
        try:
            return (self.folder / model).rename(self._work / secrets.token_hex(8))
        except FileNotFoundError:
            return None

    def _receipt(self, model: str) -> Receipt | None:
        path = self.folder / model / _RECEIPT
        try:
            return Receipt.from_bytes(path.read_bytes(), str(path))
        except (OSError, Refusal):
            return None


def erase(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
