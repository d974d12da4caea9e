"""Finds the config that describes a weights file: beside it, or in its header."""

from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.lora.formats.files import parse_json, read_json
from triton_lora.lora.formats.tensors import NEMO_CONFIG, TensorFile
from triton_lora.lora.layouts.folders import PEFT_CONFIG
from triton_lora.lora.layouts.keys import parse_key
from triton_lora.lora.layouts.mlx import as_peft_fields
from triton_lora.lora.layouts.peft_config import PeftConfig, parse_peft_config

_HEADER_CONFIG = "lora_adapter_metadata"
_LAYOUTS_WITH_CONFIG = ("peft", "mlx", "torchtune")


def config_of_file(weights: Path, contents: TensorFile, named: Path) -> PeftConfig | None:
    """A config describes its trainer's file, and not another adapter in the same folder."""
    if in_archive := contents.metadata.get(NEMO_CONFIG):
        label = "NeMo's model_config.yaml"
        return parse_peft_config(parse_json(in_archive, label, "CorruptAdapter"), label)
    path = weights.with_name(PEFT_CONFIG)
    if not path.exists():
        return None
    # Fetching gives every adapter PEFT's file name, so a folder's choice must count the same.
    is_the_folders = weights != named or weights.stem == "adapter_model"
    may_own = is_the_folders and _HEADER_CONFIG not in contents.metadata
    keys = {name: parse_key(name) for name in contents.tensors}
    if not any(
        key.layout in _LAYOUTS_WITH_CONFIG
        or (may_own and key.layout != "cloneofsimo" and (not key.flat or ".lora_A." in name))
        for name, key in keys.items()
    ):
        return None
    fields = read_json(path, "CorruptAdapter")
    if "lora_parameters" in fields:
        fields = as_peft_fields(fields)
    return parse_peft_config(fields, PEFT_CONFIG)


def config_in_header(contents: TensorFile, component: str | None) -> PeftConfig | None:
    label = f"The header's {_HEADER_CONFIG}"
    fields = parse_json(contents.metadata.get(_HEADER_CONFIG, "{}"), label, "CorruptAdapter")
    prefix = f"{component}."
    own: Json = {k.removeprefix(prefix): v for k, v in fields.items() if k.startswith(prefix)}
    own = own or {name: value for name, value in fields.items() if "." not in name}
    return parse_peft_config(own, label) if own else None
