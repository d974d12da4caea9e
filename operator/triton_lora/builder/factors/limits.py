"""What an engine that takes factors cannot apply, and the inputs that it has for them."""

import numpy as np

from triton_lora.api.recipe import EngineSettings, LoraSupport
from triton_lora.builder.detection import is_idle, part_of
from triton_lora.builder.tasks.definition import Input
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.deltas import LowRank
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.updates import WeightUpdate

FACTORS = "lora_factors"
# Probes take a strength below 1, so that a model which ignores it is found out.
SCALE = Input(
    "lora_scale", "FP32", (1,), lambda random, shape: np.full(shape, random.uniform(0.5, 0.8))
)


def support_of(engine: EngineSettings) -> LoraSupport:
    return engine.lora or LoraSupport()


def require_plan_as_factors(plan: MergePlan, base: BaseIndex, engine: EngineSettings) -> None:
    """Makes the checks that need no export. Packing checks the rest in the real graph."""
    require_same_config(plan)
    for update in plan.updates:
        # The adapter has a model of its own for the head, which takes any change.
        if not (part_of(update.name, base) or is_idle(update)):
            low_rank_of(update, engine)


def require_same_config(plan: MergePlan) -> None:
    """Refuses an adapter that needs another config than that of the shared engine."""
    if "vocab_size" in plan.config_changes:
        raise needs_merging("The adapter changes the size of the vocabulary")
    if plan.settings:
        raise needs_merging(
            f"The config.json beside the adapter changes {', '.join(plan.settings)}"
        )


def low_rank_of(update: WeightUpdate, engine: EngineSettings) -> LowRank | None:
    """Returns the update's factors, if it has any. Refuses all else that it adds."""
    name, delta, limit = update.name, update.delta, support_of(engine).max_rank
    if update.tokens:
        raise needs_merging(f"The adapter trains some tokens' rows of {name}")
    if update.magnitude:
        raise needs_merging(f"The adapter rescales {name} with DoRA")
    if delta is None or delta.is_zero():
        return None
    if not isinstance(delta, LowRank):
        how = "adds to the bias" if len(update.shape) == 1 else "uses LoHa, LoKr or the like on"
        raise needs_merging(f"The adapter {how} {name}")
    if delta.rank > limit:
        raise needs_merging(
            f"{name.removesuffix('.weight')} has rank {delta.rank}, and the engine takes {limit}",
            f"Set the BaseModel's engine.lora.maxRank (--max-lora-rank) to {delta.rank} or more",
        )
    return delta


def needs_merging(cause: str, fix: str = "") -> Refusal:
    advice = (
        f"{fix}, or use mode: Merged" if fix else "Factors cannot express that: use mode: Merged"
    )
    return Refusal("NeedsMerging", f"{cause}. {advice}.")
