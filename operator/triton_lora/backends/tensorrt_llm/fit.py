"""Refuses what the backend tensorrt-llm could not serve, before anything waits for a GPU."""

import json

from triton_lora.api.recipe import Fit, PrebuiltEngine
from triton_lora.backends.tensorrt_llm.engine.limits import lora_limits, plan_engine
from triton_lora.backends.tensorrt_llm.packing.pack import pack_adapter, use_merged
from triton_lora.backends.tensorrt_llm.precision import (
    require_16_bit_engine,
    require_16_bits,
)
from triton_lora.builder.bases import Base
from triton_lora.builder.detection import dropped_update, is_idle
from triton_lora.builder.interface import Candidate
from triton_lora.builder.llm.decoder import HEAD, read_decoder
from triton_lora.builder.llm.fit import (
    TASK,
    as_trained,
    require_generation,
    require_shared_tokenizer,
    require_task,
    vocabulary_for,
)
from triton_lora.builder.llm.forward import read_architecture
from triton_lora.builder.llm.precision import llm_precision
from triton_lora.builder.llm.tokens import TOKENIZER_FILE, Vocabulary
from triton_lora.errors import Refusal
from triton_lora.lora.plan import MergePlan


def check_fit(candidate: Candidate) -> tuple[Fit, list[str]]:
    """Returns the fit and notes. All runtime adapters of a base get one fit, and so one engine."""
    base, engine, mode = candidate.base, candidate.engine, candidate.mode
    require_task(candidate)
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
        base.require_unquantised()
        read_architecture(base.index)
        # Here and not in the build, which must still make what serves in fp32 for a new pod.
        require_16_bits(engine.stated_precision, "The BaseModel's engine.precision")
        precision = llm_precision(base.index, engine.stated_precision)
        if engine.stated_precision is None:
            notes.append(f"The precision is {precision}, which follows from the base's weights.")

    plan = candidate.plan()
    if not built:
        plan_engine(base.index if mode else as_trained(base, plan), engine, with_lora=bool(mode))
    require_generation(candidate, plan)
    _require_used(base, plan)
    if mode is None:
        vocabulary_for(base, plan)
        notes += plan.notes
    else:
        pack_adapter(plan, base, limits, precision).task_id()
        require_shared_tokenizer(base, plan, lambda cause, fix: use_merged(cause, base.index, fix))
        notes += plan.reading_notes
    # Part of the build's key, so that an engine which was stored without them is not used.
    settings = json.dumps(plan.settings, sort_keys=True) if plan.settings else None
    return Fit(task=TASK, prebuilt=prebuilt, settings=settings), notes


def require_text(base: Base) -> None:
    """Refuses an engine that comes without its tokenizer or its end token."""
    if not Vocabulary(base.settings()).end_ids():
        raise Refusal(
            "TokenizerMissing",
            "Nothing says which token ends an answer. Put the model's generation_config.json or "
            f"tokenizer_config.json beside the engine's {TOKENIZER_FILE}.",
        )


def _require_used(base: Base, plan: MergePlan) -> None:
    used = {HEAD, *read_decoder(base.index.config).shapes()}
    for update in plan.updates:
        if update.name not in used and not is_idle(update):
            raise dropped_update(update.name, TASK)
