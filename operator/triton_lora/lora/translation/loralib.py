"""loralib, the PEFT releases that copied it, and mlx-lm: factors that do not tell their layer."""

import math
import re
from dataclasses import replace

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.deltas import Dense, LowRank
from triton_lora.lora.formats.tensors import computed, row_slice
from triton_lora.lora.layouts.factors import disagrees
from triton_lora.lora.layouts.peft_config import PeftConfig
from triton_lora.lora.translation import fusing
from triton_lora.lora.translation.target import Target

_EMBEDDING = re.compile(r"(embeddings?|embed_(tokens\w*|positions|in)|wte|wpe|shared)$")
_QUERY_AND_VALUE = [True, False, True]


def translate(module: AdaptedModule, target: Target) -> AdaptedModule:
    """Embeddings and convolutions have the same keys as linear layers."""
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
    """MergedLinear has a pair of factors for each enabled part of a fused layer's outputs."""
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
            "its lora_alpha and enable_lora beside the weights. If not, use the base of training.",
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
