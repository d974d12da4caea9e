"""Takes an unready Triton over from its sidecar, which first loads all that it can."""

import asyncio
from contextlib import suppress
from typing import Protocol

from triton_lora.errors import TritonLoraError
from triton_lora.sidecar.client import Sidecar
from triton_lora.sidecar.protocol import HOLD_SECONDS
from triton_lora.tasks import spawn

_RENEWAL_SECONDS = HOLD_SECONDS / 10
_TRIES, _PAUSE_SECONDS = 4, 0.25


class Controlled(Protocol):
    sidecar: Sidecar | None

    async def refresh(self) -> None: ...


class Control:
    def __init__(self, replica: Controlled) -> None:
        self.is_granted = False
        self.is_taken = False
        """It was granted, and Triton has been read since."""
        self._replica = replica
        self._holding: asyncio.Task[None] | None = None

    def follow(self, is_unready: bool, was_granted: bool) -> None:
        """Called after each read of Triton. `was_granted`: when that read began."""
        if not (is_unready and (sidecar := self._replica.sidecar)):
            self.release()
        elif self._holding is None:
            self._holding = spawn(self._hold(sidecar))
        else:
            self.is_taken = was_granted and self.is_granted

    def release(self) -> None:
        if self._holding:
            self._holding.cancel()
        self._holding, self.is_granted, self.is_taken = None, False, False

    async def _hold(self, sidecar: Sidecar) -> None:
        # One lost request says little. A sidecar that stays silent, or is of an earlier release,
        # fills nothing, and the operator's own attempt is what reports it.
        failures = 0
        while failures < _TRIES:
            try:
                if await sidecar.take_over(at_once=False):
                    break
                failures = 0
            except TritonLoraError:
                failures += 1
                await asyncio.sleep(_PAUSE_SECONDS)
        self.is_granted = True
        spawn(self._replica.refresh())
        while True:
            await asyncio.sleep(_RENEWAL_SECONDS)
            with suppress(TritonLoraError):
                await sidecar.take_over(at_once=True)
