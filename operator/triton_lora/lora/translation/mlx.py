"""mlx-lm's `switch_mlp`, which has one stack of factors for all experts of a projection."""

import re
from dataclasses import replace

from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.deltas import Stacked
from triton_lora.lora.translation import loralib
from triton_lora.lora.translation.target import Target

_SWITCH = re.compile(r"(?P<block>.+)\.switch_mlp\.(?P<part>gate_proj|up_proj|down_proj)")
_MIXTRAL = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def translate(module: AdaptedModule, target: Target) -> list[AdaptedModule]:
    if not isinstance(module.delta, Stacked):
        return [loralib.translate(module, target)]
    # Under any other name, the stack's order in the checkpoint is not known.
    if not (match := _SWITCH.fullmatch(module.path)):
        raise target.no_place(module.key)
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
