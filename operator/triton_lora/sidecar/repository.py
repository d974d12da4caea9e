"""Triton's local model repository, in which a model's folder is complete or absent.

Triton reloads a live model when any time stamp in its folder moves, the inode's included. So a
folder is never touched once it is in place, and shares no file with another by a hard link.
"""

import os
import re
import secrets
import shutil
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from triton_lora.errors import Outage, Refusal
from triton_lora.identity.layout import PRIVATE
from triton_lora.identity.manifests import Record
from triton_lora.identity.names import DIGEST_LENGTH, ROUTER, SHARED_MODEL
from triton_lora.text import mounted

_RECEIPT = "receipt.json"
# A kubelet counts whole blocks, and folders too.
_USABLE_SHARE = 0.98
_OURS = re.compile(rf"{ROUTER}|{SHARED_MODEL}|[a-z][-a-z0-9]{{0,62}}--[0-9a-f]{{{DIGEST_LENGTH}}}")


class Receipt(Record):
    sizes: dict[str, int]
    """The size of each file in the model's folder."""


@dataclass
class Reservation:
    size: int
    written: int = 0


def is_ours(model: str) -> bool:
    return _OURS.fullmatch(model) is not None


class Repository:
    """Every method blocks."""

    def __init__(self, folder: Path, size_limit: int | None) -> None:
        """`size_limit` is the volume's `sizeLimit`, which its file system does not show."""
        self._limit = None if size_limit is None else int(size_limit * _USABLE_SHARE)
        self._reserved: dict[str, Reservation] = {}
        self._lock = threading.Lock()
        # Links stay unresolved: Triton must find it under the path that both were given.
        self.folder = folder.absolute()
        # Inside, to be on the same file system, and too deep for Triton to take it for a model.
        self._work = self.folder / PRIVATE / "work"
        self._notes = self.folder / PRIVATE / "notes"
        try:
            erase(self._work)
            self._work.mkdir(parents=True)
        except OSError as error:
            raise Refusal(
                "SidecarMisconfigured",
                f"Cannot write to {self.folder}: {error.strerror}. Mount a writable volume there.",
            ) from error

    def models(self) -> list[str]:
        """Lists our models, without those that someone else put there."""
        return sorted(filter(is_ours, os.listdir(self.folder)))

    def is_complete(self, model: str) -> bool:
        folder, receipt = self.folder / model, self._receipt(model)
        try:
            return receipt is not None and all(
                (folder / name).stat().st_size == size for name, size in receipt.sizes.items()
            )
        except OSError:
            return False

    @contextmanager
    def reserved(self, model: str, size: int) -> Iterator[Reservation]:
        """Reserves capacity for a pull. A kubelet evicts the whole pod if the volume overflows."""
        with self._lock:
            if size > (left := self._capacity_left()):
                raise repository_full(f"{model} takes {size:,} bytes, and {left:,} are left")
            reservation = self._reserved[model] = Reservation(size)
        try:
            yield reservation
        finally:
            with self._lock:
                del self._reserved[model]

    @contextmanager
    def staged(self, model: str) -> Iterator[Path]:
        """Yields a folder to fill, which becomes the model's unless the block raises."""
        stage = self._work / secrets.token_hex(8)
        try:
            (stage / "1").mkdir(parents=True)
            yield stage
            files = [path for path in stage.rglob("*") if path.is_file()]
            sizes = {path.relative_to(stage).as_posix(): path.stat().st_size for path in files}
            (stage / _RECEIPT).write_bytes(Receipt(sizes=sizes).to_bytes())
            # Without this, a power loss could leave the files in place but empty.
            for path in (*stage.rglob("*"), stage):
                _flush(path)
            erase(self.set_aside(model))
            stage.rename(self.folder / model)
        finally:
            erase(stage)

    def set_aside(self, model: str) -> Path:
        """Moves a model's folder, if any, out of Triton's sight. Returns the path to erase."""
        aside = self._work / secrets.token_hex(8)
        with suppress(FileNotFoundError):
            (self.folder / model).rename(aside)
        return aside

    def read_note(self, name: str, model: str | None = None) -> bytes | None:
        return mounted(self._note(name, model)) or None

    def has_note(self, name: str, model: str | None = None) -> bool:
        return self._note(name, model).exists()

    def write_note(self, name: str, data: bytes, model: str | None = None) -> None:
        path, draft = self._note(name, model), self._work / secrets.token_hex(8)
        try:
            with self.reserved(f"{name} of {model or 'the pod'} ({draft.name})", len(data)):
                draft.write_bytes(data)
                _flush(draft)
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(path)
                _flush(path.parent)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise Outage("PullFailed", f"Cannot write {path}: {error}.") from error

    def drop_note(self, name: str) -> None:
        self._note(name, None).unlink(missing_ok=True)

    def drop_notes_but(self, models: Collection[str]) -> None:
        for folder in self._notes.glob("*--*"):
            if folder.name not in models:
                erase(folder)

    def _note(self, name: str, model: str | None) -> Path:
        return self._notes / (model or "pod") / name

    def _capacity_left(self) -> int:
        pulls = self._reserved.values()
        left = shutil.disk_usage(self.folder).free - sum(each.size - each.written for each in pulls)
        if self._limit is not None:
            receipts = map(self._receipt, set(self.models()) - set(self._reserved))
            used = sum(sum(each.sizes.values()) for each in receipts if each)
            used += sum(map(_size_of, self._notes.glob("*/*")))
            left = min(left, self._limit - used - sum(each.size for each in pulls))
        return max(left, 0)

    def _receipt(self, model: str) -> Receipt | None:
        path = self.folder / model / _RECEIPT
        try:
            return Receipt.from_bytes(path.read_bytes(), str(path))
        except (OSError, Refusal):
            return None


def repository_full(cause: str) -> Outage:
    """Returns an outage and not a refusal, since retiring a revision frees capacity."""
    return Outage(
        "RepositoryFull",
        f"The local repository is full: {cause}. Give the pods a larger volume, or place "
        "fewer adapters on each.",
    )


def erase(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _size_of(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
