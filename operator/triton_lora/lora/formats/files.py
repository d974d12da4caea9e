"""Opens a user's weights and JSON files. The content decides the format, not the name."""

import json
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.lora.formats.safetensors_file import read_safetensors
from triton_lora.lora.formats.tensors import DamagedFileError, TensorFile

# A shard index of a model with 100,000 tensors has about 10 MB.
MAX_JSON_BYTES = 32 << 20

_LFS_POINTER = b"version https://git-lfs"


def open_weights(path: Path, reason: str) -> TensorFile:
    """Reads the index of a weights file. A damaged file is refused with `reason`."""
    head = _head(path, 512, reason)
    try:
        # A safetensors file starts with a length, whose low bytes can look like any signature.
        if head[4:9] == b"\0\0\0\0{":
            return read_safetensors(path)
        if head.startswith((b"PK\x03\x04", b"\x80")):
            # Imported here because zipfile and pickletools would slow down every other merge.
            from triton_lora.lora.formats.torch_file import read_torch

            with path.open("rb") as file:
                return read_torch(file, path)
        if head[257:262] == b"ustar":
            from triton_lora.lora.formats.nemo import read_nemo

            return read_nemo(path)
        if not head:
            raise DamagedFileError("is empty")
        if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            raise DamagedFileError("is a web page or a server's error, not the weights")
        if head.startswith(b"GGUF"):
            raise DamagedFileError("is a GGUF file, which is not supported")
        raise DamagedFileError("is corrupt: it is neither a safetensors file nor a torch pickle")
    except DamagedFileError as error:
        raise Refusal(
            reason,
            f"{path.name} {error}. Download it again, or save its tensors again as safetensors.",
        ) from error


def read_json(path: Path, reason: str) -> Json:
    data = _head(path, MAX_JSON_BYTES + 1, reason)
    if len(data) > MAX_JSON_BYTES:
        raise Refusal(reason, f"{path.name} is above the limit of {MAX_JSON_BYTES} bytes.")
    return parse_json(data, path.name, reason)


def parse_json(data: bytes | str, label: str, reason: str) -> Json:
    fix = "Restore it as the library saved it."
    try:
        parsed = json.loads(data)
        # Half a surrogate pair parses, and then cannot be written anywhere.
        json.dumps(parsed, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise Refusal(reason, f"{label} is not valid JSON: {error}. {fix}") from error
    if not isinstance(parsed, dict):
        raise Refusal(reason, f"{label} is not a JSON object. {fix}")
    return parsed


def require_contents(path: Path, reason: str) -> None:
    """Refuses a file that cannot be read, or that only points to its contents."""
    _head(path, len(_LFS_POINTER), reason)


def _head(path: Path, count: int, reason: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(min(count, path.stat().st_size))
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise Refusal(reason, f"Cannot read {path}: {error.strerror}.") from error
    if data.startswith(_LFS_POINTER):
        raise Refusal(
            reason,
            f"{path.name} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in the clone, or download the file.",
        )
    return data
