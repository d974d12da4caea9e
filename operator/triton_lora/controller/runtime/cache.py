"""Caches objects for up to 5 minutes. A watch event with another version invalidates one."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from triton_lora.api.model import Json

# Long enough for a fleet to converge. After that, the memory is freed.
_TTL_SECONDS = 300.0


@dataclass
class _Entry:
    expiry: asyncio.TimerHandle
    text: str = ""
    """The object as JSON, which takes a tenth of the memory of the parsed form."""
    version: str | None = None
    watched: str | None = None
    """The version in the latest watch event, which can arrive before our own call returns."""
    replaced: str | None = None
    """The version of our previous call, whose event can arrive after this one has begun."""
    is_calling: bool = False
    on_foreign: Callable[[], None] | None = None
    """Of an event that arrived during our call. Only the answer tells whose change it was."""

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

    async def record(self, key: Hashable, call: Awaitable[Json | None]) -> Json | None:
        """Caches the answer of a read or write. A call that fails leaves no entry."""
        previous, entry = self._entries.get(key), self._begin(key)
        entry.replaced, entry.is_calling = previous.version if previous else None, True
        try:
            if found := await call:
                entry.fill(found)
        finally:
            entry.is_calling = False
            if entry.on_foreign and not entry.is_current:
                entry.on_foreign()
        return found

    def note_listed(self, key: Hashable, found: Json) -> None:
        """Caches an object from a watch's listing, unless a call of ours may have a newer one."""
        if key not in self._entries:
            self._begin(key).fill(found)

    def invalidate(self, key: Hashable) -> None:
        """Empties the entry, and keeps an older listing from filling it again."""
        self._begin(key)

    def _begin(self, key: Hashable) -> _Entry:
        self.forget(key)
        expiry = asyncio.get_running_loop().call_later(_TTL_SECONDS, self.forget, key)
        entry = self._entries[key] = _Entry(expiry)
        return entry

    def note_event(
        self, key: Hashable, version: str | None, on_foreign: Callable[[], None]
    ) -> None:
        """Records a watch event (None for a deletion). Calls back unless it is our own write."""
        if entry := self._entries.get(key):
            if version and version == entry.replaced:
                return
            entry.watched = version or "deleted"
        if entry and entry.is_calling:
            entry.on_foreign = on_foreign
        elif not (entry and entry.is_current):
            on_foreign()

    def forget(self, key: Hashable) -> None:
        if entry := self._entries.pop(key, None):
            entry.expiry.cancel()
