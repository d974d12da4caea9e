"""The summary of one adapter, as `status -o json` prints it."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Literal, Self

from triton_lora.api.adapter import AdapterStatus, Engine, LoraAdapter, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import AVAILABLE
from triton_lora.api.model import Json, Model, Time
from triton_lora.api.recipe import Target
from triton_lora.api.rollout import Analysis, Progress
from triton_lora.decide.build.job_status import job_end
from triton_lora.decide.capacity.memory import reservations_in, sum_of
from triton_lora.decide.revision.rejections import rejections_of_candidate
from triton_lora.errors import Refusal
from triton_lora.plugin.rollback import base_differences, rollback_spec
from triton_lora.plugin.rollout_state import RolloutState, Verdict
from triton_lora.plugin.text import describe_step, public_address

StepState = Literal["Passed", "Current", "Failed", "Waiting"]
_JOB_REASONS = ("Inspecting", "Exporting", "Building", "WaitingForBase")
_POOL_REASONS = (
    "NoReplicas",
    "PoolNotFound",
    "ReplicaUnreachable",
    "StoreUnreachable",
    "LoadFailed",
    "ReloadUnsupported",
    "SidecarMisconfigured",
    "SidecarNeeded",
    "SidecarRejected",
    "SidecarUnreachable",
)


# Reasons, or their prefixes, whose cause can go away with no change to the spec. Any other refusal
# would come again.
_SOURCE_REASONS = (
    "SourceNotFound",
    "SourceDenied",
    "SourceUnreachable",
    "SourceChanged",
    "SourceIncomplete",
)
_OUTSIDE_REASONS = (
    *("Store", "Credentials", "Sidecar", "Pull", "RepositoryFull", "ArtifactMissing"),
    *("Job", "Evicted", "Interrupted", "OutOfMemory", "DeadlineExceeded", "StorageFailed"),
    *("UnusableExport", "NoGpu", "BuilderTooOld", "InternalError", "TritonError"),
    *("LoadFailed", "ProbeFailed", "FlipFailed"),
    *("NameTaken", "ReloadUnsupported", "BatchingForced"),
)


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


class Figures(Model, from_attributes=True):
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
    is_shared: bool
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


class Suggestion(Model):
    command: str
    effect: str


class Summary(Model):
    namespace: str
    name: str
    state: Verdict
    reason: str
    message: str
    available: bool
    stale: str | None = None
    """Why all the rest may be out of date."""
    suspended: bool
    base_model: str
    mode: str = "Merged"
    source: str
    stack: list[str]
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

    def as_stale(self, cause: str) -> Self:
        return self.replace(available=False, stale=f"{cause} This status may be out of date.")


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
        stack=[f"{public_address(e.source.uri)} at {e.scale:g}" for e in adapter.spec.stack or ()],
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
        next=_suggestions(adapter, rollout, base),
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
            new, old = map(Figures.model_validate, (measured.new, measured.old))
            return AnalysisSummary(step=number, new=new, old=old, limits=step.analysis)
    return None


def _builds(status: AdapterStatus) -> list[BuildSummary]:
    return [
        BuildSummary(
            revision=revision.id,
            target=build.target,
            state=build.failure.reason if build.failure else "Built",
            size=build.size,
            engine=build.engine,
            is_shared=revision.recipe.mode is not None,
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


def _suggestions(
    adapter: LoraAdapter, rollout: RolloutState, base: BaseModel | None
) -> list[Suggestion]:
    """Chooses the commands to suggest. Each is offered only where it can help."""
    status, name, options = adapter.status, adapter.name, list[tuple[str, str]]()
    is_stalled, step = rollout.verdict == "Stalled", status.progress and status.progress.step
    if rollout.verdict in ("Pending", "Deleting"):
        return [Suggestion(command="doctor", effect="if this lasts, see whether the operator runs")]
    if adapter.spec.suspend:
        options.append((f"resume {name}", "let rollouts go on"))
    elif status.under_way and step and step.replicas is None and not is_stalled:
        options.append((f"promote {name}", "pass this step"))
        options.append((f"promote {name} --full", "skip all steps"))
    builds = status.candidate.builds if status.candidate else []
    job_failed = status.failure and (not status.candidate or any(e.failure for e in builds))
    if job_failed or rollout.reason == "BaseModelStalled":
        options.append((f"logs {name}", "read the Job's log"))
    elif rollout.reason in _JOB_REASONS:
        options.append((f"logs {name} -f", "follow the Job's log"))
    if rollout.reason in _POOL_REASONS:
        options.append(("doctor", "check the pool"))
    if status.under_way and status.current:
        options.append((f"abort {name}", f"put every replica back on {status.current.id}"))
    if not adapter.spec.suspend and (effect := _effect_of_retry(status)):
        options.append((f"retry {name}", effect))
    if is_stalled and status.current and _undo_helps(adapter, status.current, base):
        options.append((f"undo {name}", f"point the spec back at {status.current.id}"))
    return [Suggestion(command=command, effect=effect) for command, effect in options]


def _effect_of_retry(status: AdapterStatus) -> str | None:
    reason = status.failure.reason if status.failure else ""
    if status.failure and rejections_of_candidate(status):
        return "roll it out again"
    if reason in _SOURCE_REASONS:
        return "once the source can be read, fetch it again"
    return "once the cause is gone, try again" if reason.startswith(_OUTSIDE_REASONS) else None


def _undo_helps(adapter: LoraAdapter, serving: Revision, base: BaseModel | None) -> bool:
    """Whether `undo` would change the spec, and that would lead to the revision that serves."""
    try:
        spec = rollback_spec(adapter, serving).spec
    except Refusal:
        return False
    has_base_changed = base and base.name == spec.base_model and base_differences(serving, base)
    is_changed = spec.to_json() != adapter.spec.to_json()
    return is_changed and adapter.status.target != serving.id and not has_base_changed
