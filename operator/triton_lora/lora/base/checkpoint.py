"""One component of a base model: its config, and its tensors wherever they are stored."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ConfigDict

from triton_lora.api.model import Json, Model
from triton_lora.errors import Refusal
from triton_lora.lora.extra_files.merged_before import adapters_in
from triton_lora.lora.formats.files import open_weights, read_json
from triton_lora.lora.formats.tensors import Shape, StoredTensor
from triton_lora.lora.precision.four_bit import FourBitTensor, dequantised

PIPELINE_INDEX = "model_index.json"

# `model.safetensors`, `diffusion_pytorch_model.fp16.bin`, `model.safetensors.index.fp16.json`...
_ENTRY_POINT = re.compile(
    r"(?:model|pytorch_model|diffusion_pytorch_model)(?:\.(?P<variant>\w+))??"
    r"\.(?P<format>safetensors|bin)(?P<index>\.index(?:\.(?P<index_variant>\w+))?\.json)?"
)
_VARIANTS = (None, "fp32", "fp16", "bf16")
_QUANTISED_TYPES = ("I8", "U8", "F8_E4M3", "F8_E5M2")


class _Stored(Model):
    # This schema is never shown, and parsing its docstrings would add 5% to a small merge.
    model_config = ConfigDict(use_attribute_docstrings=False)


class TensorInfo(_Stored):
    shape: Shape
    dtype: str
    """The safetensors name of the type: F32, F16, BF16, I64..."""


class BaseIndex(_Stored):
    """All that is needed to check an adapter against a base, without the base's weights."""

    config: Json
    """The contents of config.json."""
    tensors: dict[str, TensorInfo]
    """Keyed by the name in the checkpoint."""
    component: str | None = None
    """Its subfolder in a pipeline, such as `text_encoder_2`, if known."""
    engine: Json | None = None
    """The config.json of a base that is a prebuilt engine. The other fields derive from it."""
    adapters_in_folder: list[str] | None = None
    """The fingerprints of an adapter in the base's folder, which may be merged already."""
    quantised: bool | None = None
    """True if the weights cannot be read. `tensors` then has the shapes that they stand for."""

    @property
    def text_config(self) -> Json:
        """The part of the config that has the vocabulary: multimodal models nest it."""
        nested = self.config.get("text_config")
        return nested if isinstance(nested, dict) and "vocab_size" in nested else self.config

    @property
    def architectures(self) -> list[str]:
        names = self.config.get("architectures")
        return [str(name) for name in names] if isinstance(names, list) else []


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Json
    tensors: dict[str, StoredTensor]

    @cached_property
    def index(self) -> BaseIndex:
        tensors = {n: TensorInfo(shape=t.shape, dtype=t.dtype) for n, t in self.tensors.items()}
        name = self.folder.absolute().name
        known = re.fullmatch(r"unet|transformer|text_encoder(_\d)?", name)
        return BaseIndex(
            config=self.config,
            tensors=tensors,
            component=name if known else None,
            adapters_in_folder=adapters_in(self.folder),
        )

    @property
    def is_plain(self) -> bool:
        """Whether from_pretrained loads exactly these tensors. If not, use `write_plain`.

        It would need bitsandbytes for 4-bit weights, and would apply an adapter in the folder.
        """
        is_quantised = any(isinstance(tensor, FourBitTensor) for tensor in self.tensors.values())
        return not is_quantised and not (self.folder / "adapter_config.json").exists()


def read_base_index(folder: Path) -> BaseIndex:
    return open_checkpoint(folder).index


def open_checkpoint(folder: Path) -> Checkpoint:
    _require_component(folder)
    config = read_json(folder / "config.json", "CorruptBase")
    method = config.get("quantization_config")
    if method and not _is_four_bit(method):
        raise quantised_refusal("its config has a quantization_config")
    tensors = dequantised(read_tensors(folder))
    if any(isinstance(tensor, FourBitTensor) for tensor in tensors.values()):
        config = _unquantised(config)
    elif method:
        raise quantised_refusal(
            "its config has a quantization_config, and no weight is stored in 4 bits"
        )
    for name, tensor in tensors.items():
        if name.endswith(".qweight") or (
            name.endswith(".weight") and tensor.dtype in _QUANTISED_TYPES
        ):
            raise quantised_refusal(f"{name} is stored as {tensor.dtype}")
    return Checkpoint(folder, config, tensors)


