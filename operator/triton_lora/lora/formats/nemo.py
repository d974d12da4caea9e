"""Reads NeMo's tar archive, which holds a config and a torch file, without unpacking it."""

import io
import json
import tarfile
from itertools import islice
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.lora.formats.tensors import NEMO_CONFIG, DamagedFileError, TensorFile

CONFIG = "model_config.yaml"
_WEIGHTS = "model_weights"
# A model's config has some 10 KB, and a distributed checkpoint a few files for each tensor.
_MAX_READ_BYTES = 1 << 20
_MAX_MEMBERS = 10_000


class _SmallReads(io.FileIO):
    """Limits each read, because tarfile reads an extended header whole, whatever its size."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= _MAX_READ_BYTES:
            raise tarfile.ReadError("a header is too large")
        return super().read(size)


def nemo_members(path: Path) -> dict[str, tarfile.TarInfo]:
    """Returns the files of a NeMo archive, or nothing for any other file."""
    try:
        with _SmallReads(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            members = {
                member.name.removeprefix("./"): member
                for member in islice(archive, _MAX_MEMBERS)
                if member.isreg() and not member.issparse()
            }
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RuntimeError, OSError):
        return {}
    return members if CONFIG in members and any(_WEIGHTS in name for name in members) else {}


def read_nemo(path: Path) -> TensorFile:
    from triton_lora.lora.formats.torch_file import read_torch

    if not (members := nemo_members(path)):
        raise DamagedFileError(f"is a damaged tar archive, or one without NeMo's {CONFIG}")
    if (weights := members.get(f"{_WEIGHTS}.ckpt")) is None:
        raise DamagedFileError(
            f"is a NeMo archive with no {_WEIGHTS}.ckpt: its weights are split over GPUs or are a "
            "distributed checkpoint, which NeMo must first export to PEFT's format"
        )
    with path.open("rb") as file:
        file.seek(members[CONFIG].offset_data)
        fields = _as_peft_fields(file.read(min(members[CONFIG].size, _MAX_READ_BYTES)))
    with tarfile.open(path, "r:") as archive, tarfile.ExFileObject(archive, weights) as member:
        tensors = read_torch(member, path, weights.offset_data).tensors
    return TensorFile(tensors, {NEMO_CONFIG: json.dumps(fields)})


def _as_peft_fields(text: bytes) -> Json:
    import yaml

    try:
        config = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise DamagedFileError(f"has a {CONFIG} that is not valid YAML") from error
    match config:
        case {"peft": {"lora_tuning": {"adapter_dim": int(rank), **others}}}:
            alpha = others.get("alpha")
            # NeMo's configs set alpha to the rank by an interpolation, which may be saved
            # unresolved.
            if alpha is None or (isinstance(alpha, str) and alpha.endswith(".adapter_dim}")):
                alpha = rank
            if isinstance(alpha, int | float):
                return {"r": rank, "lora_alpha": alpha}
    raise DamagedFileError(f"has no rank and alpha of a LoRA in its {CONFIG} (peft.lora_tuning)")
