"""What every scheme provides: a listing first, and then only the files chosen from it."""

import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from triton_lora.errors import Outage
from triton_lora.sources.access import Access
from triton_lora.sources.engines import Content
from triton_lora.sources.limits import LIMITS, Kind, Limits


class NeedsRoom(Exception):
    """The source is larger than the disk that the Job has asked for."""

    def __init__(self, size: int) -> None:
        self.size = size


@dataclass
class Transfer:
    """One fetch: its settings, its scratch space and the bytes that it has moved."""

    place: str
    """The address as messages show it."""
    kind: Kind
    access: Access
    scratch: Path
    interactive: bool = False
    """On the user's own machine, where their login and their cache may be used."""
    on_progress: Callable[[int, int], None] | None = None
    """Called with the bytes received and the bytes expected."""
    content: Content = field(default="model", kw_only=True)
    room: int | None = field(default=None, kw_only=True)
    """The bytes that may be downloaded. Checked against the listing, before they are."""
    _expected: int = 0
    _received: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def limits(self) -> Limits:
        return LIMITS[self.kind]

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def expect(self, count: int) -> None:
        self._expected += count
        self.limits.check_bytes(self._expected, self.place)
        if self.room is not None and self._expected > self.room:
            raise NeedsRoom(self._expected)

    def advance(self, count: int) -> None:
        """Counted as well, because a server can send more than it announced."""
        with self._lock:
            self._received += count
            self.limits.check_bytes(self._received, self.place)
            if self.on_progress:
                self.on_progress(self._received, self._expected)


class Origin(ABC):
    sizes: dict[str, int]
    """The files by their relative names."""
    named: str | None = None
    """Set where the address names one file. Any others are that file's companions."""
    pinned: str | None = None
    """The address with its branch or tag resolved, where the scheme has them."""

    @abstractmethod
    def get(self, name: str) -> Path:
        """A local copy of one file, which the caller may move."""

    def announce(self, names: Collection[str], transfer: Transfer) -> None:
        transfer.expect(sum(self.sizes[name] for name in names))

    def changed(self, names: Collection[str]) -> bool:
        """Whether any of these files is no longer the one that was listed."""
        return False


def changed_meanwhile(place: str) -> Outage:
    return Outage(
        "SourceChanged",
        f"{place} changed while it was being read: let the upload finish, "
        "and give each version its own path.",
    )
