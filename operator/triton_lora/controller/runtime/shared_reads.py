"""Lets concurrent callers that ask for the same key share one read."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast
from weakref import WeakValueDictionary

T = TypeVar("T")


@dataclass
class _Line:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    begun: int = 0
    ended: int = 0
    """The number of the read that gave `result` or `error`."""
    result: object = None
    error: Exception | None = None


class SharedReads(Generic[T]):
    """This is no cache: each caller gets the outcome of a read that began after it asked."""

    def __init__(self) -> None:
        self._lines: WeakValueDictionary[Hashable, _Line] = WeakValueDictionary()

    async def read(self, key: Hashable, read: Callable[[], Awaitable[T]]) -> T:
        """The reads of one key are made one after the other."""
        line = self._lines.setdefault(key, _Line())
        too_old = line.begun
        async with line.turn:
            if line.ended <= too_old:
                # Yield once, so that callers that started at the same time can join this read.
                await asyncio.sleep(0)
                line.begun += 1
                try:
                    line.result, line.error = await read(), None
                except Exception as error:
                    line.error = error
                line.ended = line.begun
            if line.error:
                raise line.error
            return cast(T, line.result)
