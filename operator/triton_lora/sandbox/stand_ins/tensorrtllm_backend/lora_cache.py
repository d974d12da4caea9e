"""TensorRT-LLM's host cache of LoRA weights: its pages, its eviction and its messages.

Of the cache on the GPU there is only the check of its size.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from .decoder import Lora
from .engine import Engine, widen

# The runtime's id and name of each module, and its name in Hugging Face.
_MODULES = {
    1: ("attn_q", "q_proj"),
    2: ("attn_k", "k_proj"),
    3: ("attn_v", "v_proj"),
    4: ("attn_dense", "o_proj"),
    5: ("mlp_h_to_4h", "gate_proj"),
    6: ("mlp_4h_to_h", "down_proj"),
    7: ("mlp_gate", "up_proj"),
}
_STORED_AS = {"float32": "float32", "float16": "float16", "bfloat16": "uint16"}


@dataclass(frozen=True)
class LoraRequest:
    task: int
    weights: NDArray[Any] | None
    config: NDArray[Any] | None


@dataclass
class _Task:
    lora: Lora
    pages: int
    requests: int = 0


class LoraCache:
    def __init__(
        self,
        engine: Engine,
        host_bytes: int,
        device_bytes: int,
        optimal_rank: int,
        largest_rank: int,
        log: Callable[[str], None],
    ) -> None:
        self._engine, self._log = engine, log
        self._tasks: OrderedDict[int, _Task] = OrderedDict()
        self._widths = {
            number: engine.decoder.widths(module)
            for number, (name, module) in _MODULES.items()
            if name in engine.lora_modules
        }
        optimal_rank = min(optimal_rank, engine.max_lora_rank)
        largest_rank = min(largest_rank, engine.max_lora_rank)
        sizes, layers = [sum(widths) for widths in self._widths.values()], engine.decoder.layers
        self._slot_values = min(sizes)
        self._page_slots = max(
            optimal_rank * layers * sum(map(self._slots, sizes)),
            self._slots(largest_rank * max(sizes)),
        )
        slot_bytes = self._slot_values * (4 if engine.dtype == "float32" else 2)
        needed = self._slots(largest_rank * layers * sum(sizes))
        for place, size in (("host", host_bytes), ("device", device_bytes)):
            _expect(
                size // slot_bytes >= needed,
                f"Not enough space allocated to {place} LoRA cache to hold 1 max sized LoRA "
                f"{size // slot_bytes} < {needed}",
            )
        self._pages = math.ceil(host_bytes // slot_bytes / self._page_slots)

    def acquire(self, request: LoraRequest) -> Lora:
        """The task cannot be evicted until it is released. A cached id keeps its old weights."""
        if request.weights is not None or request.config is not None:
            task = self._unpack(request.weights, request.config)
            self._log(f"received weights of task {request.task}")
            if request.task not in self._tasks:
                self._make_room(request.task, task.pages)
                self._tasks[request.task] = task
        elif request.task not in self._tasks:
            raise ValueError(
                f"LoRA task {request.task} not found in cache. "
                "Please send LoRA weights with request"
            )
        self._tasks[request.task].requests += 1
        return self._tasks[request.task].lora

    def release(self, task: int) -> None:
        self._tasks[task].requests -= 1
        self._tasks.move_to_end(task)

    def _make_room(self, newcomer: int, pages: int) -> None:
        if pages > self._pages - sum(task.pages for task in self._tasks.values() if task.requests):
            raise ValueError(f"PEFT Cache is full. Could not store taskId={newcomer}")
        while pages > self._pages - sum(task.pages for task in self._tasks.values()):
            oldest = next(number for number, task in self._tasks.items() if not task.requests)
            del self._tasks[oldest]
            self._log(f"evicted task {oldest}")

    def _unpack(self, weights: NDArray[Any] | None, config: NDArray[Any] | None) -> _Task:
        if weights is None or config is None:
            raise ValueError("Request for LoRA inference must have both lora_weights and lora_keys")
        _expect(weights.ndim == config.ndim == 2, "Invalid shape for lora_weights tensor")
        _expect(
            len(weights) == len(config),
            "Expected dim1 lora_weights and lora_keys to have the same size",
        )
        _expect(config.shape[1] in (3, 4), "Expected dim2 of lora_keys to have a size in [3, 4]")
        _expect(
            weights.dtype == _STORED_AS[self._engine.dtype],
            "Expected lora weights to be the same data type as base model",
        )
        lora, pages, used = {}, 1, 0
        for row, (number, layer, rank, *is_dora) in zip(weights, config.tolist(), strict=True):
            # Without the DoRA plugin the runtime checks for the magnitudes, and never uses them.
            self._check_row(len(row), number, layer, rank, any(is_dora))
            inputs, outputs = self._widths[number]
            middle, end = rank * inputs, rank * (inputs + outputs)
            lora[layer, _MODULES[number][1]] = (
                widen(row[:middle]).reshape(rank, inputs),
                widen(row[middle:end]).reshape(outputs, rank),
            )
            if used + self._slots(end) > self._page_slots:
                pages, used = pages + 1, 0
            used += self._slots(end)
        return _Task(lora, pages)

    def _check_row(self, values: int, number: int, layer: int, rank: int, is_dora: bool) -> None:
        name, highest = _MODULES.get(number, (str(number),))[0], self._engine.max_lora_rank
        _expect(
            0 <= layer < self._engine.decoder.layers,
            "Expected layerId to be in the range [0, numModelLayers)",
        )
        _expect(rank > 0, "Expected adapterSize to be > 0")
        _expect(number in self._widths, f"lora module {name} not enabled for this model")
        inputs, outputs = self._widths[number]
        _expect(
            rank * (inputs + outputs) + is_dora * outputs <= values,
            f"lora_weights has too few values for {name}",
        )
        _expect(
            rank <= highest,
            f"Invalid low_rank ({rank}). low_rank must be smaller than mMaxLowRank ({highest})",
        )

    def _slots(self, values: int) -> int:
        return math.ceil(values / self._slot_values)


def _expect(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)
