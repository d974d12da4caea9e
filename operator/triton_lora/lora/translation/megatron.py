"""NeMo's adapters, which sit beside Megatron's fused layers."""

import re
from dataclasses import replace

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.translation import fusing
from triton_lora.lora.translation.target import Target

_ADAPTER = re.compile(r".*\.layers\.(?P<number>[0-9]+)\.\w+\.adapter_layer\.lora_(?P<name>.+)")
_UNFUSED = {
    "dense_attention_adapter": "self_attn.o_proj",
    "4htoh_adapter": "mlp.down_proj",
    "unfused_kqv_adapter.q_adapter": "self_attn.q_proj",
    "unfused_kqv_adapter.k_adapter": "self_attn.k_proj",
    "unfused_kqv_adapter.v_adapter": "self_attn.v_proj",
    "unfused_hto4h_adapter.gate_adapter": "mlp.gate_proj",
    "unfused_hto4h_adapter.up_adapter": "mlp.up_proj",
}


def translate(module: AdaptedModule, target: Target) -> list[AdaptedModule]:
    match = _ADAPTER.fullmatch(module.path)
    if not match or match["name"] not in (*_UNFUSED, "kqv_adapter", "hto4h_adapter"):
        raise Refusal(
            "UnsupportedAdapter",
            f"{module.key} is a NeMo adapter, and not LoRA on a dense decoder's attention or MLP. "
            "Merge it with NeMo, and use the result as a base model.",
        )
    layer, name = f"model.layers.{match['number']}", match["name"]
    if name == "kqv_adapter":
        return _by_group(module, layer, target)
    if name == "hto4h_adapter":
        paths = [f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"]
        has_gate = target.find(f"{paths[0]}.weight")
        return fusing.split(module, paths if has_gate else paths[1:], target)
    return [replace(module, path=f"{layer}.{_UNFUSED[name]}")]


def _by_group(module: AdaptedModule, layer: str, target: Target) -> list[AdaptedModule]:
    """Each group of Megatron's outputs has its query heads, then its key head and value head."""
    paths = [f"{layer}.self_attn.{side}_proj" for side in "qkv"]
    sizes = [fusing.rows_of(module, path, target) for path in paths]
    fusing.require_rows(module, sum(sizes), " and ".join(paths), target)
    groups = target.count("num_key_value_heads", target.count("num_attention_heads"))
    if any(size % groups for size in sizes):
        raise target.mismatch(f"The base's {layer} does not have {groups} groups of heads")
    pieces, first = [], 0
    for path, size in zip(paths, sizes, strict=True):
        starts = range(first, sum(sizes), sum(sizes) // groups)
        pieces.append(fusing.pick(module, path, [range(s, s + size // groups) for s in starts]))
        first += size // groups
    return pieces
