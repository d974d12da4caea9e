"""torchtune's own module names, which its adapter_model.pt keeps."""

import re
from collections import defaultdict
from dataclasses import replace

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.translation import fusing
from triton_lora.lora.translation.target import Target

_MODULES = {
    "attn.q_proj": "self_attn.q_proj",
    "attn.k_proj": "self_attn.k_proj",
    "attn.v_proj": "self_attn.v_proj",
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
}
_LAYER = re.compile(r"layers\.(?P<number>[0-9]+)\.(?P<module>.+)")
# For these, torchtune's rotary embedding pairs neighbours, and transformers' the halves of a head.
_PAIRS_NEIGHBOURS = ("llama", "mistral", "gemma", "gemma2")
_PAIRS_HALVES = ("qwen2", "qwen3", "phi3")


def translate(modules: list[AdaptedModule], target: Target) -> list[AdaptedModule]:
    family, translated = target.base.config.get("model_type"), []
    fused: dict[str, dict[int, AdaptedModule]] = defaultdict(dict)
    for module in modules:
        match = _LAYER.fullmatch(module.path)
        if not match or match["module"] not in _MODULES:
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
        layer, name = f"model.layers.{match['number']}", _MODULES[match["module"]]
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
    rows = fusing.rows_of(module, path, target)
    fusing.require_rows(module, rows, path, target)
    size = target.head_size()
    if rows % size:
        raise target.mismatch(f"The base's {path} is not made of heads of size {size}")
    runs = [range(head + odd, head + size, 2) for head in range(0, rows, size) for odd in (0, 1)]
    return fusing.pick(module, path, runs)


def _in_fused(name: str, target: Target) -> tuple[str, int] | None:
    """Phi's fused module that holds this one, and the output that it starts at."""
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
