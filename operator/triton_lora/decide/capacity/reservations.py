"""Whether a revision fits into a pod's memory budget, and what the adapter reserves there."""

from collections.abc import Sequence
from datetime import datetime

from triton_lora.api.adapter import AdapterStatus, Revision
from triton_lora.api.memory import format_size
from triton_lora.decide.capacity.demand import Demand, Room
from triton_lora.decide.observation import Reservation
from triton_lora.decide.pods import AdapterPod, with_role
from triton_lora.decide.rollout.faults import is_for_memory
from triton_lora.decide.state import State
from triton_lora.identity.names import adapter_of


def need(pod: AdapterPod, revision: Revision | None) -> int:
    engine = pod.shared_engine(revision)
    shared = pod.memory[engine] if engine and engine not in pod.others.engines else 0
    return shared + _own_need(pod, revision)


def _own_need(pod: AdapterPod, revision: Revision | None) -> int:
    model = pod.model(revision)
    return pod.memory[model.name] if model else 0


def demand_of(pod: AdapterPod, revision: Revision | None) -> Demand | None:
    """Returns None where the revision fits whatever other adapters reserve."""
    if (budget := pod.replica.budget) is None or not _lacks(pod, revision):
        return None
    own, engine = _own_need(pod, revision), pod.shared_engine(revision)
    shared, serving = pod.memory[engine] if engine else 0, _size(pod, pod.models.alias)
    return Demand(pod.name, budget, own, engine, shared, serving, pod.engines)


def room_for(pod: AdapterPod, revision: Revision | None) -> Room:
    demand, others = demand_of(pod, revision), pod.others
    return demand.room(others.steady, others.peak, others.engines) if demand else "now"


def gated_pods(pods: Sequence[AdapterPod]) -> list[AdapterPod]:
    """Returns the pods that must all have room before any loads a candidate."""
    # A pod that another adapter's drain has made unready must have room too.
    away = [pod for pod in with_role(pods, "standby", "silent") if pod.models.alias]
    return with_role(pods, "active") + away


def fit_together(pod: AdapterPod, one: Revision | None, other: Revision | None) -> bool:
    budget = pod.replica.budget
    sizes = {model.name: need(pod, e) for e in (one, other) if (model := pod.model(e))}
    return budget is None or pod.others.steady + sum(sizes.values()) <= budget


def is_cramped(pod: AdapterPod, revision: Revision | None) -> bool:
    """Whether the revision does not fit beside everything that is loaded now."""
    budget, total = pod.replica.budget, pod.others.peak + _held(pod) + need(pod, revision)
    takes_room = _lacks(pod, revision) and not _is_free(pod, revision)
    return budget is not None and takes_room and total > budget


def may_load(pod: AdapterPod, revision: Revision) -> bool:
    """Whether status already reserves the memory, so that a restart cannot give it away."""
    if pod.replica.budget is None or not _lacks(pod, revision):
        return True
    engine = pod.shared_engine(revision)
    if engine and not (pod.report and engine in (pod.report.engines or {})):
        return False
    reserved, own = (pod.report and pod.report.peak_memory) or 0, _own_need(pod, revision)
    is_reserved = reserved >= _held(pod) + own or bool(engine and not own)
    return is_reserved and not is_cramped(pod, revision)


def reserve(
    pods: Sequence[AdapterPod], status: AdapterStatus, is_open: bool
) -> dict[str, Reservation]:
    """Returns reservations by pod. A rollout gets all pods or none, so two cannot deadlock."""
    candidate, fits = (
        status.under_way,
        [room_for(e, status.under_way) for e in pods if e.role == "active"],
    )
    is_hopeless = "never" in fits
    reservations = {}
    for pod in pods:
        held = _held(pod)
        steady = 0 if pod.drain and pod.role == "unchosen" else _size(pod, pod.models.alias)
        peak, short, engines = held, False, dict(pod.engines)
        coming = [status.current] if pod.role != "unchosen" else []
        if pod.role == "active" and not is_hopeless:
            short = room_for(pod, candidate) == "later"
            if is_open:
                coming.append(candidate)
            elif status.current is None:
                steady = max(steady, _own_need(pod, candidate))
        for revision in coming:
            how, size = room_for(pod, revision), _own_need(pod, revision)
            short |= how == "later"
            if (engine := pod.shared_engine(revision)) and how in ("now", "instead"):
                engines[engine] = pod.memory[engine]
            steady = max(steady, size if how != "never" else 0)
            if how == "instead":
                peak = max(peak, size)
            elif how == "now" and _lacks(pod, revision):
                beside = _size(pod, pod.models.alias) if is_cramped(pod, revision) else held
                peak = max(peak, beside + size)
        short |= pod.role != "unchosen" and any(
            fault and is_for_memory(fault) for fault in map(pod.fault, (candidate, status.current))
        )
        if steady or peak or short or engines:
            reservations[pod.name] = Reservation(steady, peak, short, engines)
    return reservations


def shortage(pods: Sequence[AdapterPod], revision: Revision) -> State | None:
    """Why the revision cannot be loaded on all of these yet."""
    if full := [pod for pod in pods if room_for(pod, revision) == "never"]:
        pod = max(full, key=lambda each: (each.replica.budget or 0) - each.others.steady)
        message = (
            f"{figures(pod, revision)} Add a pod, put adapters on fewer pods with spec.replicas, "
            "or raise the TritonPool's memoryBudgets."
        )
        return State("stalled", "NoRoom", message)
    for pod in pods:
        if room_for(pod, revision) == "later":
            message = f"Waiting for other adapters' rollouts to free memory on pod {pod.name}."
            return State("progressing", "WaitingForRoom", message)
    return None


def exhaustion(
    pods: Sequence[AdapterPod], revision: Revision | None, now: datetime
) -> State | None:
    """Returns a stall if a pod has run out of memory and it is too early to try again."""
    for pod in pods:
        fault = pod.fault(revision)
        if (
            pod.role == "active"
            and fault
            and is_for_memory(fault)
            and not pod.may_try(revision, now)
        ):
            return State.stalled_by(fault)
    return None


def figures(pod: AdapterPod, revision: Revision) -> str:
    budget, size, taken = pod.replica.budget or 0, need(pod, revision), pod.others.steady
    return (
        f"Revision {revision.id} needs {format_size(size)}. Pod {pod.name} has a budget of "
        f"{format_size(budget)}, of which other adapters take {format_size(taken)}."
    )


def _lacks(pod: AdapterPod, revision: Revision | None) -> bool:
    model, models = pod.model(revision), pod.models
    return model is not None and model.name not in {models.alias, *models.loaded, *models.busy}


def _is_free(pod: AdapterPod, revision: Revision | None) -> bool:
    """Whether this is a runtime adapter that needs only an engine which is loaded or reserved."""
    return pod.shared_engine(revision) in pod.others.engines and not _own_need(pod, revision)


def _held(pod: AdapterPod) -> int:
    names = pod.models.loaded | pod.models.busy
    return sum(_size(pod, name) for name in names if adapter_of(name) != name)


def _size(pod: AdapterPod, model: str | None) -> int:
    if model is None:
        return 0
    # A model that status does not know is likely the size of the others.
    return pod.memory.get(model, max(pod.memory.values(), default=0))
