"""Puts an adapter's weights into an engine's cache. JSON cannot carry them, so this uses BLS."""

import threading
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from .bfloat16 import bfloat16_tensor
from .calls import CallFailed
from .routes import Route, find_file

# Each takes its size in /dev/shm, and one of the 32 threads that also send the answers.
_slots = threading.Semaphore(4)
# A thread of Triton's lets go of each call a moment after its end. Were it the last to do so, it
# would free NumPy arrays without the interpreter's lock, and crash or deadlock this process.
_recent: deque[Any] = deque(maxlen=256)


def prime(repository: Path, route: Route) -> None:
    """Asks for one token in one response, which is the only safe use of BLS from many threads."""
    with _slots:
        # Read anew each time, so that an idle adapter takes no memory here.
        values = np.load(find_file(repository, route.digest, "model.lora_weights.npy"))
        rows = np.load(find_file(repository, route.digest, "model.lora_config.npy"))
        as_tensor = bfloat16_tensor if route.precision == "bf16" else triton.Tensor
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
