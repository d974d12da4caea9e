"""What a store holds of ours, in the units in which it is kept or removed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from triton_lora.identity.manifests import Artifact, BundleKind, Copy, Retention

ItemKind = Literal["models", "logs", "timing"] | BundleKind


@dataclass(frozen=True)
class Item:
    """A model's folder, one upload of a bundle, a Job's logs, a cache, or a multipart upload."""

    kind: ItemKind
    name: str
    """The model's or the Job's name, or the bundle's or the cache's key."""
    path: str
    written: datetime
    size: int = 0
    keys: tuple[str, ...] = ()
    record: str | None = None
    """The key of the manifest or publication that says it is whole, where one does."""
    upload: str | None = None
    multipart: str | None = None
    """The server's id for the unfinished upload of the one file at `path`."""
    artifact: Artifact | None = None
    copy: Copy | None = None

    @property
    def id(self) -> str:
        return f"{self.path}?{self.multipart}" if self.multipart else self.path


@dataclass(frozen=True)
class Inventory:
    items: Sequence[Item] = ()
    retained: Mapping[str, Retention] = field(default_factory=dict)
    """By key."""
    has_newer_artifacts: bool = False
    """There is no telling which exports those refer to."""
