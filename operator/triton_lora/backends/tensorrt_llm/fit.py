"""Refuses what the backend tensorrt-llm could not serve, before anything waits for a GPU."""

import json

from triton_lora.api.recipe import Fit, PrebuiltEngine, Task
from triton_lora.backends.tensorrt_llm.engine.limits import lora_limits, plan_engine
from triton_lora.backends.tensorrt_llm.packing.pack import pack_adapter, use_merged
from triton_lora.backends.tensorrt_llm.precision import (
    llm_precision,
    require_16_bit_engine,
    require_16_bits,
)
from triton_lora.builder.bases import Base
from triton_lora.builder.detection import dropped_update, is_idle
from triton_lora.builder.interface import Candidate
from triton_lora.builder.llm.decoder import HEAD, read_decoder
from triton_lora.builder.llm.forward import read_architecture
from triton_lora.builder.llm.tokens import TOKENIZER_FILE, Vocabulary, named_token
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.plan import MergePlan, require_nothing_kept

_TASK: Task = "causal-lm"


def check_fit(candidate: Candidate) -> tuple[Fit, list[str]]:
    """Returns the fit and notes. All runtime adapters of a base get one fit, and so one engine."""
    base, engine, task, mode = candidate.base, candidate.engine, candidate.task, candidate.mode
    if task not in (None, _TASK):
        raise Refusal(
            "WrongTask",
            f"The task is {task}, and tensorrt-llm serves only {_TASK}. Use another backend.",
        )
    prebuilt, limits, notes = None, lora_limits(engine), []
    if built := base.engine:
        limits = built.require_lora()
        if mode is None:
            raise Refusal(
                "BaseIsEngine",
                "The base is an engine, which nothing can be merged into. Set mode: Runtime, or "
                "name the Hugging Face model as the base.",
            )
        precision = built.precision
        require_16_bit_engine(precision)
        prebuilt = PrebuiltEngine(precision=precision, tensor_parallelism=built.tensor_parallelism)
        notes.append(f"The base is an engine in {precision}, whose own limits apply.")
    else:
        read_architecture(base.index)
        # Here and not in the build, which must still make what serves in fp32 for a new pod.
        require_16_bits(engine.stated_precision, "The BaseModel's engine.precision")
        precision = llm_precision(base.index, engine.stated_precision)
        if engine.stated_precision is None:
            notes.append(f"The precision is {precision}, which follows from the base's weights.")

    plan = candidate.plan()
    if not built:
        plan_engine(base.index if mode else as_trained(base, plan), engine, with_lora=bool(mode))
    _require_generation(base, plan)
    if mode is None:
        vocabulary_for(base, plan)
        notes += plan.notes
    else:
        pack_adapter(plan, base, limits, precision).task_id()
        _require_shared_tokenizer(base, plan)
        notes += plan.reading_notes
    # Part of the build's key, so that an engine which was stored without them is not used.
    settings = json.dumps(plan.settings, sort_keys=True) if plan.settings else None
    return Fit(task=_TASK, prebuilt=prebuilt, settings=settings), notes


def as_trained(base: Base, plan: MergePlan) -> BaseIndex:
    """Returns the base's index with the settings of training, for a merged engine."""
    return base.index.replace(config=base.index.config | plan.settings)


def vocabulary_for(base: Base, plan: MergePlan) -> Vocabulary:
    """Returns the tokenizer of a merged model: the adapter's, where it brings or needs one."""
    needs_own = "vocab_size" in plan.config_changes
    if needs_own and not plan.owns_folder:
        raise Refusal(
            "TokenizerMissing",
            "The adapter changes the vocabulary, and a file that is named alone brings no "
            "tokenizer. Name the folder that holds both.",
        )
    if needs_own or plan.companion(TOKENIZER_FILE):
        return Vocabulary(plan.folder, "adapter")
    return Vocabulary(base.settings())


def require_text(base: Base) -> None:
    """Refuses an engine that comes without its tokenizer or its end token."""
    if not Vocabulary(base.settings()).end_ids():
        raise Refusal(
            "TokenizerMissing",
            "Nothing says which token ends an answer. Put the model's generation_config.json or "
            f"tokenizer_config.json beside the engine's {TOKENIZER_FILE}.",
        )


def _require_generation(base: Base, plan: MergePlan) -> None:
    if plan.task_type not in (None, "CAUSAL_LM"):
        raise Refusal(
            "WrongTask",
            f"The adapter was trained for {plan.task_type}, and tensorrt-llm serves only {_TASK}. "
            "Use another backend.",
        )
    require_nothing_kept(plan)
    used = {HEAD, *read_decoder(base.index.config).shapes()}
    for update in plan.updates:
        if update.name not in used and not is_idle(update):
            raise dropped_update(update.name, _TASK)


def _require_shared_tokenizer(base: Base, plan: MergePlan) -> None:
    """Refuses a runtime adapter whose tokenizer differs from the base's, but for padding."""
    shared = Vocabulary(base.settings())
    if not plan.owns_folder:
        return
    own = Vocabulary(plan.folder, "adapter") if plan.companion(TOKENIZER_FILE) else shared
    differing = {token for token, number in own.ids.items() if shared.ids.get(token) != number}
    if differing := differing - {own.role("pad_token")}:
        cause = f"The adapter's tokenizer differs from the base's, as in {min(differing)!r:.40}"
        raise use_merged(cause, base.index)
    end = named_token(plan.folder, "eos_token")
    if end in own.ids and end != shared.role("eos_token") and own.ids[end] not in shared.end_ids():
        cause = f"The adapter ends its answers with {end!r:.40}, and the base does not"
        raise use_merged(cause, base.index, "add it to the base's generation_config.json")
