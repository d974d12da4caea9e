"""A tensor that stays on disk until some of its rows are asked for."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_lora.lora.formats.dtypes import STORAGE, Floats, decode

Shape = tuple[int, ...]

RowReader = Callable[[int, int], Floats]
"""Returns rows `start` to `stop` of a tensor's first axis. Callers must not modify them."""

# 256 KiB of float32: a block and its temporaries stay in the processor's cache.
BLOCK_ELEMENTS = 1 << 16

# The safetensors library has the same limit on a header, and NumPy allows at least 32 axes.
MAX_HEADER_BYTES = 100_000_000
MAX_AXES = 16

NEMO_CONFIG = "nemo_lora_config"
"""The metadata key under which a NeMo archive's rank and alpha are passed on, as PEFT fields."""


class DamagedFileError(Exception):
    """A damaged weights file. The caller picks the reason: a corrupt base or adapter."""


def row_ranges(shape: Shape) -> Iterator[tuple[int, int]]:
    rows = shape[0] if shape else 1
    step = max(1, BLOCK_ELEMENTS // max(1, math.prod(shape[1:])))
    for start in range(0, rows, step):
        yield start, min(start + step, rows)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    dtype: str
    shape: Shape
    strides: Shape | None = None
    """In elements. A pickle's tensor, or a view of another, may not be contiguous."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * STORAGE[self.dtype].itemsize

    def stored_rows(self, start: int, stop: int) -> NDArray[Any]:
        storage = STORAGE[self.dtype]
        shape = (stop - start, *self.shape[1:])
        if self.strides is None:
            return self._elements(start * math.prod(shape[1:]), math.prod(shape)).reshape(shape)
        span = 1 + sum((size - 1) * step for size, step in zip(shape, self.strides, strict=True))
        elements = self._elements(start * self.strides[0], span)
        strides = [step * storage.itemsize for step in self.strides]
        return np.ascontiguousarray(np.ndarray(shape, storage, elements, strides=strides))

    def rows(self, start: int, stop: int) -> Floats:
        return decode(self.stored_rows(start, stop), self.dtype)

    def blocks(self) -> Iterator[Floats]:
        return (self.rows(start, stop) for start, stop in row_ranges(self.shape))

    def has_values_of(self, other: "StoredTensor") -> bool:
        return self.shape == other.shape and all(map(np.array_equal, self.blocks(), other.blocks()))

    def is_zero(self) -> bool:
        return not any(block.any() for block in self.blocks())

    def read(self) -> Floats:
        return self.rows(0, self.shape[0] if self.shape else 1).reshape(self.shape)

    def _elements(self, first: int, count: int) -> NDArray[Any]:
        # Mapping the file would count every page that was touched towards the process's memory.
        elements = np.empty(count, STORAGE[self.dtype])
        with open(self.path, "rb") as file:
            file.seek(self.offset + first * elements.itemsize)
            if file.readinto(elements.data) != elements.nbytes:
                raise OSError(f"{self.path} became shorter while {self.name} was being read")
        return elements


@dataclass(frozen=True, kw_only=True)
class _Computed(StoredTensor):
    compute: Callable[[], Floats]

    def stored_rows(self, start: int, stop: int) -> NDArray[Any]:
        return np.ascontiguousarray(self.compute().reshape(self.shape)[start:stop])


def computed(origin: StoredTensor, shape: Shape, compute: Callable[[], Floats]) -> StoredTensor:
    """Returns a tensor that is computed from an adapter's small ones, named like `origin`.

    It is computed whole on every read, so that a plan holds no weights in memory.
    """
    return _Computed(origin.name, origin.path, origin.offset, "F32", shape, compute=compute)


def concatenated(tensors: Sequence[StoredTensor], width: int) -> StoredTensor:
    rows = sum(math.prod(tensor.shape) for tensor in tensors) // width
    return computed(
        tensors[0],
        (rows, width),
        lambda: np.concatenate([tensor.read().reshape(-1, width) for tensor in tensors]),
    )


def transposed(matrix: StoredTensor) -> StoredTensor:
    if isinstance(matrix, _Computed):
        return computed(matrix, matrix.shape[::-1], lambda: matrix.read().T)
    return _moved(matrix, 0, matrix.shape[::-1], _strides(matrix)[::-1])


def row_slice(tensor: StoredTensor, start: int, stop: int) -> StoredTensor:
    shape = (stop - start, *tensor.shape[1:])
    if isinstance(tensor, _Computed):
        return computed(tensor, shape, lambda: tensor.rows(start, stop))
    return _moved(tensor, start * _strides(tensor)[0], shape, _strides(tensor))


def matrix_of(stack: StoredTensor, number: int) -> StoredTensor:
    """Returns one matrix of a stack. The stack must be stored, not computed."""
    step, *strides = _strides(stack)
    return _moved(stack, number * step, stack.shape[1:], tuple(strides))


def _strides(tensor: StoredTensor) -> Shape:
    shape = tensor.shape
    return tensor.strides or tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _moved(tensor: StoredTensor, first: int, shape: Shape, strides: Shape) -> StoredTensor:
    offset = tensor.offset + first * STORAGE[tensor.dtype].itemsize
    return replace(tensor, offset=offset, shape=shape, strides=strides)


@dataclass(frozen=True)
class TensorFile:
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str] = field(default_factory=dict)


def is_shape(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) <= MAX_AXES
        and all(type(size) is int and 0 <= size < 2**63 for size in value)
    )
