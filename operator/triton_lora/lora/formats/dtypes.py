"""Conversions between float32 and the stored types, under their safetensors names.

bfloat16 is done with integer operations: importing a library for it costs more than a merge.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_lora.api.recipe import Precision
from triton_lora.errors import Refusal

Floats = NDArray[np.float32]

STORAGE: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
    "F8_E4M3": np.dtype("u1"),
    "F8_E5M2": np.dtype("u1"),
    "I64": np.dtype("<i8"),
    "I32": np.dtype("<i4"),
    "I16": np.dtype("<i2"),
    "I8": np.dtype("i1"),
    "U64": np.dtype("<u8"),
    "U32": np.dtype("<u4"),
    "U16": np.dtype("<u2"),
    "U8": np.dtype("u1"),
    "BOOL": np.dtype("?"),
}
FLOAT_TYPES = frozenset({"F64", "F32", "F16", "BF16"})
STORED_AS: dict[Precision, str] = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
DTYPE_NAMES: dict[Precision, str] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
"""The names of the types in torch and in config files."""

# The smallest magnitudes that round to infinity: half a step above each type's largest value.
_OVERFLOWS_AT = {
    "F64": float("inf"),
    "F32": float("inf"),
    "F16": 2.0**16 - 2.0**4,
    "BF16": 2.0**128 - 2.0**119,
}


def decode(stored: NDArray[Any], dtype: str) -> Floats:
    if dtype == "BF16":
        bits = stored.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return stored.astype(np.float32, copy=False)


def encode(values: Floats, dtype: str, name: str) -> NDArray[Any]:
    """Rounds to nearest even, as torch does. `dtype` is F32, F16, BF16 or F64.

    The result is contiguous. A value that would overflow is refused, naming the tensor `name`.
    """
    values = np.ascontiguousarray(values, dtype=np.float32)
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    if not largest < _OVERFLOWS_AT[dtype]:
        raise Refusal(
            "NonFiniteWeights",
            f"{name} is not finite in {dtype}: it reaches {largest:g}. "
            "Lower the scale, or use a base and a precision with a wider range, such as bf16.",
        )
    if dtype != "BF16":
        return values.astype(STORAGE[dtype], copy=False)
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded.astype(STORAGE[dtype])
