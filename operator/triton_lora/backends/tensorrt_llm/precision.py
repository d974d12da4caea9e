"""TensorRT-LLM computes only in types of 16 bits."""

from triton_lora.api.recipe import Precision
from triton_lora.errors import Refusal

_WHY_NOT = (
    "TensorRT-LLM has no fp32 kernels for a batch with two adapters, which can end the server, "
    "and its fp32 attention takes tens of GB"
)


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
