"""Decides which graph an adapter needs, and refuses what no build could serve.

This runs in the inspect Job, from the base's index alone, so a bad adapter never waits for a GPU.
"""

import re
from pathlib import Path
from typing import get_args

from triton_lora.adapters.checkpoint import BaseIndex
from triton_lora.adapters.decoder import corrupt_config
from triton_lora.adapters.families import family_of
from triton_lora.adapters.heads import size_changes
from triton_lora.adapters.plan import MergePlan, plan_merge
from triton_lora.api.recipe import EngineSettings, Fit, MergeOptions, Task
from triton_lora.builder.refusals import dropped_update, is_idle, llm_only, missing_head
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import Part, architectures_of, require_ordered
from triton_lora.errors import Refusal

_PARTS: dict[Part, str] = {
    "classifier": r"(classifier|pre_classifier|score)\.",
    "language-model head": r"(lm_head|embed_out|cls\.predictions|vocab_\w+)\.",
    "pooler": r"(\w+\.)?pooler\.",
    "question-answering head": r"qa_outputs\.",
    "text projection": r"text_projection\.",
}


def check_fit(
    base: BaseIndex,
    adapter: Path,
    options: MergeOptions,
    task: Task | None,
    engine: EngineSettings,
) -> tuple[Fit, list[str]]:
    """The graph that the adapter needs, and notes for the user. `task` is detected if None.

    The backend tensorrt-llm has no graph, and `check_llm_fit` in place of this.
    """
    _require_no_llm_settings(base, engine)
    _require_supported(base, task)
    require_ordered("BatchSize", engine.opt_batch_size, engine.max_batch_size)
    if (engine.backend, engine.precision) == ("onnxruntime", "bf16"):
        raise Refusal(
            "UnsupportedPrecision",
            "onnxruntime lacks bf16 for most operators. Use fp16 or fp32, or the tensorrt backend.",
        )
    plan = plan_merge(adapter, base, options)
    task = task or _detect(base, plan)
    definition = task_definition(task)
    if plan.task_type and plan.task_type not in definition.peft_task_types:
        raise Refusal(
            "WrongTask",
            f"The adapter was trained for {plan.task_type}, and the task is {task}. "
            "Change the task, or use an adapter that was trained for it.",
        )
    try:
        definition.inputs(base.config, engine)
    except KeyError as error:
        raise corrupt_config(f"lacks {error}") from error
    except TypeError as error:
        raise corrupt_config("has a size that is not a number") from error

    notes = list(plan.notes)
    for update in plan.updates:
        if not _runs(task, update.name):
            if not is_idle(update):
                raise dropped_update(update.name, task)
            notes.append(f"Left out {update.name}: it is untrained, and {task} does not run it.")
    _require_head(base, plan, task)
    # Asked again, since an adapter need not record the task whose head it must complete.
    updates = {update.name: update for update in plan.updates}
    graph = size_changes(updates, base, next(iter(definition.peft_task_types), None))
    return Fit(task=task, graph=graph | _padding_token(base, plan, task)), notes


def _padding_token(base: BaseIndex, plan: MergePlan, task: Task) -> dict[str, int]:
    """In a decoder classifier's key, it keeps out stored exports that do not heed the mask."""
    names = (*base.tensors, *(update.name for update in plan.updates))
    is_decoder = task == "text-classification" and "score.weight" in names
    token = base.config.get("pad_token_id")
    return {"pad_token_id": token} if is_decoder and isinstance(token, int) else {}


def _require_no_llm_settings(base: BaseIndex, engine: EngineSettings) -> None:
    if base.engine:
        raise Refusal(
            "BaseIsEngine",
            f"The base is a TensorRT-LLM engine, which {engine.backend} cannot run. Set the "
            "backend to tensorrt-llm, or name the Hugging Face model as the base.",
        )
    for name, is_set in (
        ("maxNumTokens", engine.max_num_tokens),
        ("tensorParallelism", (engine.tensor_parallelism or 1) > 1),
        ("lora", engine.lora),
    ):
        if is_set:
            raise llm_only(f"engine.{name}", engine.backend)


def _possible_tasks(base: BaseIndex) -> list[Task]:
    return [task for task in get_args(Task) if task_definition(task).accepts(base.config)]


def _require_supported(base: BaseIndex, task: Task | None) -> None:
    kind = architectures_of(base.config)[0] or base.config.get("model_type", "model of no type")
    if "model_type" in base.config and not family_of(base.config).known:
        raise Refusal(
            "UnsupportedBase",
            f"The base's model type, {base.config['model_type']}, is not one of transformers' own, "
            "and code that comes with a model is never run. Use a base in transformers' format.",
        )
    possible = _possible_tasks(base)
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


def _detect(base: BaseIndex, plan: MergePlan) -> Task:
    """Narrows by PEFT's task type, then by what the adapter changes, then by class names."""
    possible = _possible_tasks(base)
    tasks = [task for task in possible if task_definition(task).architectures]
    if plan.task_type:
        tasks = [task for task in tasks if plan.task_type in task_definition(task).peft_task_types]
        if not tasks:
            raise Refusal(
                "WrongTask",
                f"The adapter was trained for {plan.task_type}, which cannot be served with this "
                f"base. Use an adapter for one of: {', '.join(possible)}.",
            )
    changed = [update.name for update in plan.updates if not is_idle(update)]
    tasks = [task for task in tasks if all(_runs(task, name) for name in changed)] or tasks
    if len(tasks) == 1:
        return tasks[0]
    for class_name in [plan.model_class or "", *architectures_of(base.config)]:
        if (task := _task_of_class(class_name)) and task in tasks:
            return task
    raise Refusal(
        "AmbiguousTask",
        f"Neither the base nor the adapter says which task to build. "
        f"Set the task to one of: {', '.join(possible)}.",
    )


def _task_of_class(class_name: str) -> Task | None:
    matches: dict[int, Task] = {
        len(ending): task
        for task in get_args(Task)
        for ending in task_definition(task).architectures
        if class_name.endswith(ending)
    }
    return matches[max(matches)] if matches else None


def _part_of(name: str) -> Part | None:
    return next((part for part, pattern in _PARTS.items() if re.match(pattern, name)), None)


def _runs(task: Task, name: str) -> bool:
    return _part_of(name) in (None, *task_definition(task).parts)


def _require_head(base: BaseIndex, plan: MergePlan, task: Task) -> None:
    head = task_definition(task).head
    names = [update.name for update in plan.updates if update.replacement]
    # Heads of different tasks share their names, and can share their shapes.
    if _task_of_class(architectures_of(base.config)[0]) in (task, None):
        names += base.tensors
    if head and head not in map(_part_of, names):
        raise missing_head(f"a {head}", task)
