"""Calls an engine with an adapter's id alone, after sending the weights if it lacks them."""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from .calls import Call, CallFailed
from .routes import Route, find_file

_MISS = "not found in cache"
_FULL = "Cache is full"
# For as long as other adapters fill the cache, or push this one out again.
_PATIENCE_SECONDS = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
# Each takes its size in /dev/shm, and one of the 32 threads that also send the answers.
_slots = threading.Semaphore(4)
# A thread of Triton's lets go of each call a moment after its end. Were it the last to do so, it
# would free NumPy arrays without the interpreter's lock, and crash or deadlock this process.
_recent: deque[Any] = deque(maxlen=256)
_CPU, _BFLOAT = 1, 4
_CAPSULE_NAME = b"dltensor"
_LIBC = ctypes.CDLL(None)
_calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", _LIBC))
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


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
            return _prime(repository, route)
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


def _prime(repository: Path, route: Route) -> None:
    """Puts an adapter's weights into the engine's cache. JSON cannot carry them, so this uses BLS.

    It asks for one token in one response, which is the only safe use of BLS from many threads.
    """
    with _slots:
        # Read anew each time, so that an idle adapter takes no memory here.
        values = np.load(find_file(repository, route.digest, "model.lora_weights.npy"))
        rows = np.load(find_file(repository, route.digest, "model.lora_config.npy"))
        as_tensor = _bfloat16_tensor if route.precision == "bf16" else triton.Tensor
        ones = ("input_ids", "input_lengths", "request_output_len")
        request = triton.InferenceRequest(
            model_name=route.engine,
            inputs=[
                *(triton.Tensor(name, np.ones((1, 1), np.int32)) for name in ones),
                triton.Tensor("lora_task_id", np.array([[route.task_id]], np.uint64)),
                as_tensor("lora_weights", values),
                triton.Tensor("lora_config", rows),
            ],
            requested_output_names=["output_ids", "sequence_length"],
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU),
        )
        _recent.append(responses := request.exec(decoupled=True))
        errors = [each.error().message() for each in responses if each.has_error()]
    if errors:
        raise CallFailed(errors[0])


class _ManagedTensor(ctypes.Structure):
    """DLManagedTensor, followed by the three sizes that it points to."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("sizes", ctypes.c_int64 * 3),
    )


def _bfloat16_tensor(name: str, values: NDArray[Any]) -> Any:
    """Wraps `values` through DLPack, since NumPy has no BF16. Keep them until they are sent."""
    address = _calloc(1, ctypes.sizeof(_ManagedTensor))
    managed = _ManagedTensor.from_address(address)
    managed.data, managed.device_type = values.ctypes.data, _CPU
    managed.code, managed.bits, managed.lanes = _BFLOAT, 16, 1
    managed.ndim, managed.sizes = values.ndim, values.shape
    managed.shape = address + _ManagedTensor.sizes.offset
    # NumPy's own deleter needs the interpreter's lock, and Triton would hang in it.
    managed.deleter = ctypes.cast(_LIBC.free, ctypes.c_void_p)
    return triton.Tensor.from_dlpack(name, _new_capsule(address, _CAPSULE_NAME, None))
