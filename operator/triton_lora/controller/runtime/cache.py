"""Objects as we last read, wrote or listed them, while the watch tells of no other version."""

import asyncio
import json
from collections.abc import Awaitable, Hashable
from dataclasses import dataclass

from triton_lora.api.model import Json

# Long enough for a fleet to converge. A watch can lose a deletion, so a resync has to read.
_TRUSTED_SECONDS = 300.0


@dataclass
class _Entry:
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


class Cache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def current(self, key: Hashable) -> Json | None:
        entry = self._entries.get(key)
        return json.loads(entry.text) if entry and entry.is_current else None

    async def noting(self, key: Hashable, call: Awaitable[Json | None]) -> Json | None:
        """A call that fails leaves no copy."""
        entry = self._begin(key)
        if found := await call:
            entry.fill(found)
        return found

    def note_listed(self, key: Hashable, found: Json) -> None:
        """From a watch's listing, which may be older than a call of our own."""
        if key not in self._entries:
            self._begin(key).fill(found)

    def invalidate(self, key: Hashable) -> None:
        """Before a call whose answer is not kept, so that no older listing takes its place."""
        self._begin(key)

    def _begin(self, key: Hashable) -> _Entry:
        self.forget(key)
        expiry = asyncio.get_running_loop().call_later(_TRUSTED_SECONDS, self.forget, key)
        entry = self._entries[key] = _Entry(expiry)
        return entry

    def is_news(self, key: Hashable, version: str | None) -> bool:
        """Takes note of an event, where None stands for a deletion. Our own writes are no news."""
        if entry := self._entries.get(key):
            entry.watched = version or "deleted"
        return not (entry and entry.is_current)

    def forget(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            entry.expiry.cancel()
