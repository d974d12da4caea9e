"""Reads the NF4 and FP4 weights of bitsandbytes as the values that QLoRA training computed with.

Each weight is an index into 16 levels, times the scale of its block. With double quantisation,
the scales are stored the same way, as indexes into 256 levels.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_lora.errors import Refusal
from triton_lora.lora.formats.dtypes import STORAGE, Floats, encode
from triton_lora.lora.formats.files import parse_json
from triton_lora.lora.formats.tensors import StoredTensor, is_shape

_STATE = re.compile(r"(?P<weight>.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
# The state is a JSON object of about 170 bytes.
_MAX_STATE_BYTES = 4096


def _scales_of(stored: StoredTensor, blocks: NDArray[np.int64]) -> Floats:
    first = int(blocks[0])
    return stored.rows(first, int(blocks[-1]) + 1).take(blocks - first)


@dataclass(frozen=True, kw_only=True)
class FourBitTensor(StoredTensor):
    """A 4-bit weight, read in the shape and type that it had before quantisation."""

    levels: StoredTensor
    scales_of: Callable[[NDArray[np.int64]], Floats]
    block_size: int

    def stored_rows(self, start: int, stop: int) -> NDArray[Any]:
        width = math.prod(self.shape[1:])
        first, end = start * width, stop * width
        packed = StoredTensor(self.name, self.path, self.offset, "U8", ((end + 1) // 2,))
        pairs = packed.stored_rows(first // 2, (end + 1) // 2)
        # A byte holds two weights, the first in its high half.
        byte, levels = np.arange(256), self.levels.read()
        table = np.stack([levels[byte >> 4], levels[byte & 15]], axis=1)
        values = table.take(pairs, axis=0).ravel()[first % 2 :][: end - first]
        blocks = np.arange(first // self.block_size, (end - 1) // self.block_size + 1)
        edges = np.clip(np.append(blocks, blocks[-1] + 1) * self.block_size, first, end)
        with np.errstate(all="ignore"):
            values *= self.scales_of(blocks).repeat(np.diff(edges))
        return encode(values, self.dtype, self.name).reshape(stop - start, *self.shape[1:])


def dequantised(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Replaces the four or six tensors that store each 4-bit weight with one FourBitTensor."""
    result = dict(tensors)
    for name in tensors:
        if match := _STATE.fullmatch(name):
            try:
                result[match["weight"]] = _take_weight(match["weight"], result.pop(name), result)
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                raise Refusal(
                    "CorruptBase",
                    f"The 4-bit weight {match['weight']} does not fit its quantisation state "
                    f"({error}). Download the base again.",
                ) from error
    return result


def _take_weight(name: str, saved: StoredTensor, tensors: dict[str, StoredTensor]) -> FourBitTensor:
    if saved.dtype != "U8" or len(saved.shape) != 1 or saved.nbytes > _MAX_STATE_BYTES:
        raise ValueError("the state is not text")
    state = parse_json(saved.stored_rows(0, saved.nbytes).tobytes(), saved.name, "CorruptBase")
    packed, shape = tensors[name], state["shape"]
    if not (is_shape(shape) and shape and (count := math.prod(shape))):
        raise ValueError("its shape")
    # For FSDP, the bytes are stored as a wider type, and padded to a whole element of it.
    if not 0 <= packed.nbytes - (count + 1) // 2 < STORAGE[packed.dtype].itemsize or packed.strides:
        raise ValueError("its size")

    def take(part: str, length: int, *dtypes: str) -> StoredTensor:
        tensor = tensors.pop(f"{name}.{part}")
        if math.prod(tensor.shape) != length or tensor.dtype not in dtypes or tensor.strides:
            raise ValueError(part)
        return replace(tensor, shape=(length,))

    floats, block_size = _TYPES.values(), _block_size(state["blocksize"])
    blocks = math.ceil(count / block_size)
    scales_of: Callable[[NDArray[np.int64]], Floats]
    if "nested_blocksize" in state:
        nested_size = _block_size(state["nested_blocksize"])
        indexes, levels = take("absmax", blocks, "U8"), take("nested_quant_map", 256, *floats)
        nested = take("nested_absmax", math.ceil(blocks / nested_size), *floats)
        offset = float(state["nested_offset"])

        def scales_of(wanted: NDArray[np.int64]) -> Floats:
            picked = levels.read()[indexes.stored_rows(int(wanted[0]), int(wanted[-1]) + 1)]
            scaled: Floats = picked * _scales_of(nested, wanted // nested_size)
            return scaled + np.float32(offset)
    else:
        scales_of = partial(_scales_of, take("absmax", blocks, *floats))
    return FourBitTensor(
        name,
        packed.path,
        packed.offset,
        _TYPES[state["dtype"]],
        tuple(shape),
        levels=take("quant_map", 16, *floats),
        scales_of=scales_of,
        block_size=block_size,
    )


def _block_size(value: object) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise ValueError("its block size")
    return value
