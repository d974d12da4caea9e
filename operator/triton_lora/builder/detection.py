"""Which tasks a base can do, which one an adapter was trained for, and what a task does not run."""

import re
from typing import get_args

from triton_lora.api.recipe import Task
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import Part, architectures_of, loads_as
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.base.families import family_of
from triton_lora.lora.heads import is_head, label_tensors
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.updates import WeightUpdate

_PARTS: dict[Part, str] = {
    "language-model head": r"(lm_head|embed_out|cls\.predictions|vocab_\w+)\.",
    "pooler": r"(\w+\.)?pooler\.",
    "question-answering head": r"qa_outputs\.",
    "text projection": r"text_projection\.",
}


def possible_tasks(base: BaseIndex) -> list[Task]:
    definitions = {task: task_definition(task) for task in get_args(Task)}
    return [
        task
        for task, definition in definitions.items()
        if definition.accepts(base.config) and loads_as(definition.model_class, base.config)
    ]


def require_servable(base: BaseIndex, task: Task | None = None) -> None:
    """Refuses a base that cannot do the task, or with no task, one that can do none."""
    kind = architectures_of(base.config)[0] or base.config.get("model_type", "model of no type")
    if "model_type" in base.config and not family_of(base.config).known:
        raise Refusal(
            "UnsupportedBase",
            f"The base's model type, {base.config['model_type']}, is not one of transformers' own, "
            "and code that comes with a model is never run. Use a base in transformers' format.",
        )
    possible = possible_tasks(base)
    if not possible:
        raise Refusal(
            "UnsupportedBase",
            f"The base is a {kind}, which no task can serve. The tasks are "
            f"{', '.join(get_args(Task))}; `triton-lora merge` works on any model.",
        )
    if task and task not in possible:
        raise Refusal(
            "WrongTask",
            f"The task {task} needs {task_definition(task).needs}, and the base is a {kind}. "
            f"Set the task to one of: {', '.join(possible)}.",
        )


def detect_task(base: BaseIndex, plan: MergePlan, has_modules: bool) -> Task:
    """Picks the task by PEFT's task type, then the changed weights, modules.json and the class."""
    possible = possible_tasks(base)
    tasks = [task for task in possible if has_modules or task_definition(task).architectures]
    if plan.task_type:
        tasks = [task for task in tasks if plan.task_type in task_definition(task).peft_task_types]
        if not tasks:
            raise Refusal(
                "WrongTask",
                f"The adapter was trained for {plan.task_type}, which cannot be served with this "
                f"base. Use an adapter for one of: {', '.join(possible)}.",
            )
    changed = [update.name for update in plan.updates if not is_idle(update)]
    tasks = [task for task in tasks if all(runs(task, name, base) for name in changed)] or tasks
    if "sentence-embedding" in tasks:
        return "sentence-embedding"
    if len(tasks) == 1:
        return tasks[0]
    for class_name in [plan.model_class or "", *architectures_of(base.config)]:
        if (task := task_of_class(class_name)) and task in tasks:
            return task
    raise Refusal(
        "AmbiguousTask",
        f"Neither the base nor the adapter says which task to build. "
        f"Set the task to one of: {', '.join(possible)}.",
    )


def task_of_class(class_name: str) -> Task | None:
    matches: dict[int, Task] = {
        len(ending): task
        for task in get_args(Task)
        for ending in task_definition(task).architectures
        if class_name.endswith(ending)
    }
    return matches[max(matches)] if matches else None


def part_of(name: str, base: BaseIndex) -> Part | None:
    for part, pattern in _PARTS.items():
        if re.match(pattern, name):
            return part
    # Only the outermost module counts, since an expert router can have a `classifier` too.
    is_classifier = is_head(name.partition(".")[0] + ".") or label_tensors([name], base, None)
    return "classifier" if is_classifier else None


def runs(task: Task, name: str, base: BaseIndex) -> bool:
    return part_of(name, base) in (None, *task_definition(task).parts)


def is_idle(update: WeightUpdate) -> bool:
    """Returns whether the update changes nothing, as for a layer that training never ran."""
    if update.replacement or update.tokens or update.magnitude:
        return False
    return update.delta is None or update.delta.is_zero()


# These two are checked twice: by name before a build, and in the real graph during it.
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
