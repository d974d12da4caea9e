"""Calls an engine with an adapter's id alone, and with its weights where the engine lacks them."""

import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import triton_python_backend_utils as triton

from .bfloat16 import bfloat16_tensor
from .calls import Call, CallFailed, tensor
from .routes import Route, find_file

_MISS = "not found in cache"
_FULL = "Cache is full"
# While the cache is full of adapters with running requests: about half a minute in all.
_PAUSES = (0.02, 0.05, 0.1, 0.2, 0.5, 1, *[2] * 14)


class _Sender:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.count = 0


_senders: WeakValueDictionary[tuple[str, int | None], _Sender] = WeakValueDictionary()
_senders_lock = threading.Lock()


def call_with_adapter(
    repository: Path, route: Route, call: Callable[[Sequence[Any]], Call]
) -> Call:
    """`call` gets the further inputs. An engine reports a miss before any output."""
    task = tensor("lora_task_id", [[route.task_id]], np.uint64)
    with _senders_lock:
        sender = _senders.setdefault((route.engine, route.task_id), _Sender())
    pauses = iter(_PAUSES)
    while True:
        sent_before = sender.count
        try:
            return call([task])
        except CallFailed as failure:
            if _MISS not in str(failure):
                raise
        # All who missed together wait for one to carry the weights, which can be 100 MiB.
        with sender.lock:
            if sender.count != sent_before:
                continue
            try:
                started = _call_with_weights(repository, route, call, task)
                sender.count += 1
                return started
            except CallFailed as failure:
                if _FULL not in str(failure) or (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)


def _call_with_weights(
    repository: Path, route: Route, call: Callable[[Sequence[Any]], Call], task: Any
) -> Call:
    """Read anew each time, so that an idle adapter takes no memory here."""
    values = np.load(find_file(repository, route.digest, "model.lora_weights.npy"))
    rows = np.load(find_file(repository, route.digest, "model.lora_config.npy"))
    as_tensor = bfloat16_tensor if route.precision == "bf16" else triton.Tensor
    return call([task, as_tensor("lora_weights", values), triton.Tensor("lora_config", rows)])
