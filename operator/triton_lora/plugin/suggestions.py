"""Chooses the commands that `status` suggests. Each is offered only where it can help."""

from triton_lora.api.adapter import AdapterStatus, LoraAdapter, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.model import Model
from triton_lora.decide.revision.rejections import rejections_of_candidate
from triton_lora.errors import Refusal
from triton_lora.plugin.rollout_state import RolloutState
from triton_lora.plugin.way_back import base_differences, way_back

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
    *(
        "LoadFailed",
        "ProbeFailed",
        "FlipFailed",
        "NameTaken",
        "ReloadUnsupported",
        "BatchingForced",
    ),
)


class Suggestion(Model):
    command: str
    effect: str


def suggestions(
    adapter: LoraAdapter, rollout: RolloutState, base: BaseModel | None
) -> list[Suggestion]:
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
        spec = way_back(adapter, serving).spec
    except Refusal:
        return False
    has_base_changed = base and base.name == spec.base_model and base_differences(serving, base)
    is_changed = spec.to_json() != adapter.spec.to_json()
    return is_changed and adapter.status.target != serving.id and not has_base_changed
