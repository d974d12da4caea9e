"""Objects as we last read, wrote or listed them, while the watch tells of no other version."""

import asyncio
import json
from collections.abc import Awaitable, Hashable
from dataclasses import dataclass

from triton_lora.api.model import Json

# Long enough for a fleet to converge. A watch can lose a deletion, so a resync has to read.
_TRUSTED_SECONDS = 300.0


@dataclass
class _Copy:
    expiry: asyncio.TimerHandle
    text: str = ""
    """A tenth of the size of what it parses to."""
    version: str | None = None
    watched: str | None = None
    """The version that the watch has told of since. That can come before our own answer."""

    @property
    def is_current(self) -> bool:
        return self.version is not None and self.watched in (None, self.version)

    def fill(self, found: Json) -> None:
        found["metadata"].pop("managedFields", None)
        self.text, self.version = json.dumps(found), found["metadata"]["resourceVersion"]


class Copies:
    def __init__(self, *, watched: bool = True) -> None:
        """Where no watch reports to `is_news`, no copy is ever current."""
        self._watched = watched
        self._copies: dict[Hashable, _Copy] = {}

    def current(self, key: Hashable) -> Json | None:
        copy = self._copies.get(key)
        return json.loads(copy.text) if self._watched and copy and copy.is_current else None

    async def noting(self, key: Hashable, call: Awaitable[Json | None]) -> Json | None:
        """A call that fails leaves no copy."""
        copy = self._begin(key)
        if found := await call:
            copy.fill(found)
        return found

    def note_listed(self, key: Hashable, found: Json) -> None:
        """From a watch's listing, which may be older than a call of our own."""
        if key not in self._copies:
            self._begin(key).fill(found)

    def distrust(self, key: Hashable) -> None:
        """Before a call whose answer is not kept, so that no older listing takes its place."""
        self._begin(key)

    def _begin(self, key: Hashable) -> _Copy:
        self.forget(key)
        expiry = asyncio.get_running_loop().call_later(_TRUSTED_SECONDS, self.forget, key)
        copy = self._copies[key] = _Copy(expiry)
        return copy

    def is_news(self, key: Hashable, version: str | None) -> bool:
        """Takes note of an event, where None stands for a deletion. Our own writes are no news."""
        if copy := self._copies.get(key):
            copy.watched = version or "deleted"
        return not (copy and copy.is_current)

    def forget(self, key: Hashable) -> None:
        if copy := self._copies.pop(key, None):
            copy.expiry.cancel()
