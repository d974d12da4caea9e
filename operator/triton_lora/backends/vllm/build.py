"""Checks an adapter for vLLM, and stores a merged model, a shared base or a runtime adapter.

Nothing is compiled, so every step runs on a CPU.
"""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from triton_lora.api.recipe import ALL_MODULES, EngineSettings, Fit, LoraSupport, Precision
from triton_lora.backends.vllm.architecture import Architecture, vllm_precision
from triton_lora.backends.vllm.packing import read_factors, write_adapter, zero_factors
from triton_lora.backends.vllm.reference import Reference
from triton_lora.backends.vllm.rules import RULES
from triton_lora.backends.vllm.version.files import ADAPTER_FOLDER, CHECKPOINT_FOLDER
from triton_lora.builder.bases import Base
from triton_lora.builder.detection import dropped_update, is_idle, require_servable, runs
from triton_lora.builder.factors.limits import needs_merging
from triton_lora.builder.interface import Builder, BuildInputs, Built, Candidate, files_in
from triton_lora.builder.llm import probing
from triton_lora.builder.llm.checkpoint import write_model
from triton_lora.builder.llm.fit import (
    TASK,
    merged_end_ids,
    require_generation,
    require_shared_tokenizer,
    require_task,
    served_vocabulary,
    vocabulary_for,
)
from triton_lora.builder.llm.forward import Tokens
from triton_lora.builder.llm.samples import read_text_samples
from triton_lora.builder.llm.tokens import TOKENIZER_FILE, Vocabulary
from triton_lora.errors import Refusal
from triton_lora.identity.parts import is_packing
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.formats.dtypes import Floats
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.merge import write_plain
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.precision.survival import Survival
from triton_lora.router.signature import TEXT_SIGNATURE
from triton_lora.verification.probes import Probe, Probes, is_conclusive, require_finite

log = logging.getLogger(__name__)

# A packed adapter is for every engine of its base. `check_fit` checks the limits of each.
_NO_LIMITS = EngineSettings(lora=LoraSupport(max_rank=1024, target_modules=[ALL_MODULES]))
_INDEX_FILE = "model.safetensors.index.json"


class VllmBuilder(Builder):
    def check_fit(self, candidate: Candidate) -> tuple[Fit, list[str]]:
        base, engine = candidate.base, RULES.engine_settings(candidate.engine, bool(candidate.mode))
        require_task(candidate)
        base.require_checkpoint(engine.backend)
        require_servable(base.index, TASK)
        if not candidate.mode:
            base.require_unquantised()
        plan = candidate.plan()
        require_generation(candidate, plan)
        for update in plan.updates:
            if not (runs(TASK, update.name, base.index) or is_idle(update)):
                raise dropped_update(update.name, TASK)
        architecture = Architecture(_served_index(base, plan, bool(candidate.mode)))
        precision, notes = architecture.facts(engine, []).precision, []
        if engine.stated_precision is None:
            notes.append(f"The precision is {precision}, which follows from the base's weights.")
        if candidate.mode:
            read_factors(plan, architecture, engine)
            require_shared_tokenizer(base, plan, _needs_merging)
        else:
            vocabulary_for(base, plan)
        settings = json.dumps(plan.settings, sort_keys=True) if plan.settings else None
        found = Fit(task=TASK, settings=settings, quantised=base.index.quantised)
        return found, [*notes, *(plan.reading_notes if candidate.mode else plan.notes)]

    def read_samples(self, candidate: Candidate, fit: Fit, path: Path) -> list[Probe]:
        index = candidate.base.index
        architecture = Architecture(index.replace(config=fit.config_of(index.config)))
        facts = architecture.facts(RULES.engine_settings(candidate.engine, False), [])
        limits = facts.max_input_length, facts.max_sequence_length
        return read_text_samples(path, served_vocabulary(candidate), *limits)

    def build(self, inputs: BuildInputs, out: Path) -> Built:
        if inputs.recipe.mode is None:
            return _merge(inputs, out)
        return _pack(inputs, out) if is_packing(inputs.recipe) else _share(inputs, out)


BUILDER = VllmBuilder()


def _merge(inputs: BuildInputs, out: Path) -> Built:
    base, plan, folder = inputs.base, inputs.plan(), out / CHECKPOINT_FOLDER
    precision = vllm_precision(base.index, inputs.recipe.precision)
    vocabulary = vocabulary_for(base, plan)
    prompts = probing.probe_prompts(vocabulary)
    log.info("Merging in %s", precision)

    def logits_of(plan: MergePlan, precision: Precision) -> Floats:
        shutil.rmtree(folder, ignore_errors=True)
        survivals.append(write_model(base.checkpoint(), plan, vocabulary, precision, folder))
        return Reference(folder).logits(list(prompts.values()), precision)

    survivals: list[Survival] = []
    before = logits_of(_without_adapter(plan), "fp32")
    adapted = logits_of(plan, "fp32")
    rounded = adapted if precision == "fp32" else logits_of(plan, precision)
    end_ids, survival = merged_end_ids(base, Vocabulary(folder)), survivals[-1]
    probes = _probes(prompts, (before, adapted, rounded), end_ids, precision)
    log.info("%s", survival)
    survival.require_servable(is_conclusive=is_conclusive(probes), is_llm=True)
    settings = RULES.engine_settings(inputs.recipe.engine, False)
    facts = Architecture(_served_index(base, plan, False)).facts(settings, end_ids)
    files = files_in(out, CHECKPOINT_FOLDER) | {TOKENIZER_FILE: vocabulary.write(out)}
    return Built(files, TEXT_SIGNATURE, probes, survival=survival, llm=facts)


