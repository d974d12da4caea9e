"""Reads what `torch.save` wrote, without torch and without running anything from the file.

The unpickler imports nothing. It resolves the few names that describe a tensor to functions of
ours, which record where the bytes lie.
"""

import io
import math
import pickle
import pickletools
import re
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from triton_lora.lora.formats.dtypes import STORAGE
from triton_lora.lora.formats.tensors import (
    MAX_HEADER_BYTES,
    DamagedFileError,
    Shape,
    StoredTensor,
    TensorFile,
    is_shape,
)

_STORAGE_TYPES = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
}
# transformers' TrainingArguments take 6 KB.
_MAX_SETTINGS_BYTES = 1 << 20
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_WHOLE = re.compile(r"(model|module|lora|network|adapter|weights)?_?(state_dict)?")
_COMPONENT = re.compile(
    r"(unet|transformer|text_encoder(?:_[23])?)(_lora)?(_state_dict|_layers|_weights)?"
)
_TRAINING_STATE = re.compile(r"optim|^opt$|sched|rng|loss|metric|callbacks|loops|epoch")
# Layers have these in their names too: a decoder's `score` head, `timestep_proj`, `upscaler`.
_STATE_OR_LAYER = re.compile(r"score|step|scaler|random")
_OPTIMIZER = {"state", "param_groups"}
_PARAMETER = re.compile(r"(^|\.)(weight|bias)$")


class _Storage(NamedTuple):
    key: str
    dtype: str


class _View(NamedTuple):
    storage: _Storage
    first: int
    shape: Shape
    strides: Shape


class _Extent(NamedTuple):
    offset: int
    nbytes: int


class _StateDict(dict[Any, Any]):
    """Replaces OrderedDict. A plain dict would reject the attribute that torch sets."""


class _WeightsUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, dtypes: dict[str, str]) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so it gets new objects each time.
        match module, name:
            case "collections", "OrderedDict":
                return lambda *items: _StateDict(*items)
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        raise DamagedFileError(
            f"is a pickle that needs {module}.{name}, and pickles are loaded weights-only"
        )

    def persistent_load(self, reference: Any) -> _Storage:
        match reference:
            case ("storage", str(dtype), str(key), _, _) | (
                ("storage", str(dtype), str(key), _, _, None)
            ):
                self._dtypes[key] = dtype
                return _Storage(key, dtype)
        raise pickle.UnpicklingError("unknown kind of storage")


def read_torch(file: IO[bytes], path: Path, start: int = 0) -> TensorFile:
    """Reads a torch file whose bytes lie at `start` in `path`, which may be a tar archive."""
    try:
        size = min(file.seek(0, io.SEEK_END), path.stat().st_size - start)
        file.seek(0)
        # Many checkpoints still have the format from before torch 1.6, which is not a zip.
        read = _zip_contents if file.read(2) == b"PK" else _legacy_contents
        file.seek(0)
        saved, extents = read(file)
        if any(extent.offset + extent.nbytes > size for extent in extents.values()):
            raise DamagedFileError("is truncated")
        extents = {key: _Extent(start + at, nbytes) for key, (at, nbytes) in extents.items()}
        views = _weights_in(saved).items()
        return TensorFile({name: _locate(name, view, path, extents) for name, view in views})
    except DamagedFileError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DamagedFileError(f"is a truncated or corrupt torch file ({error})") from error


def has_no_arrays(path: Path) -> bool:
    """Whether a torch file holds only settings. It is not unpickled, so any class may be in it."""
    try:
        with zipfile.ZipFile(path) as archive:
            (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(index) as file:
                data = file.read(_MAX_SETTINGS_BYTES)
    except Exception:  # zipfile raises many kinds for a damaged archive
        return False
    # A tensor names its storage's class. NumPy's arrays lie inside the pickle.
    return len(data) < _MAX_SETTINGS_BYTES and not (b"Storage" in data or b"ndarray" in data)


def _unpickle(file: IO[bytes], dtypes: dict[str, str]) -> Any:
    start = file.tell()
    data = file.read(min(MAX_HEADER_BYTES, file.seek(0, io.SEEK_END) - file.seek(start)))
    # A dry run finds the end, and stops a few bytes from making the unpickler reserve gigabytes.
    length = 0
    for count, (opcode, argument, position) in enumerate(pickletools.genops(data)):
        if opcode.name.endswith("PUT") and int(argument or 0) > count + 1:
            raise pickle.UnpicklingError("memo index out of range")
        length = (position or 0) + 1
    file.seek(start + length)
    return _WeightsUnpickler(data[:length], dtypes).load()


def _zip_contents(file: IO[bytes]) -> tuple[Any, dict[str, _Extent]]:
    with zipfile.ZipFile(file) as archive:
        records = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in records:
            raise DamagedFileError("is a zip archive that torch.save did not write")
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in records.values()):
            raise DamagedFileError("is a torch file that was compressed again after saving")
        if "byteorder" in records and archive.read(records["byteorder"]) != b"little":
            raise DamagedFileError("was saved on a big-endian machine")
        if records["data.pkl"].file_size > MAX_HEADER_BYTES:
            raise DamagedFileError(f"has an index above the limit of {MAX_HEADER_BYTES} bytes")
        saved = _unpickle(io.BytesIO(archive.read(records["data.pkl"])), {})
    extents = {}
    for name, entry in records.items():
        # An entry's own header has 30 bytes, ending with the lengths of two fields that follow.
        file.seek(entry.header_offset + 26)
        offset = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        extents[name.removeprefix("data/")] = _Extent(offset, entry.file_size)
    return saved, extents


