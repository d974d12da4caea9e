"""The type that TensorRT-LLM computes in, which is always one of 16 bits."""

import math
from collections import Counter

from triton_lora.api.recipe import Precision
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.formats.dtypes import STORED_AS

_WHY_NOT = (
    "TensorRT-LLM has no fp32 kernels for a batch with two adapters, which can end the server, "
    "and its fp32 attention takes tens of GB"
)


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


def require_16_bits(stated: Precision | None, setting: str) -> None:
    """Refuses fp32. `setting` is where the user gave the precision."""
    if stated == "fp32":
        raise Refusal(
            "UnsupportedPrecision",
            f"{setting} is fp32. {_WHY_NOT}. Remove it to get the base's own 16-bit type, or set "
            "it to bf16 or fp16.",
        )


def require_16_bit_engine(precision: Precision) -> None:
    if precision == "fp32":
        raise Refusal(
            "UnsupportedPrecision",
            f"The base is an engine in fp32. {_WHY_NOT}. Build it in bfloat16 or float16, or name "
            "the Hugging Face model as the base.",
        )
