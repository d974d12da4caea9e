"""What the model store needs of an object storage service. `s3.py` implements it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Protocol

from triton_lora.errors import StoreError

# The clean-up's pure rules import this module, and may not import pathlib.
if TYPE_CHECKING:
    from pathlib import Path


class AccessDenied(StoreError):
    pass


class NotFound(StoreError):
    pass


@dataclass(frozen=True)
class StoredObject:
    key: str
    size: int
    etag: str
    written: datetime


@dataclass(frozen=True)
class OpenUpload:
    """A multipart upload that was neither completed nor aborted. No listing of objects shows it."""

    key: str
    id: str
    started: datetime


class ObjectStore(Protocol):
    """One bucket. Every method blocks, and raises a StoreError if the request fails."""

    name: str
    endpoint: str

    def read(self, key: str) -> bytes | None:
        """Returns None if there is no such key."""

    def sha256(self, key: str) -> str | None:
        """Hashes an object of any size. Returns None if there is no such key."""

    def write_once(self, key: str, data: bytes) -> bool:
        """Writes the object unless it exists. Returns whether it did."""

    def read_range(self, key: str, start: int, count: int) -> Iterator[bytes]: ...
    def write(self, key: str, data: bytes) -> None: ...
    def upload(self, path: "Path", key: str) -> None: ...
    def download(self, key: str, path: "Path", on_bytes: Callable[[int], None]) -> None: ...
    def copy(self, source: str, key: str) -> None: ...
    def delete(self, key: str) -> None: ...
    def objects(self, prefix: str) -> Iterable[StoredObject]: ...
    def open_uploads(self, prefix: str) -> Iterable[OpenUpload]: ...
    def abort(self, key: str, upload_id: str) -> None: ...
