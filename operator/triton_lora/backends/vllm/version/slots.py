"""Keeps vLLM's adapter slots filled with the adapters that requests need.

vLLM would load an adapter with its first request, and die if that failed. So each is added before
its first use, and this class alone evicts: a running request never makes vLLM read a file.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class _Slot:
    id: int
    users: int = 0


class Slots:
    def __init__(
        self,
        count: int,
        add: Callable[[int, Path], Awaitable[object]],
        remove: Callable[[int], Awaitable[object]],
    ) -> None:
        self._count, self._add, self._remove = count, add, remove
        self._slots: dict[Path, _Slot] = {}
        """The least recently used first."""
        # vLLM keeps the old weights under an id that is used again.
        self._ids = itertools.count(1)
        # Requests pass in order, so that busy adapters cannot keep another out for ever.
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def using(self, folder: Path) -> AsyncIterator[int]:
        """Yields the adapter's id, which stays valid until the block ends."""
        # In a task of its own, since a change that is cut off would leave vLLM in an unknown state.
        has_left = asyncio.Event()
        taking = asyncio.create_task(self._take(folder, has_left))
        try:
            slot = await asyncio.shield(taking)
            assert slot
            yield slot.id
        finally:
            has_left.set()
            if taking.done():
                self._give_back(taking)
            else:
                taking.add_done_callback(self._give_back)

    async def _take(self, folder: Path, has_left: asyncio.Event) -> _Slot | None:
        async with self._turn:
            if has_left.is_set():
                return None
            slot = self._slots.pop(folder, None) or await self._fill(folder)
            self._slots[folder] = slot
            slot.users += 1
            return slot

    def _give_back(self, taking: asyncio.Task[_Slot | None]) -> None:
        if not (taking.cancelled() or taking.exception()) and (slot := taking.result()):
            slot.users -= 1
            self._freed.set()

    async def retire(self) -> None:
        """Removes the adapters whose folders have left the repository."""
        if self._turn.locked():
            return
        async with self._turn:
            for folder, slot in list(self._slots.items()):
                if not (slot.users or folder.exists()):
                    await self._remove(self._slots.pop(folder).id)

    async def _fill(self, folder: Path) -> _Slot:
        while len(self._slots) >= self._count:
            if idle := next((key for key, each in self._slots.items() if not each.users), None):
                await self._remove(self._slots.pop(idle).id)
            else:
                self._freed.clear()
                await self._freed.wait()
        slot = _Slot(next(self._ids))
        try:
            await self._add(slot.id, folder)
        except Exception:
            # vLLM may have registered it before the failure.
            await self._remove(slot.id)
            raise
        return slot
