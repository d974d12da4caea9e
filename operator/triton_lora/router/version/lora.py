"""Calls an engine with an adapter's id alone, after sending the weights if it lacks them."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from .calls import Call, CallFailed
from .priming import prime
from .routes import Route

_MISS = "not found in cache"
_FULL = "Cache is full"
# For as long as other adapters fill the cache, or push this one out again.
_PATIENCE_SECONDS = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class _Sender:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.count = 0


_senders: WeakValueDictionary[tuple[str, int | None], _Sender] = WeakValueDictionary()
_senders_lock = threading.Lock()


def call_with_adapter(repository: Path, route: Route, inputs: Mapping[str, Any]) -> Call:
    """Calls the engine, and first sends it the adapter's weights if its cache lacks them."""
    with _senders_lock:
        sender = _senders.setdefault((route.engine, route.task_id), _Sender())
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        sent_before = sender.count
        try:
            return Call(route.engine, {**inputs, "lora_task_id": route.task_id})
        except CallFailed as failure:
            if _MISS not in str(failure):
                raise
            if time.monotonic() > deadline:
                raise _no_room() from failure
        # All who missed together wait for one to send the weights, which can be 100 MiB.
        with sender.lock:
            if sender.count == sent_before:
                _prime_when_there_is_room(repository, route, deadline)
                sender.count += 1


def _prime_when_there_is_room(repository: Path, route: Route, deadline: float) -> None:
    pause = _FIRST_PAUSE
    while time.monotonic() < deadline:
        try:
            return prime(repository, route)
        except CallFailed as failure:
            if _FULL not in str(failure):
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    raise _no_room()


def _no_room() -> CallFailed:
    return CallFailed(
        "The engine's cache has no room for this adapter. Raise serving.loraCache.hostMemory."
    )
