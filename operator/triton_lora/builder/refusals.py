"""Misfits that are looked for twice: by name before a build, and in the real graph during it."""

from triton_lora.api.recipe import Task
from triton_lora.errors import Refusal
from triton_lora.lora.updates import WeightUpdate


def is_idle(update: WeightUpdate) -> bool:
    """Whether leaving it out loses nothing. A layer that training never ran keeps a zero delta."""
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


def llm_only(setting: str, backend: str | None) -> Refusal:
    return Refusal(
        "InvalidEngineSettings",
        f"Only tensorrt-llm has {setting}, and the backend is {backend}. "
        "Leave it out, or change the backend.",
    )
