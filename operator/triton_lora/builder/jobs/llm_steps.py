"""What the inspect and build Jobs do for the backend tensorrt-llm."""

import logging
from pathlib import Path

from triton_lora.backends.tensorrt_llm import build
from triton_lora.backends.tensorrt_llm.engine.limits import longest_prompt, plan_engine
from triton_lora.backends.tensorrt_llm.files import ENGINE_FOLDER
from triton_lora.backends.tensorrt_llm.fit import as_trained, vocabulary_for
from triton_lora.builder.bases import Base
from triton_lora.builder.jobs.context import JobContext
from triton_lora.builder.llm.samples import read_text_samples
from triton_lora.builder.llm.tokens import Vocabulary
from triton_lora.errors import Refusal
from triton_lora.identity.jobs import BuildStep, InspectStep
from triton_lora.identity.layout import PROBES_FILE
from triton_lora.identity.manifests import Artifact, Bundle, StoredFile
from triton_lora.identity.parts import NO_ADAPTER
from triton_lora.lora.plan import plan_merge
from triton_lora.router.signature import TEXT_SIGNATURE
from triton_lora.verification.probes import Probe

log = logging.getLogger(__name__)


def read_llm_samples(path: Path, step: InspectStep, base: Base, adapter: Path) -> list[Probe]:
    merge = None if step.mode else plan_merge(adapter, base.index, step.options)
    if engine := base.engine:
        limits = engine.max_input_length, engine.build_config.max_seq_len
    else:
        index = as_trained(base, merge) if merge else base.index
        plan = plan_engine(index, step.engine, with_lora=False)
        limits = longest_prompt(plan), plan.max_sequence_length
    vocabulary = vocabulary_for(base, merge) if merge else Vocabulary(base.settings())
    return read_text_samples(path, vocabulary, *limits)


def build_llm(step: BuildStep, key: str, context: JobContext) -> None:
    built, stored = _build(step, context)
    log.info("Uploading")
    upload = context.store.begin("artifacts", key)
    upload.commit(
        Artifact(
            upload=upload.name,
            files=stored | upload.add_files(built.files),
            recipe=step.recipe,
            target=step.target,
            signature=TEXT_SIGNATURE,
            probes=upload.add_bytes(PROBES_FILE, built.probes.to_bytes()),
            toolchain=built.toolchain,
            inconclusive=built.inconclusive,
            job=context.job,
            llm=built.llm,
            task_id=built.task_id,
        )
    )


def _build(step: BuildStep, context: JobContext) -> tuple[build.BuiltLlm, dict[str, StoredFile]]:
    """Also gives the files that are in the store already."""
    recipe, out = step.recipe, context.scratch / "model"
    stand_in, llmapi = step.target.runtime == "stand-in", bool(step.target.llmapi)
    if recipe.mode and llmapi:
        raise Refusal(
            "NeedsMerging",
            "The pool's TensorRT-LLM has no engines, and so no runtime adapters: use Merged mode.",
        )
    base = context.base(recipe.base)
    if recipe.adapter == NO_ADAPTER and base.engine:
        files = context.store.require("bases", recipe.base, Bundle).files
        own = {name: file for name, file in files.items() if name.startswith(f"{ENGINE_FOLDER}/")}
        return build.adopt_engine(base, base.engine, out, {}), own
    if recipe.adapter == NO_ADAPTER:
        return build.build_shared(base, recipe.engine, out, stand_in=stand_in), {}
    bundle = context.store.require("adapters", recipe.adapter, Bundle)
    adapter = context.store.download(bundle, context.scratch / "adapter")
    if recipe.mode:
        return build.build_packed(base, adapter, recipe.options, recipe.precision, out), {}
    merged = build.build_merged(
        base, adapter, recipe.options, recipe.engine, out, stand_in=stand_in, llmapi=llmapi
    )
    return merged, {}
