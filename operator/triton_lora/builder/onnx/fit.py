"""Decides which graph an adapter needs, and refuses what no build could serve.

This runs in the inspect Job, without the base's weights, so a bad adapter never waits for a GPU.
"""

import json
from pathlib import Path

from triton_lora.api.recipe import EngineSettings, Fit, MergeOptions, Task
from triton_lora.builder.bases import Base
from triton_lora.builder.detection import (
    detect_task,
    part_of,
    require_servable,
    runs,
    task_of_class,
)
from triton_lora.builder.llm.decoder import corrupt_config
from triton_lora.builder.refusals import dropped_update, is_idle, llm_only, missing_head
from triton_lora.builder.sentences.modules import find_sentence_model, read_modules, trained_updates
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import architectures_of, require_ordered
from triton_lora.builder.tasks.image_classification import processed_size
from triton_lora.errors import Refusal
from triton_lora.identity.definitions import TASK_DEFINITIONS
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.heads import size_changes
from triton_lora.lora.plan import MergePlan, plan_merge

_PROCESSOR = "preprocessor_config.json"


def check_fit(
    whole: Base,
    adapter: Path,
    options: MergeOptions,
    task: Task | None,
    engine: EngineSettings,
) -> tuple[Fit, list[str]]:
    """The graph that the adapter needs, and notes for the user. `task` is detected if None.

    The backend tensorrt-llm has no graph, and `check_llm_fit` in place of this.
    """
    base = whole.index
    _require_no_llm_settings(base, engine)
    require_servable(base, task)
    require_ordered("BatchSize", engine.opt_batch_size, engine.max_batch_size)
    if (engine.backend, engine.precision) == ("onnxruntime", "bf16"):
        raise Refusal(
            "UnsupportedPrecision",
            "onnxruntime lacks bf16 for most operators. Use fp16 or fp32, or the tensorrt backend.",
        )
    plan = plan_merge(adapter, base, options)
    modules = find_sentence_model(plan.folder if plan.owns_folder else None, whole.settings())
    task = task or detect_task(base, plan, modules is not None)
    definition = task_definition(task)
    if plan.task_type and plan.task_type not in definition.peft_task_types:
        raise Refusal(
            "WrongTask",
            f"The adapter was trained for {plan.task_type}, and the task is {task}. "
            "Change the task, or use an adapter that was trained for it.",
        )
    try:
        definition.inputs(base.config | plan.settings, engine)
    except KeyError as error:
        raise corrupt_config(f"lacks {error}") from error
    except TypeError as error:
        raise corrupt_config("has a size that is not a number") from error

    if plan.kept_files:
        raise dropped_update(f"the weights in {plan.kept_files[0].name}", task)
    notes = list(plan.notes)
    for update in plan.updates:
        if not runs(task, update.name):
            if not is_idle(update):
                raise dropped_update(update.name, task)
            notes.append(f"Left out {update.name}: it is untrained, and {task} does not run it.")
    _require_head(base, plan, task)
    # Asked again, since an adapter need not record the task whose head it must complete.
    updates = {update.name: update for update in plan.updates}
    graph = size_changes(updates, base, next(iter(definition.peft_task_types), None))
    sentence = None
    if task == "question-answering":
        graph["num_labels"] = 2  # a start and an end, whatever the base was tuned for
    elif task == "image-classification" and (file := whole.settings() / _PROCESSOR).is_file():
        graph |= processed_size(base, read_json(file, "CorruptBase"))
    if modules and task == "sentence-embedding":
        sentence, more = read_modules(modules, base.config.get("hidden_size"))
        trained_updates(plan.folder, sentence)  # refuses damaged weights before any build
        notes += more
    elif modules and (trained := modules.trained_weights()):
        raise dropped_update(trained[0], task)
    fit = Fit(
        task=task,
        definition=TASK_DEFINITIONS.get(task),
        graph=graph,
        settings=json.dumps(plan.settings, sort_keys=True) if plan.settings else None,
        sentence=sentence,
    )
    return fit, notes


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


def _require_head(base: BaseIndex, plan: MergePlan, task: Task) -> None:
    head = task_definition(task).head
    names = [update.name for update in plan.updates if update.replacement]
    # Heads of different tasks share their names, and can share their shapes.
    if task_of_class(architectures_of(base.config)[0]) in (task, None):
        names += base.tensors
    if head and head not in map(part_of, names):
        raise missing_head(f"a {head}", task)
