"""Refusals that are checked twice: by name before a build, and in the real graph during it."""

from triton_lora.api.recipe import Task
from triton_lora.errors import Refusal
from triton_lora.lora.updates import WeightUpdate


def is_idle(update: WeightUpdate) -> bool:
    """Returns whether the update changes nothing, as for a layer that training never ran."""
    if update.replacement or update.tokens or update.magnitude:
        return False
    return update.delta is None or update.delta.is_zero()


def dropped_update(name: str, task: Task) -> Refusal:
    return Refusal(
        "UpdateNotServed",
        f"The adapter changes {name}, which a {task} model does not run. "
        "Choose the task that the adapter was trained for, or train it without that module.",
    )


def missing_head(name: str, task: Task) -> Refusal:
    return Refusal(
        "MissingHead",
        f"A {task} model needs {name}, and neither the base nor the adapter has it. "
        "Train with it in modules_to_save, or use a base that has it, or choose another task.",
    )