def pipeline_components(folder: Path) -> list[str]:
    """Returns the subfolders of a diffusers pipeline that hold a model."""
    return sorted(
        config.parent.name
        for config in folder.glob("*/config.json")
        if _entry_point(config.parent) is not None
    )


def holds_engine(folder: Path) -> bool:
    """Whether a fetched base is a prebuilt engine, which fetching always puts in engine/."""
    return (
        (folder / "engine/config.json").is_file()
        and not (folder / PIPELINE_INDEX).exists()
        and _entry_point(folder) is None
    )


def _require_component(folder: Path) -> None:
    if holds_engine(folder):
        problem = (
            "The base is a prebuilt engine, whose weights cannot be read. Name the Hugging "
            "Face model, or apply the adapter at run time."
        )
    elif (folder / PIPELINE_INDEX).exists():
        problem = (
            "The base is a whole pipeline. Name one subfolder of it: "
            f"{', '.join(pipeline_components(folder)) or 'unet, text_encoder'}."
        )
    elif (folder / "config.json").exists():
        return
    elif (folder / "adapter_config.json").exists():
        problem = "The base is itself an adapter. Name the model that it was trained on."
    elif folder.is_file():
        problem = (
            f"The base {folder.name} is a single file. "
            "Name a folder with config.json and the weights, as save_pretrained writes it."
        )
    else:
        problem = "The base has no config.json. Name a folder that save_pretrained wrote."
    raise Refusal("UnsupportedBase", problem)


def _is_four_bit(method: object) -> bool:
    return (
        isinstance(method, dict)
        and method.get("quant_method", "bitsandbytes") == "bitsandbytes"
        and bool(method.get("load_in_4bit") or method.get("_load_in_4bit"))
    )


def _unquantised(config: Json) -> Json:
    return {
        key: _unquantised(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", "_pre_quantization_dtype")
    }


def quantised_refusal(evidence: str) -> Refusal:
    return Refusal(
        "UnsupportedBase",
        f"The base is quantised: {evidence}. Use its original fp32, fp16 or bf16 weights, "
        "or bitsandbytes' 4-bit ones. Only runtime adapters on the backend vllm take others.",
    )


def _entry_point(folder: Path) -> Path | None:
    """Returns what from_pretrained prefers: no variant, then safetensors, then unsharded."""
    ranked = []
    for path in folder.iterdir():
        if match := _ENTRY_POINT.fullmatch(path.name):
            variant = match["variant"] or match["index_variant"]
            if variant in _VARIANTS:
                rank = (_VARIANTS.index(variant), match["format"] == "bin", bool(match["index"]))
                ranked.append((rank, path))
    return min(ranked)[1] if ranked else None


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    entry = _entry_point(folder)
    if entry is None:
        raise Refusal(
            "UnsupportedBase",
            "The base has no weights. It needs model.safetensors, pytorch_model.bin or "
            "diffusion_pytorch_model.safetensors, or shards of one of them with their index.",
        )
    if entry.suffix != ".json":
        return open_weights(entry, "CorruptBase").tensors
    shard_of = read_json(entry, "CorruptBase").get("weight_map")
    if not isinstance(shard_of, dict) or not all(
        isinstance(shard, str) and re.fullmatch(r"[^/\0]+", shard) for shard in shard_of.values()
    ):
        raise Refusal(
            "CorruptBase",
            f"The weight_map of {entry.name} must name files beside it. Download the base again.",
        )
    tensors: dict[str, StoredTensor] = {}
    for shard in sorted(set(shard_of.values())):
        tensors |= open_weights(folder / shard, "CorruptBase").tensors
    for name, shard in shard_of.items():
        if name not in tensors:
            raise Refusal("CorruptBase", f"{shard} lacks {name}. Download the base again.")
    return tensors
