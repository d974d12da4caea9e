"""Which revision each replica should serve, and the next action towards that."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta

from triton_lora.api.adapter import AdapterStatus, Revision
from triton_lora.decide.actions import MakeUnready, ReplicaAction, Stage, Switch, Unload, Withdraw
from triton_lora.decide.capacity.reservations import fit_together, is_cramped, may_load, room_for
from triton_lora.decide.pods import AdapterPod
from triton_lora.decide.rollout.drains import Wanted, has_cover, is_quiet
from triton_lora.decide.rollout.policy import Policy
from triton_lora.identity.names import READINESS_MODEL

# A request enters the alias just before its target, so give those time to arrive.
UNLOAD_GRACE = timedelta(seconds=5)
# No event tells that requests have stopped.
_DRAIN_POLL = timedelta(seconds=1)


def is_cleared(pods: Sequence[AdapterPod], candidate: Revision) -> bool:
    """Whether every pod with room for the candidate has verified it, so that any may switch."""
    roomy = (
        e
        for e in pods
        if e.role == "active" and not e.drain and room_for(e, candidate) != "instead"
    )
    return all(pod.has_staged(candidate) for pod in roomy)


def assign(pods: Sequence[AdapterPod], status: AdapterStatus, due_pods: Collection[str]) -> Wanted:
    candidate, current = status.under_way, status.current
    cleared = candidate and is_cleared([e for e in pods if e.name in due_pods], candidate)

    def wanted(pod: AdapterPod) -> Revision | None:
        # An empty pod with room for one revision would only have to unload the old one again.
        skips_old = pod.models.alias is None and not fit_together(pod, current, candidate)
        is_due = (
            pod.name in due_pods and pod.role == "active" and (cleared or pod.drain or skips_old)
        )
        # A canary stays one when its revision is rebuilt under another model's name.
        rebuilt = pod.model(candidate)
        is_canary = rebuilt and pod.models.alias_revision == rebuilt.revision.id
        if pod.points_at(candidate) or is_canary or is_due:
            return candidate
        # A pod that is leaving loads nothing more, but must not answer with a rejected revision.
        model, models = pod.model(current), pod.models
        is_at_hand = models.alias and model and model.name in models.loaded
        return current if pod.role != "unchosen" or is_at_hand else None

    return {pod.name: wanted(pod) for pod in pods}


def next_actions(
    pods: Sequence[AdapterPod],
    status: AdapterStatus,
    due_pods: Collection[str],
    wanted: Wanted,
    policy: Policy,
    now: datetime,
) -> Iterator[ReplicaAction]:
    draining = {each.pod for each in status.drains}
    in_step = [pod for pod in pods if pod.name in due_pods]
    for pod in pods:
        if (
            not pod.replica.controllable
            or pod.replica.filling
            or pod.models.alias_state == "foreign"
        ):
            continue
        own = wanted[pod.name]
        action: ReplicaAction | None
        action = _drain_action(pod, pods, own, policy, now) if pod.name in draining else None
        if action := action or (
            _load_or_switch(pod, own, now) if own else _withdrawal(pod, status)
        ):
            yield action
            continue
        coming = status.under_way if pod.name in due_pods else None
        peers = [pod] if policy.load_all_at_once else in_step
        if coming and coming is not own and (action := _preload(pod, peers, coming, now)):
            yield action
        yield from _retiring(pod, status, _kept(pod, status, own, coming, policy, now), own, now)


def wake_times(
    pods: Sequence[AdapterPod], status: AdapterStatus, policy: Policy, now: datetime
) -> Iterator[datetime]:
    yield from (fault.retry_at for fault in status.faults if fault.retry_at)
    # Both times only allow an unload. Any later load causes a reconcile of its own.
    spare = [e.models for e in pods if e.models.loaded - {e.models.alias}]
    yield from (each.switched_at + UNLOAD_GRACE for each in spare if each.switched_at)
    if spare and status.current and status.current.serving_since:
        yield status.current.serving_since + policy.rollback_window
    if any(drain.out_since for drain in status.drains):
        yield now + _DRAIN_POLL


def _drain_action(
    pod: AdapterPod,
    pods: Sequence[AdapterPod],
    wanted: Revision | None,
    policy: Policy,
    now: datetime,
) -> MakeUnready | Withdraw | None:
    models = pod.models
    if pod.drain is None or models.alias is None or models.switching_to:
        return None
    if pod.role != "unchosen" and room_for(pod, wanted) != "instead":
        return None
    if (
        pod.role != "unchosen"
        and (pod.placed or pod.replica.in_service)
        and not has_cover(pod, pods)
    ):
        # Requests would never stop, and an unready pod would take every other adapter down too.
        is_alone = not any(each.role == "active" and each is not pod for each in pods)
        return Withdraw(pod.name, models.alias) if is_alone and policy.allow_downtime else None
    if not pod.placed and pod.replica.admitted:
        return None if READINESS_MODEL in models.busy else MakeUnready(pod.name, READINESS_MODEL)
    is_out = pod.placed or not pod.replica.pod_ready
    may_go = is_out and models.alias not in models.busy and is_quiet(pod, policy, now)
    return Withdraw(pod.name, models.alias) if may_go else None


def _load_or_switch(pod: AdapterPod, wanted: Revision, now: datetime) -> ReplicaAction | None:
    model = pod.model(wanted)
    if model is None or not pod.may_try(wanted, now):
        return None
    match pod.state(wanted):
        case "verified":
            return Switch(pod.name, model, pod.can_go_back_to(wanted))
        case "unverified" if may_load(pod, wanted):
            return Stage(pod.name, model)
    return None


def _withdrawal(pod: AdapterPod, status: AdapterStatus) -> Withdraw | None:
    rejected = pod.model(status.candidate) if status.failure and not status.current else None
    if rejected and pod.models.alias == rejected.name and not pod.models.switching_to:
        return Withdraw(pod.name, rejected.name)
    return None


def _preload(
    pod: AdapterPod, pods: Sequence[AdapterPod], candidate: Revision, now: datetime
) -> Stage | None:
    model = pod.model(candidate)
    if model is None or pod.role != "active" or pod.has_staged(candidate):
        return None
    if model.name in pod.models.busy or not pod.may_try(candidate, now):
        return None
    if not may_load(pod, candidate):
        return None
    # One replica goes first, so that a model that crashes Triton cannot crash them all.
    alike = (each for each in pods if each.role == "active" and each.model(candidate) == model)
    peers = [each for each in alike if each is pod or room_for(each, candidate) == "now"]
    proven = any(each.has_staged(candidate) for each in peers)
    tried = (e for e in peers if model.name in e.models.busy or e.fault(candidate))
    if proven or model.name in pod.models.loaded or pod is next(tried, peers[0]):
        return Stage(pod.name, model)
    return None


def _kept(
    pod: AdapterPod,
    status: AdapterStatus,
    wanted: Revision | None,
    coming: Revision | None,
    policy: Policy,
    now: datetime,
) -> list[Revision | None]:
    """Returns the revisions that stay loaded besides the one that serves."""
    current = status.current
    if pod.role == "unchosen":
        return [wanted]
    if is_cramped(pod, wanted) or is_cramped(pod, coming):
        return [wanted, coming]
    kept = [current, status.under_way]
    since = current and current.serving_since
    is_short = pod.others.short or pod.is_out_of_memory
    if current and since and now < since + policy.rollback_window and not is_short:
        kept.append(next((each for each in status.history if each.id != current.id), None))
    return kept


def _retiring(
    pod: AdapterPod,
    status: AdapterStatus,
    kept: Sequence[Revision | None],
    wanted: Revision | None,
    now: datetime,
) -> Iterator[ReplicaAction]:
    """Unloads the models that are not kept. After a restart it first switches once, to be sure."""
    models = pod.models
    needed = {model.name for revision in kept if (model := pod.model(revision))}
    spare = models.loaded - needed - models.busy - {models.alias}
    if not spare or models.switching_to or models.alias_state == "overdue":
        return
    if models.switched_at and now < models.switched_at + UNLOAD_GRACE:
        return
    if models.alias and models.alias_state == "unknown":
        # A switch from before the operator's restart could still land, on an unloaded model. Triton
        # makes reloads in order, so one switch of our own rules that out.
        served = next((e for e in (wanted, *status.history) if pod.points_at(e)), None)
        if served is not wanted and not is_cramped(pod, wanted):
            return
        if model := pod.model(served):
            if pod.may_try(served, now):
                yield Switch(pod.name, model)
            return
        if wanted is None:
            return
    yield from (Unload(pod.name, name) for name in sorted(spare))
