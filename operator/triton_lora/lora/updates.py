"""The one form that every layout is reduced to, and the arithmetic of merging it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from triton_lora.lora.deltas import Delta
from triton_lora.lora.formats.dtypes import Floats
from triton_lora.lora.formats.tensors import RowReader, Shape, StoredTensor, row_ranges


@dataclass(frozen=True)
class TokenRows:
    """Rows of an embedding that were trained in full, and replace the base's."""

    indices: tuple[int, ...]
    values: StoredTensor


@dataclass(frozen=True)
class Magnitude:
    """DoRA: after the delta is added, each slice along `axis` is brought to a trained length."""

    lengths: StoredTensor
    axis: int
    strength: float = 1.0
    """Interpolates between the base's weights, at 0, and the result, at 1."""


@dataclass(frozen=True)
class WeightUpdate:
    name: str
    """The checkpoint name, or the module name of a tensor that the checkpoint lacks."""
    shape: Shape
    """The shape of the result."""
    source: str | None
    """The base tensor that `blocks` reads, or None if it reads none.

    It differs from `name` for the side of a tied pair that the checkpoint does not store.
    """
    replacement: StoredTensor | None = None
    """The adapter's tensor that takes the place of the base's, before anything is added."""
    tokens: TokenRows | None = None
    delta: Delta | None = None
    scale: float = 1.0
    magnitude: Magnitude | None = None
    resizes_columns: bool = False
    """The base's rows are cut, or filled up with zeros, to the result's width."""
    source_rows: int | None = None
    """The base's number of rows, if `tokens` are appended to them."""

    def blocks(self, read_base: RowReader | None) -> Iterator[Floats]:
        """Yields the merged tensor in consecutive blocks of rows, shaped (rows, *shape[1:]).

        `read_base` gives rows of the unmerged `source`, and may be asked for a row twice.
        It may be None where `source` is.
        """
        read_start = self._start(read_base)
        if self.delta is None:
            for start, stop in row_ranges(self.shape):
                yield read_start(start, stop)
            return
        read_delta = self.delta.load(self.scale)

        def read_sum(start: int, stop: int) -> Floats:
            block = read_delta(start, stop).reshape(stop - start, *self.shape[1:])
            block += read_start(start, stop)
            return block

        read = self._normalised(read_sum, read_start, self.magnitude)
        for start, stop in row_ranges(self.shape):
            # What overflows is refused when it is encoded, with the tensor's name.
            with np.errstate(all="ignore"):
                block = read(start, stop)
            yield block

    def _start(self, read_base: RowReader | None) -> RowReader:
        read = self.replacement.rows if self.replacement else read_base
        if read is None:
            raise ValueError(f"{self.name} needs a reader for {self.source}")
        indices = np.array(self.tokens.indices if self.tokens else (), dtype=np.int64)
        values = self.tokens.values.read() if self.tokens else None

        def read_start(start: int, stop: int) -> Floats:
            block = (
                read(start, stop) if self.source_rows is None else self._grown(read, start, stop)
            )
            if self.resizes_columns:
                block = block.reshape(stop - start, -1)[:, : self.shape[1]]
                block = np.pad(block, [(0, 0), (0, self.shape[1] - block.shape[1])])
            block = block.reshape(stop - start, *self.shape[1:])
            if values is not None:
                inside = (indices >= start) & (indices < stop)
                block = block.copy()
                block[indices[inside] - start] = values[inside]
            return block

        return read_start

    def _grown(self, read: RowReader, start: int, stop: int) -> Floats:
        block = np.zeros((stop - start, *self.shape[1:]), np.float32)
        if (end := min(stop, self.source_rows or 0)) > start:
            block[: end - start] = read(start, end)
        return block

    def _normalised(
        self, read_sum: RowReader, read_start: RowReader, magnitude: Magnitude | None
    ) -> RowReader:
        if magnitude is None:
            return read_sum
        others = tuple(axis for axis in range(len(self.shape)) if axis != magnitude.axis)
        along_axis = [size if axis == magnitude.axis else 1 for axis, size in enumerate(self.shape)]
        lengths = magnitude.lengths.read().reshape(along_axis)

        def squares(block: Floats) -> Floats:
            total: Floats = np.square(block).sum(others, keepdims=True)
            return total

        # A column runs through every block, so its length takes a pass of its own.
        columns = np.zeros_like(lengths)
        if magnitude.axis != 0:
            with np.errstate(all="ignore"):
                for start, stop in row_ranges(self.shape):
                    columns += squares(read_sum(start, stop))

        def read(start: int, stop: int) -> Floats:
            block = read_sum(start, stop)
            wanted, found = (
                (lengths, columns) if magnitude.axis else (lengths[start:stop], squares(block))
            )
            # An infinite length would scale the slice to zero and hide the overflow.
            block *= np.where(np.isinf(found), np.nan, wanted / np.sqrt(np.where(found, found, 1)))
            if magnitude.strength != 1:
                block *= magnitude.strength
                block += (1 - magnitude.strength) * read_start(start, stop)
            return block

        return read
