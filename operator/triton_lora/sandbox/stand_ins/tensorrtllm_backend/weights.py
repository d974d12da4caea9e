"""Reads safetensors files, of which the stand-in's engines are a kind, with NumPy alone."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def widen(stored: NDArray[Any]) -> Floats:
    """NumPy has no bfloat16, so uint16 stands for it."""
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return np.array(stored, np.float32)


def read_weights(path: Path) -> dict[str, Floats]:
    content = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    weights = {}
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        stored = np.asarray(content[start + first : start + last]).view(_STORAGE[entry["dtype"]])
        weights[name] = widen(stored).reshape(entry["shape"])
    return weights