def _legacy_contents(file: IO[bytes]) -> tuple[Any, dict[str, _Extent]]:
    dtypes: dict[str, str] = {}
    if _unpickle(file, dtypes) != _LEGACY_MAGIC:
        raise DamagedFileError("is a pickle that torch.save did not write")
    _version, _system, saved, keys = (_unpickle(file, dtypes) for _ in range(4))
    extents = {}
    for key in keys:
        nbytes = struct.unpack("<Q", file.read(8))[0] * STORAGE[dtypes[key]].itemsize
        extents[key] = _Extent(file.tell(), nbytes)
        file.seek(nbytes, io.SEEK_CUR)
    return saved, extents


def _locate(name: str, view: _View, path: Path, extents: dict[str, _Extent]) -> StoredTensor:
    if not (is_shape(view.shape) and is_shape(view.strides) and is_shape([view.first])):
        raise DamagedFileError(f"has a corrupt entry for {name}")
    extent, itemsize = extents[view.storage.key], STORAGE[view.storage.dtype].itemsize
    axes = list(zip(view.shape, view.strides, strict=True))
    count = math.prod(view.shape)
    span = 1 + sum((size - 1) * step for size, step in axes)
    # The count matters too: with strides of 0, a few bytes could pose as a tensor of any size.
    if count and max(view.first + span, count) * itemsize > extent.nbytes:
        raise DamagedFileError(f"is corrupt: {name} is larger than its storage")
    contiguous = count == 0 or all(
        size == 1 or step == math.prod(view.shape[axis + 1 :])
        for axis, (size, step) in enumerate(axes)
    )
    offset = extent.offset + view.first * itemsize
    strides = None if contiguous else tuple(view.strides)
    return StoredTensor(name, path, offset, view.storage.dtype, tuple(view.shape), strides)


def _weights_in(saved: Any) -> dict[str, _View]:
    # cloneofsimo's trainer saves a list: up, then down, of each module in turn.
    is_list = isinstance(saved, list) and all(isinstance(each, _View) for each in saved)
    if is_list and saved and len(saved) % 2 == 0:
        return {f"{n // 2}:{'down' if n % 2 else 'up'}": each for n, each in enumerate(saved)}
    if not isinstance(saved, dict):
        raise DamagedFileError("holds no state dict")
    if saved.keys() == _OPTIMIZER:
        return {}
    if not any(isinstance(value, dict) and value for value in saved.values()):
        return _flat_state_dict(saved)
    parts: dict[str, dict[str, _View]] = {}
    for name, value in saved.items():
        if _is_training_state(str(name), value) or not _has_tensors(value):
            continue
        component = _COMPONENT.fullmatch(str(name))
        prefix = f"{component[1]}." if component else ""
        known = component or _WHOLE.fullmatch(str(name))
        if not (known and isinstance(value, dict)) or prefix in parts:
            raise DamagedFileError(
                f"has tensors under {name!r}, which are of no known part. It must hold one "
                "state dict, or one for each component"
            )
        parts[prefix] = _flat_state_dict(value)
    return {
        name if name.startswith((prefix, "lora_")) else prefix + name: value
        for prefix, part in parts.items()
        for name, value in part.items()
    }


def _is_training_state(name: str, value: Any) -> bool:
    if _TRAINING_STATE.search(name):
        return True
    # A `score` that is a matrix is a classification head, not a metric.
    if name == "score" and len(getattr(value, "shape", ())) == 2:
        return False
    entries = value.items() if isinstance(value, dict) else [(name, value)]
    is_layer = any(_PARAMETER.search(str(k)) and isinstance(v, _View) for k, v in entries)
    return bool(_STATE_OR_LAYER.search(name)) and not is_layer


def _flat_state_dict(saved: dict[Any, Any]) -> dict[str, _View]:
    # Megatron's layers each save an entry for Transformer Engine, which is empty in an adapter.
    saved = {k: v for k, v in saved.items() if v is not None or not str(k).endswith("_extra_state")}
    for name, value in saved.items():
        if not isinstance(name, str) or not isinstance(value, _View):
            raise DamagedFileError(f"is not a plain state dict: {name!r} is not a tensor")
    return dict(saved)


def _has_tensors(value: Any) -> bool:
    # A pickle's containers can hold themselves.
    waiting, seen = [value], set()
    while waiting:
        each = waiting.pop()
        if isinstance(each, _View):
            return True
        if isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            waiting += each.values() if isinstance(each, dict) else each
    return False
