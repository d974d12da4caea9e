"""The type that a language model's engine computes in."""

import math
from collections import Counter

from triton_lora.api.recipe import Precision
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.formats.dtypes import STORED_AS


def llm_precision(base: BaseIndex, stated: Precision | None) -> Precision:
    """Returns the stated type, or else that of most of the base's weights.

    An fp32 base gets fp16, as from TensorRT-LLM's own converter: it keeps three more bits of a
    merged update than bf16. Keys hold the base's digest and not this result, so another rule
    would pack adapters in another type than that of the stored engines.
    """
    if stated:
        return stated
    values = Counter[str]()
    for tensor in base.tensors.values():
        values[tensor.dtype] += math.prod(tensor.shape)
    return "bf16" if 2 * values[STORED_AS["bf16"]] > values.total() else "fp16"
