"""Reads and writes safetensors headers. The library's NumPy reader lacks bfloat16 and offsets."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from triton_lora.lora.formats.dtypes import STORAGE
from triton_lora.lora.formats.tensors import (
    MAX_HEADER_BYTES,
    DamagedFileError,
    Shape,
    StoredTensor,
    TensorFile,
    is_shape,
)


def read_safetensors(path: Path) -> TensorFile:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise DamagedFileError(
                f"claims a header of {length} bytes, and the limit is {MAX_HEADER_BYTES}"
            )
        if 8 + length > size:
            raise DamagedFileError("is truncated within its header")
        try:
            header = json.loads(file.read(length), object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise DamagedFileError(f"has a corrupt safetensors header ({error})") from error
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise DamagedFileError("has header metadata that is not a map of strings")
    tensors = [_tensor(path, 8 + length, name, entry) for name, entry in header.items()]
    end = 8 + length
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != end:
            raise DamagedFileError(f"is corrupt: {tensor.name} overlaps a tensor or leaves a gap")
        end += tensor.nbytes
        if end > size:
            raise DamagedFileError(f"is truncated: it ends within {tensor.name}")
    return TensorFile({tensor.name: tensor for tensor in tensors}, metadata)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, value in pairs:
        if name in entries:
            raise ValueError(f"{name} is in it twice")
        entries[name] = value
    return entries


def _tensor(path: Path, data_start: int, name: str, entry: object) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [int(start), int(stop)]}:
            if dtype not in STORAGE:
                raise DamagedFileError(f"holds {name} in the unsupported type {dtype}")
            if is_shape(shape):
                tensor = StoredTensor(name, path, data_start + start, dtype, tuple(shape))
                if tensor.nbytes == stop - start:
                    return tensor
    raise DamagedFileError(f"has a corrupt header entry for {name}")


def header_for(tensors: Iterable[tuple[str, str, Shape]]) -> bytes:
    """Returns the header for tensors given as (name, dtype, shape), in this order."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, dtype, shape in tensors:
        stop = start + math.prod(shape) * STORAGE[dtype].itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(header, separators=(",", ":")).encode()
    # Loaders that map the file need aligned data.
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
