"""What `triton-lora inspect` says about an adapter or a base."""

import re
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from triton_lora.api.model import Json, Model
from triton_lora.api.recipe import MergeOptions
from triton_lora.builder.bases import open_base
from triton_lora.builder.detection import require_servable
from triton_lora.builder.trained_on import require_trained_on
from triton_lora.errors import Refusal
from triton_lora.lora.adapter import AdaptedModule, Part, read_adapter
from triton_lora.lora.base.checkpoint import PIPELINE_INDEX, holds_engine, pipeline_components
from triton_lora.lora.deltas import Dense, Hadamard, Kronecker, LowRank
from triton_lora.lora.formats.dtypes import STORED_AS
from triton_lora.lora.merge import prepare_merge
from triton_lora.lora.plan import notes_without_base, plan_merge
from triton_lora.sources import local_copy

# What a base is refused with when it is read as an adapter.
_NOT_AN_ADAPTER = (
    *("AdapterNotFound", "AmbiguousAdapter", "UnsupportedAdapter"),
    *("SourceAmbiguous", "SourceIncomplete", "SourceTooLarge"),
)


class PartReport(Model):
    component: str | None
    methods: list[str]
    ranks: list[int]
    alphas: list[float]
    """Those that were saved."""
    modules: list[str]
    replaced: list[str]
    """Tensors that the adapter holds whole, or some rows of."""
    task_type: str | None
    trained_on: str | None

    @property
    def module_counts(self) -> Counter[str]:
        """Counts the modules by the end of their path, after the last layer number."""
        ends = (re.sub(r".*[._][0-9]+[._]", "", path) for path in self.modules)
        return Counter("unnamed" if end.isdecimal() else end for end in ends)


class FitReport(Model):
    fits: bool
    changed_tensors: int | None = None
    config_changes: Json | None = None
    components: list[str] | None = None
    """Those of a pipeline that change."""
    reason: str | None = None
    message: str | None = None


class Report(Model):
    kind: Literal["adapter"] = "adapter"
    layout: str
    digest: str | None = None
    parts: list[PartReport]
    notes: list[str]
    base: FitReport | None = None


def describe(path: Path, base: Path | None, options: MergeOptions) -> Report:
    """Reports on an adapter and on what would stop a merge. It refuses only an unreadable one."""
    adapter = read_adapter(path, options.skip_components or ())
    notes, obstacle = notes_without_base(adapter, options)
    try:
        for part in adapter.parts:
            part.require_alpha(options.alpha)
    except Refusal as refusal:
        notes, obstacle = list(adapter.notes), refusal
    if obstacle and base is None:
        notes.append(f"A merge into any base is refused ({obstacle.reason}). {obstacle.message}")
    fit = None
    if base is not None:
        try:
            check = _fit_engine if holds_engine(base) else _fit_checkpoint
            fit, notes = check(path, base, options)
        except Refusal as refusal:
            fit = FitReport(fits=False, reason=refusal.reason, message=refusal.message)
    parts = [_describe_part(part) for part in adapter.parts]
    return Report(layout=adapter.layout, parts=parts, notes=notes, base=fit)


def _fit_checkpoint(path: Path, base: Path, options: MergeOptions) -> tuple[FitReport, list[str]]:
    merge = prepare_merge(base, path, options)
    plans = merge.plans.values()
    fit = FitReport(
        fits=True,
        changed_tensors=sum(len(plan.updates) for plan in plans),
        config_changes={k: v for plan in plans for k, v in plan.config_changes.items()},
        components=list(filter(None, merge.plans)) or None,
    )
    return fit, merge.notes


def _fit_engine(path: Path, folder: Path, options: MergeOptions) -> tuple[FitReport, list[str]]:
    base = open_base(folder)
    plan = plan_merge(path, base.index, options)
    pack = base.pack_for_engine(plan)
    pack.task_id()
    fit = FitReport(fits=True, changed_tensors=len(pack.rows), config_changes={})
    return fit, plan.reading_notes


