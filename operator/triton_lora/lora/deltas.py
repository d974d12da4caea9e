"""The ways in which an adapter factors what it adds to a weight.

Each is checked from shapes alone, and multiplied out only a block of rows at a time.
"""

import math
from dataclasses import dataclass

import numpy as np

from triton_lora.lora.formats.dtypes import Floats
from triton_lora.lora.formats.tensors import RowReader, Shape, StoredTensor


def _matrix(values: Floats) -> Floats:
    return values.reshape(len(values), -1)


@dataclass(frozen=True)
class Dense:
    """A delta that is not factored: a bias, or one side of a Kronecker product."""

    values: StoredTensor

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def load(self, scale: float) -> RowReader:
        return lambda start, stop: _matrix(self.values.rows(start, stop)) * np.float32(scale)

    def is_zero(self) -> bool:
        return self.values.is_zero()


@dataclass(frozen=True)
class LowRank:
    """up [out, r] times down [r, in, *kernel]. In Tucker form, core [r, r, *kernel] is between."""

    up: StoredTensor
    down: StoredTensor
    core: StoredTensor | None = None
    up_is_transposed: bool = False
    """LyCORIS stores the `up` of a LoHa or LoKr Tucker product as [r, out]."""
    transposed: bool = False
    """The weight is [in, out], as in an embedding or a Conv1D."""

    @property
    def rank(self) -> int:
        """The inner size of `factors`."""
        return (self.core or self.down).shape[0]

    @property
    def shape(self) -> Shape:
        out = self.up.shape[1 if self.up_is_transposed else 0]
        if self.transposed:
            return (self.down.shape[1], out)
        return (out, self.down.shape[1], *(self.core or self.down).shape[2:])

    def factors_agree(self) -> bool:
        if any(len(part.shape) < 2 for part in (self.up, self.down, self.core) if part):
            return False
        inner = self.up.shape[0 if self.up_is_transposed else 1]
        if math.prod(self.up.shape[2:]) != 1:
            return False
        if self.core is None:
            return inner == self.rank
        return (
            self.core.shape[:2] == (inner, self.down.shape[0])
            and math.prod(self.down.shape[2:]) == 1
        )

    def factors(self, scale: float) -> tuple[Floats, Floats]:
        """Returns the two matrices whose product is the delta, with its kernel axes flattened."""
        left, right = _matrix(self.up.read()), _matrix(self.down.read())
        if self.up_is_transposed:
            left = left.T
        if self.core:
            right = _matrix(np.einsum("pq...,qi->pi...", self.core.read(), right, optimize=True))
        if self.transposed:
            left, right = right.T, left.T
        with np.errstate(all="ignore"):
            return left * np.float32(scale), right

    def load(self, scale: float) -> RowReader:
        left, right = self.factors(scale)
        return lambda start, stop: left[start:stop] @ right

    def is_zero(self) -> bool:
        return any(part.is_zero() for part in (self.up, self.down, self.core) if part)


@dataclass(frozen=True)
class Hadamard:
    """LoHa: the element-wise product of two low-rank matrices."""

    first: LowRank
    second: LowRank

    @property
    def shape(self) -> Shape:
        return self.first.shape

    def load(self, scale: float) -> RowReader:
        first, second = self.first.load(scale), self.second.load(1)
        return lambda start, stop: first(start, stop) * second(start, stop)

    def is_zero(self) -> bool:
        return self.first.is_zero() or self.second.is_zero()


@dataclass(frozen=True)
class Kronecker:
    """LoKr: a copy of `inner` for each element of the small matrix `outer`."""

    outer: Dense | LowRank
    inner: Dense | LowRank

    @property
    def shape(self) -> Shape:
        rows, columns, *_ = self.outer.shape
        inner_rows, inner_columns, *kernel = self.inner.shape
        return (rows * inner_rows, columns * inner_columns, *kernel)

    def load(self, scale: float) -> RowReader:
        with np.errstate(all="ignore"):
            outer = self.outer.load(scale)(0, self.outer.shape[0])
            inner = self.inner.load(1)(0, self.inner.shape[0])

        def read(start: int, stop: int) -> Floats:
            outer_rows, inner_rows = np.divmod(np.arange(start, stop), len(inner))
            return _matrix(outer[outer_rows, :, None] * inner[inner_rows, None, :])

        return read

    def is_zero(self) -> bool:
        return self.outer.is_zero() or self.inner.is_zero()


@dataclass(frozen=True)
class PickedRows:
    """Some rows of a fused layer's delta, for deltas whose factors cannot be sliced."""

    whole: "Delta"
    runs: tuple[range, ...]

    @property
    def shape(self) -> Shape:
        return (sum(map(len, self.runs)), *self.whole.shape[1:])

    def load(self, scale: float) -> RowReader:
        read_whole, rows = self.whole.load(scale), np.concatenate(self.runs)

        def read(start: int, stop: int) -> Floats:
            wanted = rows[start:stop]
            runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
            return np.concatenate([read_whole(int(run[0]), int(run[-1]) + 1) for run in runs])

        return read

    def is_zero(self) -> bool:
        return self.whole.is_zero()


@dataclass(frozen=True)
class Stacked:
    """A matrix for each expert of a layer. None stands for an expert that does not change."""

    matrices: tuple["Delta | None", ...]

    @property
    def shape(self) -> Shape:
        return (len(self.matrices), *next(filter(None, self.matrices)).shape)

    def load(self, scale: float) -> RowReader:
        _, rows, columns = self.shape

        def read(start: int, stop: int) -> Floats:
            block = np.zeros((stop - start, rows * columns), np.float32)
            for values, matrix in zip(block, self.matrices[start:stop], strict=True):
                if matrix:
                    values[:] = matrix.load(scale)(0, rows).ravel()
            return block

        return read

    def is_zero(self) -> bool:
        return all(matrix.is_zero() for matrix in self.matrices if matrix)


@dataclass(frozen=True)
class Sum:
    """The deltas that several adapters add to one weight, each with its scale."""

    terms: tuple[tuple["Delta", float], ...]

    @property
    def shape(self) -> Shape:
        return self.terms[0][0].shape

    def load(self, scale: float) -> RowReader:
        readers = [delta.load(scale * own) for delta, own in self.terms]
        return lambda start, stop: np.sum([read(start, stop) for read in readers], axis=0)

    def is_zero(self) -> bool:
        return all(delta.is_zero() for delta, _ in self.terms)


Delta = Dense | LowRank | Hadamard | Kronecker | PickedRows | Stacked | Sum
"""`load` reads the factors, and returns a reader of new arrays shaped (rows, all other axes)."""
