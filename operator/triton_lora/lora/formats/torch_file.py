"""Reads what `torch.save` wrote, without torch and without running anything from the file.

The unpickler imports nothing. It knows the few names that describe a tensor, and answers each
with a function of ours that records where the bytes lie.
"""

import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from triton_lora.lora.formats.dtypes import STORAGE
from triton_lora.lora.formats.state_dicts import weights_in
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
    """Stands for OrderedDict, on which torch sets an attribute."""


class _Window(io.RawIOBase):
    """A stretch of a file, as a file of its own."""

    def __init__(self, file: io.FileIO, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._position)])
        self._position += count
        return count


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


def read_torch_zip(path: Path) -> TensorFile:
    return _read(path, _zip_contents)


def read_legacy_torch(path: Path) -> TensorFile:
    """The format before torch 1.6, which many checkpoints still have."""
    return _read(path, _legacy_contents)


def read_torch_within(path: Path, start: int, size: int) -> TensorFile:
    """A torch file that is a member of a tar archive."""
    with path.open("rb") as file:
        file.seek(start)
        is_zip = file.read(2) == b"PK"
    return _read(path, _zip_contents if is_zip else _legacy_contents, start, size)


def has_no_arrays(path: Path) -> bool:
    """Whether it is a torch file of mere settings, whichever classes its pickle needs."""
    try:
        with zipfile.ZipFile(path) as archive:
            (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(index) as file:
                data = file.read(_MAX_SETTINGS_BYTES)
    except Exception:  # zipfile raises many kinds for a damaged archive
        return False
    # A tensor names its storage's class. NumPy's arrays lie inside the pickle.
    return len(data) < _MAX_SETTINGS_BYTES and not (b"Storage" in data or b"ndarray" in data)


def _read(
    path: Path,
    contents: Callable[[BinaryIO], tuple[Any, dict[str, _Extent]]],
    start: int = 0,
    size: int | None = None,
) -> TensorFile:
    rest = path.stat().st_size - start
    size = rest if size is None else min(size, rest)
    with (
        path.open("rb", buffering=0) as whole,
        io.BufferedReader(_Window(whole, start, size)) as file,
    ):
        try:
            saved, extents = contents(file)
            if any(extent.offset + extent.nbytes > size for extent in extents.values()):
                raise DamagedFileError("is truncated")
            extents = {key: _Extent(start + at, nbytes) for key, (at, nbytes) in extents.items()}
            views = weights_in(saved, _View).items()
            return TensorFile({name: _locate(name, view, path, extents) for name, view in views})
        except DamagedFileError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise DamagedFileError(f"is a truncated or corrupt torch file ({error})") from error


def _unpickle(file: BinaryIO, dtypes: dict[str, str]) -> Any:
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


def _zip_contents(file: BinaryIO) -> tuple[Any, dict[str, _Extent]]:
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


def _legacy_contents(file: BinaryIO) -> tuple[Any, dict[str, _Extent]]:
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
