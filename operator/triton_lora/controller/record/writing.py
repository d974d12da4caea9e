"""Keeps trying a write in the background, and lets a reconcile wait a moment for it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any

from triton_lora.controller.runtime.shared_reads import SharedReads
from triton_lora.errors import TritonLoraError
from triton_lora.tasks import spawn

log = logging.getLogger(__name__)

# A store that hangs must not hold up an abort or a deletion.
_PATIENCE_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 30.0

Work = Coroutine[Any, Any, None]


class Writer:
    def __init__(self, write: Callable[[], Awaitable[bool]]) -> None:
        """`write` returns whether nothing is left to do. Its runs never overlap."""
        self._write = write
        self._runs = SharedReads[None]()
        self._retry: asyncio.TimerHandle | None = None
        self._beside: dict[Hashable, asyncio.Task[None]] = {}
        self._is_failing = self._is_closed = False
        self._pause = _FIRST_PAUSE_SECONDS

    def wake(self) -> asyncio.Task[None]:
        return spawn(self._runs.read(None, self._attempt))

    async def flush(self, *others: Work) -> None:
        """Waits for a write that begins now, and for `others`. All go on if that takes too long."""
        self._pause = _FIRST_PAUSE_SECONDS
        writing, awaited = self.wake(), list(map(spawn, others))
        if awaited := awaited + ([] if self._is_failing else [writing]):
            await asyncio.wait(awaited, timeout=_PATIENCE_SECONDS)

    def beside(self, key: Hashable, work: Callable[[], Work]) -> None:
        """Starts work that the write does not wait for, unless that key's still runs."""
        if key not in self._beside:
            self._beside[key] = spawn(work())
            self._beside[key].add_done_callback(lambda _: self._beside.pop(key))

    def close(self) -> None:
        """Ends the retries. A flush still writes once."""
        self._is_closed = True
        if self._retry:
            self._retry.cancel()

    async def _attempt(self) -> None:
        try:
            is_done, self._is_failing = await self._write(), False
        except TritonLoraError as error:
            if not self._is_failing:
                log.warning("The pool's record is out of date: %s", error)
            is_done, self._is_failing = False, True
        if self._retry:
            self._retry.cancel()
        if not (is_done or self._is_closed):
            self._retry = asyncio.get_running_loop().call_later(self._pause, self.wake)
        self._pause = (
            _FIRST_PAUSE_SECONDS if is_done else min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        )
