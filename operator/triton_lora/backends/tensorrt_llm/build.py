"""The three kinds of artifact of the backend tensorrt-llm, from folders to a folder. No torch."""

import logging
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from triton_lora.api.recipe import EngineSettings, MergeOptions, Precision
from triton_lora.backends.tensorrt_llm.engine.checkpoints import write_checkpoint
from triton_lora.backends.tensorrt_llm.engine.limits import engine_facts, llmapi_facts, plan_engine
from triton_lora.backends.tensorrt_llm.engine.prebuilt import Engine, read_engine
from triton_lora.backends.tensorrt_llm.engine.toolchain import (
    EnginePlan,
    build_engine,
    llmapi_files,
    require_engines,
)
from triton_lora.backends.tensorrt_llm.files import CHECKPOINT_FOLDER, ENGINE_FOLDER, TOKENIZER_FILE
from triton_lora.backends.tensorrt_llm.fit import as_trained, vocabulary_for
from triton_lora.backends.tensorrt_llm.packing.pack import Pack, rows_to_pack
from triton_lora.backends.tensorrt_llm.packing.rows import RuntimeLimits
from triton_lora.backends.tensorrt_llm.precision import llm_precision
from triton_lora.builder.bases import Base
from triton_lora.builder.llm import probing
from triton_lora.builder.llm.decoder import read_decoder
from triton_lora.builder.llm.tokens import Vocabulary, named_token
from triton_lora.identity.manifests import EngineFacts
from triton_lora.lora.plan import plan_merge, require_nothing_kept
from triton_lora.lora.precision.survival import Survival
from triton_lora.verification.generations import judge_generations
from triton_lora.verification.probes import Probes

log = logging.getLogger(__name__)

_NO_PROBES = Probes([], {})


@dataclass(frozen=True)
class BuiltLlm:
    files: dict[str, Path]
    """By their names in Triton's version folder."""
    probes: Probes
    toolchain: dict[str, str] = field(default_factory=dict)
    llm: EngineFacts | None = None
    task_id: int | None = None
    survival: Survival | None = None
    """Of a merged adapter."""

    @property
    def inconclusive(self) -> bool:
        """A shared engine has no probes, since it has no adapter to show."""
        return bool(self.probes.requests) and not _is_conclusive(self.probes)


def build_merged(
    base: Base,
    adapter: Path,
    options: MergeOptions,
    engine: EngineSettings,
    out: Path,
    *,
    stand_in: bool,
    llmapi: bool = False,
) -> BuiltLlm:
    # What can fail at once goes before the steps that take minutes.
    code = llmapi_files(stand_in=stand_in) if llmapi else {}
    if not llmapi:
        require_engines(stand_in=stand_in)
    plan = plan_merge(adapter, base.index, options)
    require_nothing_kept(plan)
    index = as_trained(base, plan)
    wanted = plan_engine(index, engine, with_lora=False)
    log.info("Merging in %s", wanted.precision)
    vocabulary, checkpoint = vocabulary_for(base, plan), out / CHECKPOINT_FOLDER
    trained = replace(base.checkpoint(), config=index.config)
    continuations = probing.continue_prompts(trained, plan, vocabulary, wanted.precision)
    survival = write_checkpoint(base.checkpoint(), plan, vocabulary, wanted.precision, checkpoint)
    end_ids = _merged_end_ids(base, Vocabulary(checkpoint))
    # For llmapi too, whose own probes are often inconclusive whatever the precision.
    probes = probing.likelihood_probes(continuations, end_ids, wanted.precision)
    log.info("%s", survival)
    survival.require_servable(is_conclusive=_is_conclusive(probes), is_llm=True)
    if llmapi:
        return BuiltLlm(
            files=_files_in(out, CHECKPOINT_FOLDER) | code,
            probes=probing.text_probes(continuations, end_ids, vocabulary),
            llm=llmapi_facts(wanted, read_decoder(index.config), end_ids),
            survival=survival,
        )
    return replace(_compile(wanted, vocabulary, end_ids, probes, out, stand_in), survival=survival)


