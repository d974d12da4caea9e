"""Chooses the translations that a part's layout needs."""

from dataclasses import replace

from triton_lora.lora.adapter import AdaptedModule, Part
from triton_lora.lora.translation import (
    diffusion,
    experts,
    loralib,
    megatron,
    mlx,
    ordered,
    torchtune,
)
from triton_lora.lora.translation.target import Target


def modules_for(part: Part, target: Target) -> list[AdaptedModule]:
    """A module that no translation knows is left as it is, for the placement to find or refuse."""
    modules, config = part.modules, part.config
    match part.layout:
        case "cloneofsimo":
            return ordered.translate(modules, target)
        case "nemo":
            return [piece for module in modules for piece in megatron.translate(module, target)]
        case "torchtune":
            return torchtune.translate(modules, target)
        case "mlx":
            modules = [piece for module in modules for piece in mlx.translate(module, target)]
        case "loralib":
            modules = [loralib.translate(module, target) for module in modules]
    if part.layout == "loralib" or (config and config.enable_lora):
        modules = [loralib.merged_linear(module, config, target) for module in modules]
    if config and config.target_parameters:
        modules = experts.from_parameters(modules, config, target)
    modules = diffusion.translate(experts.onto_stacked(modules, target), target)
    return [_on_input_projection(module, target) for module in modules]


def _on_input_projection(module: AdaptedModule, target: Target) -> AdaptedModule:
    """PEFT's factors on torch's MultiheadAttention itself are for its fused q, k and v."""
    if module.parameter == "weight" and f"{module.path}.".endswith(("attention.", "attn.")):
        fused = replace(module, parameter="in_proj_weight")
        return fused if target.weight_of(fused) else module
    return module
