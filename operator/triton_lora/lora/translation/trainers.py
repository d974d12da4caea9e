"""Translates the adapters of language models that today's PEFT did not save.

NeMo's and torchtune's decoders differ from transformers'. The keys of loralib, early PEFT and
mlx-lm do not tell the kind of layer.
"""

import math
import re
from collections import defaultdict
from dataclasses import replace

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.deltas import Dense, LowRank, Stacked
from triton_lora.lora.formats.tensors import computed, row_slice
from triton_lora.lora.layouts.factors import disagrees
from triton_lora.lora.layouts.peft_config import PeftConfig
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
_EMBEDDING = re.compile(r"(embeddings?|embed_(tokens\w*|positions|in)|wte|wpe|shared)$")
_QUERY_AND_VALUE = [True, False, True]
_SWITCH = re.compile(r"(?P<block>.+)\.switch_mlp\.(?P<part>gate_proj|up_proj|down_proj)")
_MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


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


def from_loralib(module: AdaptedModule, target: Target) -> AdaptedModule:
    """Recognises embeddings and convolutions, which have the same keys as linear layers."""
    delta = module.delta
    if not isinstance(delta, LowRank) or len(delta.shape) != 2 or module.parts > 1:
        return module
    if _EMBEDDING.search(module.path):
        # mlx-lm's DoRA has a length for each token, as LyCORIS's has one for each row.
        return replace(module, delta=replace(delta, transposed=True), magnitude_axis=0)
    for path in (module.path, f"{module.path}.conv"):
        shape = target.shape_of(target.find(f"{path}.weight"))
        if len(shape) > 2 and math.prod(shape) == math.prod(delta.shape):
            # The factors of a convolution have its kernel's width times the rank.
            product = computed(delta.up, shape, lambda: delta.load(1)(0, delta.shape[0]))
            rank = max(1, delta.rank // shape[2])
            return replace(module, path=path, delta=Dense(product), rank=rank)
    return module


def merged_linear(
    module: AdaptedModule, config: PeftConfig | None, target: Target
) -> AdaptedModule:
    """Joins the factor pairs of a MergedLinear: one for each enabled part of the outputs."""
    delta, name = module.delta, target.weight_of(module)
    shape = target.shape_of(name)
    if not isinstance(delta, LowRank) or delta.transposed or len(shape) != 2 or not module.rank:
        return module
    inputs, size = delta.shape[1], delta.shape[0] // module.parts
    outputs = shape[0] if shape[1] == inputs else shape[1]
    enabled = config.enable_lora if config else []
    if module.parts == 1 and outputs == size:
        return module
    if not enabled and outputs == size * module.parts:
        enabled = [True] * module.parts
    elif not enabled and (module.parts, outputs) == (2, 3 * size):
        enabled = _QUERY_AND_VALUE
    elif not enabled and inputs in shape and outputs % size == 0:
        raise Refusal(
            "UnsupportedAdapter",
            f"{module.key} is for {size * module.parts} of the {outputs} outputs of {name}, and "
            "loralib does not save which. If it is a MergedLinear, put an adapter_config.json with "
            "its lora_alpha and enable_lora beside the weights. If not, use the base that the "
            "adapter was trained on.",
        )
    if size * len(enabled) != outputs:
        raise target.wrong_shape(module.key, delta.shape, str(name), shape)
    if sum(enabled) != module.parts:
        raise disagrees(f"{module.key} has {module.parts} parts, and enable_lora is {enabled}")
    pieces, rank = {}, module.rank
    up = computed(delta.up, (delta.shape[0], rank), delta.up.read)
    for part, place in enumerate(place for place, is_on in enumerate(enabled) if is_on):
        factors = LowRank(
            row_slice(up, part * size, (part + 1) * size),
            row_slice(delta.down, part * rank, (part + 1) * rank),
        )
        pieces[place * size] = replace(module, delta=factors, parts=1)
    return fusing.join(pieces, module.path, outputs, target)


def from_mlx(module: AdaptedModule, target: Target) -> list[AdaptedModule]:
    if not isinstance(module.delta, Stacked):
        return [from_loralib(module, target)]
    # Under any other name, the stack's order in the checkpoint is not known.
    if not (match := _SWITCH.fullmatch(module.path)):
        raise target.no_match(module.key)
    experts, part = f"{match['block']}.experts", match["part"]
    if target.find(f"{experts}.0.{_MIXTRAL[part]}.weight"):
        part = _MIXTRAL[part]
    deltas = module.delta.matrices
    if target.find(f"{experts}.{len(deltas)}.{part}.weight"):
        raise target.mismatch(f"{module.key} is for {len(deltas)} experts, and the base has more")
    return [
        replace(module, path=f"{experts}.{number}.{part}", delta=delta)
        for number, delta in enumerate(deltas)
        if delta
    ]
