"""Translates loralib, early PEFT and mlx-lm, whose keys do not tell the kind of layer."""

import math
import re
from dataclasses import replace

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.deltas import Dense, LowRank, Stacked
from triton_lora.lora.formats.tensors import computed, row_slice
from triton_lora.lora.layouts.factors import disagrees
from triton_lora.lora.layouts.peft_config import PeftConfig
from triton_lora.lora.translation import fusing
from triton_lora.lora.translation.target import Target

_EMBEDDING = re.compile(r"(embeddings?|embed_(tokens\w*|positions|in)|wte|wpe|shared)$")
_QUERY_AND_VALUE = [True, False, True]
_SWITCH = re.compile(r"(?P<block>.+)\.switch_mlp\.(?P<part>gate_proj|up_proj|down_proj)")
_MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def translate(module: AdaptedModule, target: Target) -> AdaptedModule:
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


def translate_mlx(module: AdaptedModule, target: Target) -> list[AdaptedModule]:
    if not isinstance(module.delta, Stacked):
        return [translate(module, target)]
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
