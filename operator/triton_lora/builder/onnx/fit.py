"""Decides which graph an adapter needs, and refuses what no build could serve.

This runs in the inspect Job, without the base's weights, so a bad adapter never waits for a GPU.
"""

import json

from triton_lora.api.recipe import Fit, Task
from triton_lora.backends.registry import text_backends
from triton_lora.builder.detection import (
    detect_task,
    dropped_update,
    is_idle,
    missing_head,
    part_of,
    require_servable,
    runs,
    task_of_class,
)
from triton_lora.builder.factors.limits import require_plan_as_factors
from triton_lora.builder.interface import Candidate
from triton_lora.builder.llm.decoder import corrupt_config
from triton_lora.builder.sentences import find_sentence_model, read_modules, trained_updates
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import architectures_of, require_ordered
from triton_lora.builder.tasks.image_classification import processed_size
from triton_lora.errors import Refusal
from triton_lora.identity.definitions import TASK_DEFINITIONS
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.heads import size_changes
from triton_lora.lora.plan import MergePlan

_PROCESSOR = "preprocessor_config.json"


def check_fit(candidate: Candidate) -> tuple[Fit, list[str]]:
    """Returns the graph that the adapter needs, and notes for the user."""
    whole, base, engine = candidate.base, candidate.base.index, candidate.engine
    _require_no_llm_settings(candidate)
    require_servable(base, candidate.task)
    require_ordered("BatchSize", engine.opt_batch_size, engine.max_batch_size)
    plan = candidate.plan()
    modules = find_sentence_model(plan.folder if plan.owns_folder else None, whole.settings())
    task = candidate.task or detect_task(base, plan, modules is not None)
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
        if not runs(task, update.name, base):
            if not is_idle(update):
                raise dropped_update(update.name, task)
            notes.append(f"Left out {update.name}: it is untrained, and {task} does not run it.")
    _require_head(base, plan, task)
    # Asked again, since an adapter need not record the task whose head it must complete.
    updates = {update.name: update for update in plan.updates}
    graph = size_changes(updates, base, next(iter(definition.peft_task_types), None))
    if candidate.mode:
        require_plan_as_factors(plan, base, engine)
        # Each adapter has its own head, so all share one export and one engine.
        graph.pop("num_labels", None)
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


def _require_no_llm_settings(candidate: Candidate) -> None:
    engine = candidate.engine
    candidate.base.require_checkpoint(engine.backend)
    candidate.base.require_unquantised()
    for setting, is_set in (
        ("engine.maxNumTokens", engine.max_num_tokens),
        ("engine.tensorParallelism", (engine.tensor_parallelism or 1) > 1),
    ):
        if is_set:
            raise Refusal(
                "InvalidEngineSettings",
                f"Only {text_backends()} has {setting}, and the backend is {engine.backend}. "
                "Leave it out, or change the backend.",
            )


def _require_head(base: BaseIndex, plan: MergePlan, task: Task) -> None:
    head = task_definition(task).head
    names = [update.name for update in plan.updates if update.replacement]
    # Heads of different tasks share their names, and can share their shapes.
    if task_of_class(architectures_of(base.config)[0]) in (task, None):
        names += base.tensors
    if head and head not in (part_of(name, base) for name in names):
        raise missing_head(f"a {head}", task)
