"""Builds a merged engine, an engine that runtime adapters share, or a packed adapter."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from triton_lora.api.recipe import Fit, Precision
from triton_lora.backends.tensorrt_llm.engine.limits import (
    engine_facts,
    llmapi_facts,
    longest_prompt,
    plan_engine,
)
from triton_lora.backends.tensorrt_llm.engine.prebuilt import read_engine
from triton_lora.backends.tensorrt_llm.engine.toolchain import (
    EnginePlan,
    Toolchain,
    build_engine,
    toolchain_of,
    write_checkpoint,
)
from triton_lora.backends.tensorrt_llm.files import CHECKPOINT_FOLDER, ENGINE_FOLDER
from triton_lora.backends.tensorrt_llm.fit import check_fit
from triton_lora.backends.tensorrt_llm.packing.pack import RuntimeLimits, pack_adapter
from triton_lora.backends.tensorrt_llm.precision import require_16_bits
from triton_lora.builder.interface import Builder, BuildInputs, Built, Candidate, Launch, files_in
from triton_lora.builder.llm import probing
from triton_lora.builder.llm.decoder import read_decoder
from triton_lora.builder.llm.fit import (
    as_trained,
    merged_end_ids,
    served_vocabulary,
    vocabulary_for,
)
from triton_lora.builder.llm.precision import llm_precision
from triton_lora.builder.llm.samples import read_text_samples
from triton_lora.builder.llm.tokens import TOKENIZER_FILE, Vocabulary
from triton_lora.errors import Refusal
from triton_lora.identity.manifests import EngineFacts
from triton_lora.identity.parts import is_packing
from triton_lora.lora.plan import require_nothing_kept
from triton_lora.router.signature import TEXT_SIGNATURE
from triton_lora.verification.probes import Probe, Probes, is_conclusive

log = logging.getLogger(__name__)

_NO_PROBES = Probes([], {})


class TensorRtLlmBuilder(Builder):
    def require_precision(self, stated: Precision | None, setting: str) -> None:
        require_16_bits(stated, setting)

    def check_fit(self, candidate: Candidate) -> tuple[Fit, list[str]]:
        return check_fit(candidate)

    def read_samples(self, candidate: Candidate, fit: Fit, path: Path) -> list[Probe]:
        base, vocabulary = candidate.base, served_vocabulary(candidate)
        if engine := base.engine:
            limits = engine.max_input_length, engine.build_config.max_seq_len
        else:
            index = base.index.replace(config=fit.config_of(base.index.config))
            plan = plan_engine(index, candidate.engine, with_lora=False)
            limits = longest_prompt(plan), plan.max_sequence_length
        return read_text_samples(path, vocabulary, *limits)

    def build(self, inputs: BuildInputs, out: Path) -> Built:
        if inputs.recipe.mode is None:
            return _merge(inputs, out)
        if inputs.target.llmapi:
            raise Refusal(
                "NeedsMerging",
                "The pool's TensorRT-LLM has no engines, and so no runtime adapters: use Merged "
                "mode.",
            )
        return _pack(inputs, out) if is_packing(inputs.recipe) else _share(inputs, out)

    def launch(self, engines: Sequence[EngineFacts]) -> Launch:
        # NVIDIA supports one engine on one GPU in a process. An orchestrator starts a worker each.
        if sum(each.tensor_parallelism for each in engines if not each.llmapi) < 2:
            return Launch()
        return Launch(["mpirun", "--allow-run-as-root", "-n", "1"], {"TRTLLM_ORCHESTRATOR": "1"})


BUILDER = TensorRtLlmBuilder()


def _merge(inputs: BuildInputs, out: Path) -> Built:
    """Builds an engine of the merged weights, or for llmapi only their checkpoint."""
    base, toolchain = inputs.base, toolchain_of(inputs.target)
    # What can fail at once goes before the steps that take minutes.
    code = toolchain.llmapi_files() if inputs.target.llmapi else None
    if code is None:
        toolchain.programs()
    plan = inputs.plan()
    require_nothing_kept(plan)
    index = as_trained(base, plan)
    wanted = plan_engine(index, inputs.recipe.engine, with_lora=False)
    log.info("Merging in %s", wanted.precision)
    vocabulary, checkpoint = vocabulary_for(base, plan), out / CHECKPOINT_FOLDER
    trained = replace(base.checkpoint(), config=index.config)
    continuations = probing.continue_prompts(trained, plan, vocabulary, wanted.precision)
    survival = write_checkpoint(base.checkpoint(), plan, vocabulary, wanted.precision, checkpoint)
    end_ids = merged_end_ids(base, Vocabulary(checkpoint))
    # For llmapi too, whose own probes are often inconclusive whatever the precision.
    probes = probing.likelihood_probes(continuations, end_ids, wanted.precision)
    log.info("%s", survival)
    survival.require_servable(is_conclusive=is_conclusive(probes), is_llm=True)
    if code is None:
        built = _compile(toolchain, wanted, vocabulary, end_ids, out)
        return replace(built, probes=probes, survival=survival)
    probes = probing.text_probes(continuations, end_ids, vocabulary)
    facts = llmapi_facts(wanted, read_decoder(index.config), end_ids)
    files = files_in(out, CHECKPOINT_FOLDER) | code
    return Built(files, TEXT_SIGNATURE, probes, survival=survival, llm=facts)


def _share(inputs: BuildInputs, out: Path) -> Built:
    """Builds the engine that runtime adapters share. A base that is an engine is taken as it is."""
    base, toolchain = inputs.base, toolchain_of(inputs.target)
    vocabulary = Vocabulary(base.settings())
    if engine := base.engine:
        engine.require_lora()
        files, versions = {TOKENIZER_FILE: vocabulary.write(out)}, {"tensorrt-llm": engine.version}
        facts = engine_facts(engine, vocabulary.end_ids())
        return Built(files, TEXT_SIGNATURE, _NO_PROBES, versions, ENGINE_FOLDER, llm=facts)
    toolchain.programs()
    wanted = plan_engine(base.index, inputs.recipe.engine, with_lora=True)
    write_checkpoint(base.checkpoint(), None, vocabulary, wanted.precision, out / CHECKPOINT_FOLDER)
    return _compile(toolchain, wanted, vocabulary, vocabulary.end_ids(), out)


def _pack(inputs: BuildInputs, out: Path) -> Built:
    """Packs an adapter for any engine of this base and precision. `check_fit` checks the limits."""
    base = inputs.base
    precision = llm_precision(base.index, inputs.recipe.precision)
    log.info("Packing in %s", precision)
    plan = inputs.plan()
    pack = pack_adapter(plan, base, RuntimeLimits(), precision)
    task_id, probes = pack.task_id(), probing.unchecked_probes()
    if base.engine is None:
        vocabulary, beside = Vocabulary(base.folder()), {row.name: row.factors for row in pack.rows}
        found = probing.continue_prompts(base.checkpoint(), plan, vocabulary, precision, beside)
        probes = probing.likelihood_probes(found, vocabulary.end_ids(), precision)
    return Built(pack.write(out), TEXT_SIGNATURE, probes, task_id=task_id)


def _compile(
    toolchain: Toolchain, plan: EnginePlan, vocabulary: Vocabulary, end_ids: list[int], out: Path
) -> Built:
    """Turns the checkpoint in `out` into an engine."""
    log.info("Building the engine in %s", plan.precision)
    versions = build_engine(toolchain, out / CHECKPOINT_FOLDER, plan, out / ENGINE_FOLDER)
    shutil.rmtree(out / CHECKPOINT_FOLDER)
    facts = engine_facts(read_engine(out / ENGINE_FOLDER), end_ids)
    files = files_in(out, ENGINE_FOLDER) | {TOKENIZER_FILE: vocabulary.write(out)}
    return Built(files, TEXT_SIGNATURE, _NO_PROBES, versions, llm=facts)
