"""Tells when the operator is stuck in a way that only a restart cures."""

import time
from collections.abc import Callable, Hashable
from typing import NamedTuple


class _Promise(NamedTuple):
    due: float
    fault: str


class Health:
    """Each part promises when it will next be heard from. Another thread asks who is overdue."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._promises: dict[Hashable, _Promise] = {}

    def expect(self, part: Hashable, within: float, fault: str) -> None:
        self._promises[part] = _Promise(self._clock() + within, fault)

    def expects(self, part: Hashable) -> bool:
        return part in self._promises

    def excuse(self, part: Hashable) -> None:
        self._promises.pop(part, None)

    def faults(self) -> list[str]:
        now = self._clock()
        return [each.fault for each in self._promises.copy().values() if each.due < now]
