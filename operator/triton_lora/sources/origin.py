"""What every scheme provides, a listing and downloads, and the access and limits of a fetch."""

import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from triton_lora.api.addresses import Address
from triton_lora.errors import Outage, Refusal

if TYPE_CHECKING:
    from triton_lora.store.s3 import Connection

Kind = Literal["base", "adapter", "samples"]
Content = Literal["model", "engine", "repository"]

MIB = 2**20
GIB = 2**30


@dataclass(frozen=True)
class Access:
    s3: "Connection | None" = None
    endpoint: str | None = None
    """The Hugging Face server, where it is not the public one."""
    token: str | None = field(default=None, repr=False)
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    volume: Path | None = None
    """Where the claim of a pvc:// address is mounted."""
    allowed: tuple[Address, ...] | None = None
    """The prefixes that redirects, links and neighbouring files must stay in. None allows all."""

    def permits(self, place: Address, start: Address) -> bool:
        """Whether reading `start`, which the caller has already allowed, may lead to `place`."""
        return self.allowed is None or any(place.is_within(p) for p in (start, *self.allowed))


def plain_token(token: str | None) -> str | None:
    """Returns a token that is valid in a header. HTTP clients leak an invalid one in errors."""
    # A Secret made from a file ends in a newline.
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise Refusal("SourceDenied", "The token has invalid characters: copy it again.")
    return token or None


@dataclass(frozen=True)
class Limits:
    bytes: int
    """Applies to the download, and separately to what an archive unpacks to."""
    files: int
    """Applies to all entries of a listing or an archive, whether they are fetched or not."""

    def check_bytes(self, count: int, place: str) -> None:
        if count > self.bytes:
            size = f"{self.bytes / GIB:g} GiB" if self.bytes >= GIB else f"{self.bytes / MIB:g} MiB"
            raise Refusal(
                "SourceTooLarge",
                f"{place} is larger than the limit of {size}: "
                "check that the address names the right files.",
            )

    def check_files(self, count: int, place: str) -> None:
        if count > self.files:
            raise Refusal(
                "SourceTooLarge",
                f"{place} holds more than the limit of {self.files} files: "
                "name a folder or an archive that holds less.",
            )


LIMITS: dict[Kind, Limits] = {
    # A 70B model's rank-64 adapter is 3.1 GiB in fp32, and its two saved embeddings 7.8 GiB.
    "adapter": Limits(bytes=16 * GIB, files=10_000),
    # A 405B model is 756 GiB in bf16.
    "base": Limits(bytes=1024 * GIB, files=50_000),
    # The operator holds these in memory while it verifies.
    "samples": Limits(bytes=32 * MIB, files=10_000),
}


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
    """Whether this is a local command, which may use the user's login and cache."""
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

    def new_path(self) -> Path:
        """Returns an unused name in the scratch space, for a file or a folder."""
        return self.scratch / uuid.uuid4().hex

    def save(self, chunks: Iterable[bytes]) -> Path:
        path = self.new_path()
        with path.open("wb") as file:
            for chunk in chunks:
                self.advance(len(chunk))
                file.write(chunk)
        return path

    def expect(self, count: int) -> None:
        self._expected += count
        self.limits.check_bytes(self._expected, self.place)
        if self.room is not None and self._expected > self.room:
            raise NeedsRoom(self._expected)

    def advance(self, count: int) -> None:
        """Counts received bytes against the limit: a server can send more than it announced."""
        with self._lock:
            self._received += count
            self.limits.check_bytes(self._received, self.place)
            if self.on_progress:
                self.on_progress(self._received, self._expected)


class Origin(ABC):
    sizes: dict[str, int]
    """The files by their relative names."""
    named: str | None = None
    """The file that the address names, if it names one. Any others are its neighbours."""
    pinned: str | None = None
    """The address with its branch or tag resolved, where the scheme has them."""

    @abstractmethod
    def get(self, name: str) -> Path:
        """Returns a local copy of one file, which the caller may move."""

    def announce(self, names: Collection[str], transfer: Transfer) -> None:
        transfer.expect(sum(self.sizes[name] for name in names))

    def require_unchanged(self, names: Collection[str]) -> None:  # noqa: B027
        """Raises if a file is no longer the one that was listed. A pinned source cannot change."""


def changed_meanwhile(place: str) -> Outage:
    return Outage(
        "SourceChanged",
        f"{place} changed while it was being read: let the upload finish, "
        "and give each version its own path.",
    )
