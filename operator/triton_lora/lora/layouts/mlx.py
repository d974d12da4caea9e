"""mlx-lm's adapters: a config of its own, and factors that are the transposes of PEFT's."""

from collections.abc import Mapping

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.lora.deltas import Delta, Stacked
from triton_lora.lora.formats.tensors import StoredTensor, matrix_of, transposed
from triton_lora.lora.layouts.factors import corrupt, read_delta


def as_peft_fields(fields: Json) -> Json:
    """mlx-lm multiplies by `scale` itself, which is PEFT's alpha divided by the rank."""
    match fields.get("lora_parameters"):
        case {"rank": int(rank), "scale": int(scale) | float(scale), **others} if rank > 0:
            pass
        case _:
            raise corrupt("mlx-lm's adapter_config.json has no rank and scale in lora_parameters")
    # Until June 2024 the scale was multiplied by alpha over the rank. Since then alpha is ignored.
    alpha = others.get("alpha", rank) if "lora_layers" in fields else rank
    if alpha != rank and ("use_dora" in fields or not isinstance(alpha, int | float)):
        raise Refusal(
            "UnsupportedAdapter",
            "adapter_config.json has both alpha and scale, and does not tell if its release of "
            "mlx-lm used alpha. Remove alpha. If the release is from before June 2024, also "
            "multiply scale by alpha over the rank.",
        )
    is_dora = fields.get("fine_tune_type") == "dora" or fields.get("use_dora") is True
    return {"r": rank, "lora_alpha": scale * alpha, "use_dora": is_dora}


def read_mlx_delta(tensors: Mapping[str, StoredTensor]) -> tuple[Delta, int | None]:
    if all(len(tensor.shape) == 2 for tensor in tensors.values()):
        return read_delta({role: transposed(tensor) for role, tensor in tensors.items()})
    # The factors of experts are stacked, and are not transposed.
    first = next(iter(tensors.values()))
    if any(len(each.shape) != 3 or each.shape[0] != first.shape[0] for each in tensors.values()):
        raise corrupt(f"{first.name} and its partner are not both matrices or both stacks of them")
    experts = [
        read_delta({role: matrix_of(tensor, number) for role, tensor in tensors.items()})
        for number in range(first.shape[0])
    ]
    return Stacked(tuple(delta for delta, _ in experts)), experts[0][1]
