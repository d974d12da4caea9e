"""The retry budget of actions that fail on a replica. It is in status, to survive a restart."""

from datetime import datetime, timedelta

from triton_lora.api.adapter import RESERVED_PREFIX, AdapterStatus, Fault
from triton_lora.api.conditions import Failure
from triton_lora.decide.actions import Stage, Switch, model_name
from triton_lora.decide.observation import ActionResult, AdapterObservation, PoolView, ReplicaView
from triton_lora.identity.names import ENGINE_PREFIX

# Tries at 0, 2, 6 and 14 s: enough for a blip, and quick to report a wrong --model-repository.
ATTEMPTS = 4
_LONGEST_PAUSE = timedelta(seconds=60)
_STORE_PAUSE = timedelta(seconds=5)
GPU_OUT_OF_MEMORY = "GpuOutOfMemory"
# A process that we cannot see, such as a build, may have held the memory: try after 5, 10 and 20
# minutes. No more often, since a failed TensorRT load leaks.
_MEMORY_PAUSE = timedelta(minutes=5)


def is_spent(fault: Fault) -> bool:
    return fault.retry_at is None or fault.attempts >= ATTEMPTS or is_for_memory(fault)


def is_for_memory(failure: Failure) -> bool:
    """Whether a load ran out of memory. That makes a rollout wait, and does not end it."""
    return failure.reason == GPU_OUT_OF_MEMORY


def record_results(
    seen: AdapterObservation, pool: PoolView, status: AdapterStatus, now: datetime
) -> AdapterStatus:
    faults = {(fault.pod, fault.model): fault for fault in status.faults}
    for result in filter(_counts, seen.results):
        pod, model = result.action.pod, model_name(result.action)
        borrower = _borrower(result, status)
        if borrower and (status.under_way is None or borrower != status.under_way.id):
            continue
        before = faults.pop((pod, model), None)
        if fault := _fault(result, before, now):
            if borrower and is_spent(fault) and not is_for_memory(fault):
                status = status.replace(failure=result.failure)
            else:
                faults[pod, model] = fault

    models = {build.model for revision in status.revisions for build in revision.builds}
    replicas = {replica.pod: replica for replica in pool.replicas}
    kept = []
    for fault in faults.values():
        if (replica := replicas.get(fault.pod)) is None or fault.model not in models:
            continue
        if is_for_memory(fault):
            kept += _until_room_frees(fault, replica)
        elif fault.incarnation == replica.incarnation:
            kept.append(fault)
        elif fault.retry_at:
            # The count outlives a restart, because our load may be what crashed the server.
            kept.append(fault.replace(incarnation=replica.incarnation, retry_at=now))
    return status.replace(faults=kept)


def _counts(result: ActionResult) -> bool:
    """Only a switch clears a fault, or each new load would renew a failing switch's budget."""
    action = result.action
    return isinstance(action, Switch) or (isinstance(action, Stage) and not result.succeeded)


def _borrower(result: ActionResult, status: AdapterStatus) -> str | None:
    """Returns the revision's id if it failed verification on a model that another one needs.

    Faults are kept by model. Failed samples must not count against the other revision.
    """
    action = result.action
    if not (isinstance(action, Stage) and result.failure):
        return None
    id = action.model.revision.id
    others = [each for each in (status.under_way, status.current) if each and each.id != id]
    is_shared = any(build.model == action.model.name for each in others for build in each.builds)
    return id if is_shared and not (status.current and status.current.id == id) else None


def _until_room_frees(fault: Fault, replica: ReplicaView) -> list[Fault]:
    if fault.incarnation != replica.incarnation:
        return []
    if not replica.controllable:
        return [fault]
    # Trial aliases and the readiness model come and go, and take no GPU memory.
    count = sum(
        name.startswith(ENGINE_PREFIX) or not name.startswith(RESERVED_PREFIX)
        for name in replica.serves
    )
    if count < (fault.loaded_models or 0):
        return []
    return [fault.replace(loaded_models=count)]


def _fault(result: ActionResult, before: Fault | None, now: datetime) -> Fault | None:
    if result.failure is None:
        return None
    attempts = (before.attempts if before else 0) + (result.blame != "store")
    if result.blame == "artifact":
        # Never again on this server: a failed TensorRT load leaks GPU memory.
        retry_at = None
    elif result.blame == "memory":
        retry_at = now + _MEMORY_PAUSE * 2 ** (attempts - 1) if attempts < ATTEMPTS else None
    elif result.blame == "store":
        retry_at = now + _STORE_PAUSE
    else:
        retry_at = now + min(timedelta(seconds=2 ** min(attempts, 6)), _LONGEST_PAUSE)
    return Fault(
        reason=result.failure.reason,
        message=result.failure.message,
        pod=result.action.pod,
        incarnation=result.incarnation,
        model=model_name(result.action),
        attempts=attempts,
        retry_at=retry_at,
    )
