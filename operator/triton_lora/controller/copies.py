"""Objects as we last read or wrote them, for as long as the watch tells of no other version."""

import asyncio
import json
from collections.abc import Awaitable, Hashable
from dataclasses import dataclass

from triton_lora.api.model import Json

# A rollout makes a dozen passes within this time. A watch can lose events, so later ones read.
_TRUSTED_SECONDS = 60.0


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
        self.forget(key)
        expiry = asyncio.get_running_loop().call_later(_TRUSTED_SECONDS, self.forget, key)
        copy = self._copies[key] = _Copy(expiry)
        if found := await call:
            found["metadata"].pop("managedFields", None)
            copy.text, copy.version = json.dumps(found), found["metadata"]["resourceVersion"]
        return found

    def is_news(self, key: Hashable, version: str | None) -> bool:
        """Takes note of an event, where None stands for a deletion. Our own writes are no news."""
        if copy := self._copies.get(key):
            copy.watched = version or "deleted"
        return not (copy and copy.is_current)

    def forget(self, key: Hashable) -> None:
        if copy := self._copies.pop(key, None):
            copy.expiry.cancel()
