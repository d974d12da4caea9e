"""Runs the operator's own decisions, and answers for the Jobs from what earlier ones found.

Where none has seen the bytes, a placeholder stands for their digest, and the plan says so.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from triton_lora.api.adapter import AdapterStatus, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.recipe import Fit
from triton_lora.decide.base import decide_base
from triton_lora.decide.observation import AdapterObservation, BaseObservation, JobView, PoolView
from triton_lora.decide.ownership import place_of
from triton_lora.decide.revision.commands import apply_commands
from triton_lora.decide.revision.rejections import uphold_rejection
from triton_lora.decide.revision.resolve import resolve
from triton_lora.decide.state import State
from triton_lora.identity.jobs import InspectStep, JobResult, SnapshotStep
from triton_lora.plugin.surroundings import prebuilt_engine

_UNSEEN = "unseen:"


@dataclass(frozen=True)
class BaseOutlook:
    base: BaseModel
    """With the status that it would get."""
    needs_snapshot: bool = False
    obstacle: State | None = None


@dataclass(frozen=True)
class AdapterOutlook:
    seen: AdapterObservation
    status: AdapterStatus
    needs_inspection: bool = False
    obstacle: State | None = None

    @property
    def revision(self) -> Revision | None:
        return self.status.under_way or self.status.current


def is_unseen(digest: str) -> bool:
    return digest.startswith(_UNSEEN)


def is_known(revision: Revision) -> bool:
    return not (is_unseen(revision.recipe.base) or is_unseen(revision.recipe.adapter))


def foresee_base(base: BaseModel, pool: PoolView | None) -> BaseOutlook:
    now, stored = datetime.now(UTC), _stored_bases(base, pool)
    decision = first = decide_base(BaseObservation(base, pool, stored=stored), now)
    for run in first.jobs:
        assert isinstance(run.request.step, SnapshotStep)
        source, stays = run.request.step.fetch.source, run.request.step.completes
        digest = stays or source.digest or _UNSEEN + source.uri
        result = JobResult(digest=digest, resolved=source.uri)
        done = {run.name: JobView(run.name, "", result)}
        decision = decide_base(BaseObservation(base, pool, done), now)
    obstacle = None if decision.state.kind == "ready" else decision.state
    foreseen = base.replace(status=decision.status)
    return BaseOutlook(foreseen, bool(first.jobs), obstacle)


def _stored_bases(base: BaseModel, pool: PoolView | None) -> frozenset[str]:
    """The base's snapshots, unless its pool gets another store."""
    in_use = pool.resource.status.store if pool else None
    if pool and in_use and in_use.uri != place_of(pool.resource).uri:
        return frozenset()
    return frozenset(each.digest for each in base.status.snapshots)


def foresee_adapter(seen: AdapterObservation, earlier: Sequence[Revision]) -> AdapterOutlook:
    now, ordered = datetime.now(UTC), apply_commands(seen.adapter).status
    seen = replace(seen, adapter=seen.adapter.replace(status=ordered))
    resolution = first = resolve(seen, now)
    for run in first.jobs if first.pending else ():
        assert isinstance(run.request.step, InspectStep)
        if obstacle := _refused_by_an_engine(run.request.step, earlier):
            return AdapterOutlook(seen, first.status, True, obstacle)
        done = {run.name: JobView(run.name, "", _inspection(run.request.step, earlier))}
        resolution = resolve(replace(seen, jobs=done), now)
    status = _with_rejection(resolution.status)
    return AdapterOutlook(seen, status, resolution is not first, resolution.pending)


def _with_rejection(status: AdapterStatus) -> AdapterStatus:
    """A placeholder holds the adapter's digest where only the fit is unknown."""
    if (candidate := status.candidate) is None:
        return status
    digest = candidate.recipe.adapter.removeprefix(_UNSEEN)
    recipe = candidate.recipe.replace(adapter=digest)
    known = status.replace(candidate=candidate.replace(recipe=recipe))
    return status.replace(failure=uphold_rejection(known).failure)


def _refused_by_an_engine(step: InspectStep, earlier: Sequence[Revision]) -> State | None:
    """What the inspection is sure to refuse, whatever the adapter's bytes."""
    if prebuilt_engine(step.base, earlier) is None:
        return None
    if step.mode is None:
        message = (
            "The base is an engine, which nothing can be merged into. Set mode: Runtime with the "
            "backend tensorrt-llm, or name the Hugging Face model as the base."
        )
        return State("stalled", "BaseIsEngine", message)
    if step.samples is None:
        message = "The base is an engine, with no weights to compute answers from. Give samples."
        return State("stalled", "SamplesRequired", message)
    return None


def _inspection(step: InspectStep, earlier: Sequence[Revision]) -> JobResult:
    source = step.fetch.source
    digest = step.pinned or source.digest
    for recipe in (each.recipe for each in earlier):
        has_task = step.task in (None, recipe.fit.task)
        if (recipe.adapter, recipe.base) == (digest, step.base) and has_task:
            return JobResult(digest=digest, fit=recipe.fit)
    is_llm = step.engine.backend == "tensorrt-llm"
    placeholder = Fit(
        task=step.task or ("causal-lm" if is_llm else "feature-extraction"),
        prebuilt=prebuilt_engine(step.base, earlier),
    )
    return JobResult(digest=_UNSEEN + (digest or source.uri), fit=placeholder)
