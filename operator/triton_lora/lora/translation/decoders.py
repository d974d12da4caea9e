"""Translates NeMo's and torchtune's adapters, whose decoders differ from transformers'."""

import re
from collections import defaultdict
from dataclasses import replace

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.translation import fusing
from triton_lora.lora.translation.target import Target

_NEMO_ADAPTER = re.compile(r".*\.layers\.(?P<number>[0-9]+)\.\w+\.adapter_layer\.lora_(?P<name>.+)")
_NEMO_MODULES = {
    "dense_attention_adapter": "self_attn.o_proj",
    "4htoh_adapter": "mlp.down_proj",
    "unfused_kqv_adapter.q_adapter": "self_attn.q_proj",
    "unfused_kqv_adapter.k_adapter": "self_attn.k_proj",
    "unfused_kqv_adapter.v_adapter": "self_attn.v_proj",
    "unfused_hto4h_adapter.gate_adapter": "mlp.gate_proj",
    "unfused_hto4h_adapter.up_adapter": "mlp.up_proj",
}
_TORCHTUNE_MODULES = {
    "attn.q_proj": "self_attn.q_proj",
    "attn.k_proj": "self_attn.k_proj",
    "attn.v_proj": "self_attn.v_proj",
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
}
_TORCHTUNE_LAYER = re.compile(r"layers\.(?P<number>[0-9]+)\.(?P<module>.+)")
# In these models, torchtune's RoPE pairs adjacent channels, and transformers' pairs the two halves
# of a head.
_PAIRS_NEIGHBOURS = ("llama", "mistral", "gemma", "gemma2")
_PAIRS_HALVES = ("qwen2", "qwen3", "phi3")


def from_nemo(module: AdaptedModule, target: Target) -> list[AdaptedModule]:
    match = _NEMO_ADAPTER.fullmatch(module.path)
    if not match or match["name"] not in (*_NEMO_MODULES, "kqv_adapter", "hto4h_adapter"):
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
    return [replace(module, path=f"{layer}.{_NEMO_MODULES[name]}")]


def _by_group(module: AdaptedModule, layer: str, target: Target) -> list[AdaptedModule]:
    """Splits Megatron's fused qkv. Each group has its query heads, then a key and a value head."""
    paths = [f"{layer}.self_attn.{side}_proj" for side in "qkv"]
    sizes = fusing.sizes_of(module, paths, target)
    groups = target.count("num_key_value_heads", target.count("num_attention_heads"))
    if any(size % groups for size in sizes):
        raise target.mismatch(f"The base's {layer} does not have {groups} groups of heads")
    pieces, first = [], 0
    for path, size in zip(paths, sizes, strict=True):
        starts = range(first, sum(sizes), sum(sizes) // groups)
        pieces.append(fusing.pick(module, path, [range(s, s + size // groups) for s in starts]))
        first += size // groups
    return pieces


def from_torchtune(modules: list[AdaptedModule], target: Target) -> list[AdaptedModule]:
    family, translated = target.base.config.get("model_type"), []
    fused: dict[str, dict[int, AdaptedModule]] = defaultdict(dict)
    for module in modules:
        match = _TORCHTUNE_LAYER.fullmatch(module.path)
        if not match or match["module"] not in _TORCHTUNE_MODULES:
            translated.append(
                replace(module, path="lm_head") if module.path == "output" else module
            )
            continue
        if family not in (known := _PAIRS_NEIGHBOURS + _PAIRS_HALVES):
            raise Refusal(
                "UnsupportedAdapter",
                f"{module.key} has torchtune's names, which are known only for {', '.join(known)}, "
                f"and the base is a {family}. Use the merged checkpoint that torchtune saves.",
            )
        layer, name = f"model.layers.{match['number']}", _TORCHTUNE_MODULES[match["module"]]
        if family == "phi3" and (place := _in_fused(name, target)):
            fused[f"{layer}.{place[0]}"][place[1]] = module
        elif family in _PAIRS_NEIGHBOURS and name.endswith(("q_proj", "k_proj")):
            translated.append(_with_halves(module, f"{layer}.{name}", target))
        else:
            translated.append(replace(module, path=f"{layer}.{name}"))
    for path, pieces in fused.items():
        rows = fusing.rows_of(next(iter(pieces.values())), path, target)
        translated.append(fusing.join(pieces, path, rows, target))
    return translated


def _with_halves(module: AdaptedModule, path: str, target: Target) -> AdaptedModule:
    (rows,) = fusing.sizes_of(module, [path], target)
    size = target.head_size()
    if rows % size:
        raise target.mismatch(f"The base's {path} is not made of heads of size {size}")
    runs = [range(head + odd, head + size, 2) for head in range(0, rows, size) for odd in (0, 1)]
    return fusing.pick(module, path, runs)


def _in_fused(name: str, target: Target) -> tuple[str, int] | None:
    """Returns Phi's fused module that holds this one, and the row where it starts."""
    heads = target.count("num_attention_heads")
    queries = heads * target.head_size()
    keys = target.count("num_key_value_heads", heads) * target.head_size()
    return {
        "self_attn.q_proj": ("self_attn.qkv_proj", 0),
        "self_attn.k_proj": ("self_attn.qkv_proj", queries),
        "self_attn.v_proj": ("self_attn.qkv_proj", queries + keys),
        "mlp.gate_proj": ("mlp.gate_up_proj", 0),
        "mlp.up_proj": ("mlp.gate_up_proj", target.count("intermediate_size")),
    }.get(name)
