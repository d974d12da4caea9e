"""One Triton server, as a load or a switch uses it."""

import asyncio
from typing import Protocol

from triton_lora.serving.engines import Folders, SharedEngines
from triton_lora.triton.client import Triton

# Triton has four load threads by default, and a switch must find one free.
PARALLEL_LOADS = 2


class Server(Protocol):
    triton: Triton
    engines: SharedEngines
    load_slots: asyncio.Semaphore

    @property
    def name(self) -> str:
        """The pod's name."""

    @property
    def sidecar(self) -> Folders | None: ...