def _share(inputs: BuildInputs, out: Path) -> Built:
    """Lists the base's files for the engine that runtime adapters share. Most need no copy."""
    base, settings = inputs.base, RULES.engine_settings(inputs.recipe.engine, True)
    vocabulary, architecture = Vocabulary(base.settings()), Architecture(base.index)
    folder, precision = base.folder(), vllm_precision(base.index, settings.stated_precision)
    weights = _safetensors(folder)
    if weights and (base.index.quantised or base.checkpoint().is_plain):
        files = {f"{CHECKPOINT_FOLDER}/{path.name}": path for path in weights}
        (out / CHECKPOINT_FOLDER).mkdir()
        config = {key: value for key, value in base.index.config.items() if key != "auto_map"}
        (out / CHECKPOINT_FOLDER / "config.json").write_text(json.dumps(config, indent=2))
    else:
        files = {}
        write_model(base.checkpoint(), None, vocabulary, precision, out / CHECKPOINT_FOLDER)
    stored_bytes = sum(path.stat().st_size for path in files.values())
    facts = architecture.facts(settings, vocabulary.end_ids(), stored_bytes)
    write_adapter(zero_factors(architecture, settings), precision, out / ADAPTER_FOLDER)
    files |= files_in(out, CHECKPOINT_FOLDER) | files_in(out, ADAPTER_FOLDER)
    files[TOKENIZER_FILE] = vocabulary.write(out)
    return Built(files, TEXT_SIGNATURE, Probes([], {}), llm=facts)


def _pack(inputs: BuildInputs, out: Path) -> Built:
    base = inputs.base
    precision = vllm_precision(base.index, inputs.recipe.precision)
    log.info("Packing in %s", precision)
    factors = read_factors(inputs.plan(), Architecture(base.index), _NO_LIMITS)
    write_adapter(factors, precision, out / ADAPTER_FOLDER)
    files = files_in(out, ADAPTER_FOLDER)
    if base.index.quantised:
        return Built(files, TEXT_SIGNATURE, probing.unchecked_probes())
    checkpoint, vocabulary = base.checkpoint(), Vocabulary(base.folder())
    if not checkpoint.is_plain:
        checkpoint = write_plain(checkpoint, out / CHECKPOINT_FOLDER)
    prompts, reference = probing.probe_prompts(vocabulary), Reference(checkpoint.folder)
    tokens = list(prompts.values())
    before, adapted = reference.logits(tokens, "fp32"), reference.logits(tokens, "fp32", factors)
    rounded = adapted if precision == "fp32" else reference.logits(tokens, precision, factors)
    probes = _probes(prompts, (before, adapted, rounded), vocabulary.end_ids(), precision)
    return Built(files, TEXT_SIGNATURE, probes)


def _probes(
    prompts: dict[str, Tokens], logits: Sequence[Floats], end_ids: list[int], precision: Precision
) -> Probes:
    """`logits` are the base's, the adapted model's, and those in the engine's type."""
    require_finite("the output", logits[1])
    if not np.isfinite(logits[2]).all():
        raise Refusal(
            "NonFiniteOutputs",
            f"With the adapter, the model overflows in {precision}. Set engine.precision to bf16.",
        )
    continuations = list(map(probing.Continuation, prompts, prompts.values(), *logits))
    return probing.likelihood_probes(continuations, end_ids, precision)


def _without_adapter(plan: MergePlan) -> MergePlan:
    """Returns the model that the probes tell the adapted one from. It has the same vocabulary."""
    updates = probing.without_low_rank(plan)
    if not updates and "vocab_size" in plan.config_changes:
        updates = {
            e.name: e for e in plan.updates if e.shape[0] == plan.config_changes["vocab_size"]
        }
    changes = plan.config_changes if updates else plan.settings
    return replace(plan, updates=list(updates.values()), config_changes=changes)


def _safetensors(folder: Path) -> list[Path]:
    """Returns the base's weights with their index, or nothing if they are pickles."""
    if not (index := folder / _INDEX_FILE).is_file():
        return list(folder.glob("model.safetensors"))
    names = set(read_json(index, "CorruptBase")["weight_map"].values())
    return [index, *(folder / name for name in sorted(names))]


def _served_index(base: Base, plan: MergePlan, is_runtime: bool) -> BaseIndex:
    if is_runtime:
        return base.index
    return base.index.replace(config=base.index.config | plan.config_changes)


def _needs_merging(cause: str, fix: str) -> Refusal:
    return needs_merging(cause, fix[:1].upper() + fix[1:])
