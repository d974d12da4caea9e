"""What filling needs of its pod."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from triton_lora.api.pool import PoolSpec
from triton_lora.serving.engines import Folders
from triton_lora.store.model_store import ModelStore
from triton_lora.triton.access import TritonAccess


class Notes(Protocol):
    """Small files on the pod's volume. A model's go with its folder. Every method blocks."""

    def models(self) -> list[str]: ...
    def read_note(self, name: str, model: str | None = None) -> bytes | None: ...
    def write_note(self, name: str, data: bytes, model: str | None = None) -> None: ...
    def has_note(self, name: str, model: str | None = None) -> bool: ...
    def drop_note(self, name: str) -> None: ...


@dataclass(frozen=True)
class Surroundings:
    uid: str
    node: str | None
    host: str
    """Where Triton listens."""
    store_uri: str
    store: Callable[[], ModelStore]
    fallback: Callable[[], bytes]
    """Returns the record from the pod's ConfigMap, which is empty while the store's is current."""
    token: Callable[[], bytes]
    access: Callable[[PoolSpec], TritonAccess]
    folders: Folders
    notes: Notes
