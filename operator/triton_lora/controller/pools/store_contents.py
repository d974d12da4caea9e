"""What a pool's store is known to hold, so that resources at rest cost it no request."""

import time
from collections.abc import Awaitable, Callable, Iterable

from triton_lora.identity.needs import Need

# A lifecycle rule takes its time, so after a loss the listings begin here and grow apart.
_SHORTEST_PAUSE_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 3600.0
# Reading every manifest waits this long after a start, when the adapters need the CPU.
_FIRST_PAUSE_SECONDS = 300.0


class StoreContents:
    def __init__(self) -> None:
        self.has_news = False
        """Something was found missing, and the pool has not been told yet."""
        self._present: set[str] = set()
        self._missing: set[str] = set()
        self._listed_at: float | None = None
        self._pause = _FIRST_PAUSE_SECONDS / 2

    async def missing(
        self, needs: Iterable[Need], has: Callable[[Need], Awaitable[bool]], afresh: bool
    ) -> frozenset[str]:
        """Returns the paths that the store lacks. Only a read counts as proof of that."""
        missing = set()
        for need in needs:
            path = need.path
            # The first listing corrects what is assumed before it.
            is_known = path in self._present or self._listed_at is None
            if (is_known and not afresh and path not in self._missing) or await has(need):
                self._present.add(path)
                self._missing.discard(path)
                continue
            missing.add(path)
            if path not in self._missing:
                self._missing.add(path)
                self._present.discard(path)
                self.note_loss()
        return frozenset(missing)

    def note_loss(self) -> None:
        self.has_news = True
        self.suspect()

    def suspect(self) -> None:
        self._pause = _SHORTEST_PAUSE_SECONDS

    @property
    def is_listing_due(self) -> bool:
        return self._listed_at is None or time.monotonic() >= self._listed_at + self._pause

    def begin_listing(self) -> bool:
        """Returns whether it is the first. A loss during it still brings the next one forward."""
        is_first = self._listed_at is None
        self._listed_at = time.monotonic()
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return is_first

    def take_listing(self, paths: set[str]) -> bool:
        """Returns whether anything has gone, if only through the clean-up."""
        before, self._present = self._present, paths
        return not before <= paths