def _describe_part(part: Part) -> PartReport:
    methods = {_method(module) for module in part.modules}
    if any(module.magnitude or module.dora_scale for module in part.modules):
        methods.add("DoRA")
    if part.config and part.config.use_rslora:
        methods.add("rsLoRA")
    return PartReport(
        component=part.component,
        methods=sorted(methods),
        ranks=part.ranks,
        alphas=sorted({module.alpha for module in part.modules if module.alpha is not None}),
        modules=[module.path for module in part.modules],
        replaced=[whole.name for whole in part.whole_tensors] + list(part.token_rows),
        task_type=part.config.task_type if part.config else None,
        trained_on=part.config.base_model_name_or_path if part.config else None,
    )


def _method(module: AdaptedModule) -> str:
    match module.delta:
        case Hadamard():
            return "LoHa"
        case Kronecker():
            return "LoKr"
        case Dense():
            return "Difference"
        case LowRank(core=core) if core:
            return "Tucker"
    return "LoRA"


class EngineReport(Model):
    version: str
    tensor_parallelism: int
    max_batch_size: int
    max_sequence_length: int
    max_lora_rank: int | None
    lora_modules: list[str]


class BaseReport(Model):
    kind: Literal["model", "pipeline", "engine", "repository"]
    digest: str
    architecture: str | None = None
    precision: str | None = None
    has_tokenizer: bool | None = None
    components: list[str] | None = None
    engine: EngineReport | None = None


def _describe_base(
    folder: Path, kind: Literal["model", "engine", "repository"], digest: str
) -> BaseReport:
    if (folder / PIPELINE_INDEX).exists():
        return BaseReport(kind="pipeline", digest=digest, components=pipeline_components(folder))
    base = open_base(folder)
    report = BaseReport(
        kind=kind, digest=digest, has_tokenizer=(folder / "tokenizer.json").is_file()
    )
    if (engine := base.engine) is None:
        types = {tensor.dtype for tensor in base.index.tensors.values()}
        precision = ", ".join(name for name, dtype in STORED_AS.items() if dtype in types)
        return report.replace(
            architecture=next(iter(base.index.architectures), None), precision=precision
        )
    limits = EngineReport(
        version=engine.version,
        tensor_parallelism=engine.tensor_parallelism,
        max_batch_size=engine.build_config.max_batch_size,
        max_sequence_length=engine.build_config.max_seq_len,
        max_lora_rank=engine.lora.max_rank if engine.lora else None,
        lora_modules=list(engine.lora.modules or ()) if engine.lora else [],
    )
    architecture = engine.pretrained_config.architecture
    return report.replace(architecture=architecture, precision=engine.precision, engine=limits)


def report_on(
    source: str, base: str | None, options: MergeOptions, allow_other_base: bool
) -> Report | BaseReport:
    # An unset variable in a script must not pass for a base that fits.
    if base == "":
        raise Refusal("InvalidOptions", "--base is empty. Name a base, or leave --base out.")
    try:
        return _adapter_report(source, base, options, allow_other_base)
    except Refusal as refusal:
        if base is None and refusal.reason in _NOT_AN_ADAPTER and (report := _base_report(source)):
            return report
        raise


def _adapter_report(
    adapter: str, base: str | None, options: MergeOptions, allow_other_base: bool
) -> Report:
    with ExitStack() as stack:
        fetched = stack.enter_context(local_copy(adapter, kind="adapter"))
        base_path = stack.enter_context(local_copy(base, kind="base")).path if base else None
        report = describe(fetched.path, base_path, options)
        if base and base_path and report.base:
            try:
                if not allow_other_base:
                    require_trained_on(fetched.path, options, base, base_path)
                if report.base.fits:
                    for component in report.base.components or [""]:
                        if not (model := open_base(base_path / component)).engine:
                            require_servable(model.index)
            except Refusal as refusal:
                misfit = FitReport(fits=False, reason=refusal.reason, message=refusal.message)
                report = report.replace(base=misfit)
        try:
            return report.replace(digest=fetched.digest)
        except Refusal as refusal:
            note = f"It has no digest, and a LoraAdapter cannot use it as it is: {refusal}"
            return report.replace(notes=[*report.notes, note])


def _base_report(source: str) -> BaseReport | None:
    """Describes a base, or returns None if the source is not one. An unusable base is refused."""
    with ExitStack() as stack:
        try:
            fetched = stack.enter_context(local_copy(source, kind="base"))
            digest = fetched.digest
        except Refusal as refusal:
            if refusal.reason == "SourceAmbiguous":
                raise
            return None
        return _describe_base(fetched.path, fetched.content, digest)