def build_shared(base: Base, engine: EngineSettings, out: Path, *, stand_in: bool) -> BuiltLlm:
    """The engine that runtime adapters share. A base that is one already is taken as it is."""
    if base.engine:
        return adopt_engine(base, base.engine, out, _files_in(base.folder(), ENGINE_FOLDER))
    require_engines(stand_in=stand_in)
    wanted, vocabulary = plan_engine(base.index, engine, with_lora=True), Vocabulary(base.folder())
    write_checkpoint(base.checkpoint(), None, vocabulary, wanted.precision, out / CHECKPOINT_FOLDER)
    return _compile(wanted, vocabulary, vocabulary.end_ids(), _NO_PROBES, out, stand_in)


def adopt_engine(base: Base, engine: Engine, out: Path, files: dict[str, Path]) -> BuiltLlm:
    """`files` are the engine's own. A Job gives none, and refers to them where they are stored."""
    engine.require_lora()
    vocabulary = Vocabulary(base.settings())
    out.mkdir(parents=True, exist_ok=True)
    return BuiltLlm(
        files=files | {TOKENIZER_FILE: vocabulary.write(out)},
        probes=_NO_PROBES,
        toolchain={"tensorrt_llm": engine.version},
        llm=engine_facts(engine, vocabulary.end_ids()),
    )


def build_packed(
    base: Base, adapter: Path, options: MergeOptions, stated: Precision | None, out: Path
) -> BuiltLlm:
    """For any engine of this base and precision. `check_llm_fit` holds it to one's limits."""
    precision = llm_precision(base.index, stated)
    log.info("Packing in %s", precision)
    plan = plan_merge(adapter, base.index, options)
    rows = rows_to_pack(plan, base.index, RuntimeLimits(), base.checkpoint)
    pack = Pack(rows, precision, base.index)
    task_id, probes = pack.task_id(), probing.unchecked_probes()
    if base.engine is None:
        vocabulary = Vocabulary(base.folder())
        found = probing.continue_prompts(base.checkpoint(), plan, vocabulary, precision, rows)
        probes = probing.likelihood_probes(found, vocabulary.end_ids(), precision)
    out.mkdir(parents=True, exist_ok=True)
    return BuiltLlm(pack.write(out), probes, task_id=task_id)


def _compile(
    plan: EnginePlan,
    vocabulary: Vocabulary,
    end_ids: list[int],
    probes: Probes,
    out: Path,
    stand_in: bool,
) -> BuiltLlm:
    log.info("Building the engine in %s", plan.precision)
    (out / ENGINE_FOLDER).mkdir()
    toolchain = build_engine(out / CHECKPOINT_FOLDER, plan, out / ENGINE_FOLDER, stand_in=stand_in)
    shutil.rmtree(out / CHECKPOINT_FOLDER)
    built = read_engine(out / ENGINE_FOLDER)
    files = _files_in(out, ENGINE_FOLDER) | {TOKENIZER_FILE: vocabulary.write(out)}
    return BuiltLlm(files, probes, toolchain, engine_facts(built, end_ids))


def _is_conclusive(probes: Probes) -> bool:
    return judge_generations(probes, [probe.expected for probe in probes.requests]).conclusive


def _merged_end_ids(base: Base, merged: Vocabulary) -> list[int]:
    """Training for a chat format changes the end token, and saves that with the tokenizer only."""
    ids, end = merged.end_ids(), merged.role("eos_token")
    if end and end != named_token(base.settings(), "eos_token"):
        ids = list(dict.fromkeys([*ids, merged.ids[end]]))
    return ids


def _files_in(parent: Path, folder: str) -> dict[str, Path]:
    paths = sorted((parent / folder).rglob("*"))
    return {path.relative_to(parent).as_posix(): path for path in paths if path.is_file()}
