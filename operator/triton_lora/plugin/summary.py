"""The summary of one adapter, as `status -o json` prints it."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Literal

from triton_lora.api.adapter import AdapterStatus, Engine, LoraAdapter, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import AVAILABLE
from triton_lora.api.model import Json, Model, Time
from triton_lora.api.recipe import Target
from triton_lora.api.rollout import Analysis, Progress, Traffic
from triton_lora.decide.build.job_status import job_end
from triton_lora.decide.capacity.memory import reservations_in, sum_of
from triton_lora.plugin.rollout_state import RolloutState, Verdict
from triton_lora.plugin.suggestions import Suggestion, suggestions
from triton_lora.plugin.text import describe_step, public_address

StepState = Literal["Passed", "Current", "Failed", "Waiting"]


class RevisionSummary(Model):
    id: str
    source: str
    digest: str
    models: list[str]
    """Its Triton models, one for each target. Triton's metrics have these as the label `model`."""
    since: Time | None = None


class StepSummary(Model):
    description: str
    state: StepState
    since: Time | None = None


class Figures(Model):
    requests: int
    failed: int
    error_rate: float
    mean_milliseconds: float


class AnalysisSummary(Model):
    step: int
    """Counted from 1."""
    new: Figures
    old: Figures
    limits: Analysis


class BuildSummary(Model):
    revision: str
    target: Target
    state: str
    size: int | None = None
    engine: Engine | None = None
    task_id: int | None = None


class JobSummary(Model):
    name: str
    since: Time


class ReplicaSummary(Model):
    pod: str
    state: str
    revision: str | None = None
    canary: bool = False
    routed: bool = False
    memory: int | None = None
    peak_memory: int | None = None
    pod_memory: int | None = None
    """What all adapters take there."""
    budget: int | None = None


class Summary(Model):
    namespace: str
    name: str
    state: Verdict
    reason: str
    message: str
    available: bool
    suspended: bool
    base_model: str
    mode: str = "Merged"
    source: str
    pool: str | None
    service: str | None
    pods: str | None
    serving: RevisionSummary | None
    candidate: RevisionSummary | None
    steps: list[StepSummary]
    analysis: AnalysisSummary | None
    jobs: list[JobSummary]
    builds: list[BuildSummary]
    replicas: list[ReplicaSummary]
    notes: list[str]
    next: list[Suggestion]


def summary_of(
    adapter: LoraAdapter,
    rollout: RolloutState,
    base: BaseModel | None = None,
    jobs: Sequence[Json] = (),
    budgets: Mapping[str, int | None] | None = None,
    neighbours: Sequence[LoraAdapter] | None = None,
) -> Summary:
    status, available = adapter.status, adapter.status.condition(AVAILABLE)
    running = (job["metadata"] for job in jobs if not job_end(job))
    return Summary(
        namespace=adapter.namespace,
        name=adapter.name,
        state=rollout.verdict,
        reason=rollout.reason,
        message=rollout.message,
        available=available is not None and available.status == "True",
        suspended=bool(adapter.spec.suspend),
        base_model=adapter.spec.base_model,
        mode=adapter.spec.mode or "Merged",
        source=public_address(adapter.spec.source.uri),
        pool=status.pool,
        service=status.service,
        pods=status.pods,
        serving=_revision(status.current),
        candidate=_revision(status.candidate),
        steps=_steps(status),
        analysis=analysis_of(status.progress),
        jobs=[
            JobSummary(name=each["name"], since=datetime.fromisoformat(each["creationTimestamp"]))
            for each in running
        ],
        builds=_builds(status),
        replicas=_replicas(adapter, budgets or {}, neighbours),
        notes=_notes(adapter, rollout),
        next=suggestions(adapter, rollout, base),
    )


def _revision(revision: Revision | None) -> RevisionSummary | None:
    if revision is None:
        return None
    return RevisionSummary(
        id=revision.id,
        source=public_address(revision.resolved),
        digest=revision.recipe.adapter,
        models=[each.model for each in revision.builds if each.model],
        since=revision.serving_since,
    )


def _steps(status: AdapterStatus) -> list[StepSummary]:
    progress = status.progress
    if not (progress and progress.steps):
        return []
    steps = []
    for index, text in enumerate([*map(describe_step, progress.steps), "switch all replicas"]):
        state: StepState = "Passed" if index < progress.passed else "Waiting"
        if index == progress.passed and (status.failure or progress.since):
            state = "Failed" if status.failure else "Current"
        since = progress.since if state == "Current" else None
        steps.append(StepSummary(description=text, state=state, since=since))
    return steps


def analysis_of(progress: Progress | None) -> AnalysisSummary | None:
    """Returns the figures of the analysis under way, or else of the latest one."""
    if not (progress and (measured := progress.measurement)):
        return None
    for number, step in reversed(list(enumerate(progress.steps[: progress.passed + 1], 1))):
        if step.analysis:
            new, old = _figures(measured.new), _figures(measured.old)
            return AnalysisSummary(step=number, new=new, old=old, limits=step.analysis)
    return None


def _figures(traffic: Traffic) -> Figures:
    return Figures(
        requests=traffic.requests,
        failed=traffic.failed,
        error_rate=traffic.error_rate,
        mean_milliseconds=traffic.mean_milliseconds,
    )


def _builds(status: AdapterStatus) -> list[BuildSummary]:
    return [
        BuildSummary(
            revision=revision.id,
            target=build.target,
            state=build.failure.reason if build.failure else "Built",
            size=build.size,
            engine=build.engine,
            task_id=build.task_id,
        )
        for revision in filter(None, (status.candidate, status.current))
        for build in revision.builds
    ]


def _replicas(
    adapter: LoraAdapter,
    budgets: Mapping[str, int | None],
    neighbours: Sequence[LoraAdapter] | None,
) -> list[ReplicaSummary]:
    status = adapter.status
    canaries = (
        {e.pod for e in status.progress.canaries} if status.progress and status.under_way else ()
    )
    failed = {each.pod for each in status.faults}
    others = (each for each in neighbours or () if each.name != adapter.name)
    taken = sum_of(reservations_in(each.status) for each in (adapter, *others)).by_pod
    return [
        ReplicaSummary(
            pod=each.pod,
            # Status says Failed on every pod once a first revision has failed anywhere.
            state="NotLoaded" if each.state == "Failed" and each.pod not in failed else each.state,
            revision=each.revision,
            canary=each.pod in canaries,
            routed=bool(each.routed),
            memory=each.memory,
            peak_memory=each.peak_memory,
            pod_memory=None if neighbours is None else taken[each.pod].peak,
            budget=budgets.get(each.pod),
        )
        for each in status.replicas
    ]


def _notes(adapter: LoraAdapter, rollout: RolloutState) -> list[str]:
    status, newest = adapter.status, adapter.status.candidate or adapter.status.current
    builds = (build for revision in status.history[:1] for build in revision.builds)
    failures = (status.background, status.source_failure, *(build.failure for build in builds))
    notes = [each.message for each in failures if each]
    notes += [f"Pod {fault.pod}: {fault.message}" for fault in status.faults]
    if adapter.spec.replicas and status.service:
        notes.append(f"It is not on every pod, so call it through the Service {status.service}.")
    notes += newest.notes if newest else []
    return [each for each in dict.fromkeys(notes) if each not in rollout.message]
