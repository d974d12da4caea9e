"""Which replicas leave the traffic: for good, or to make room where two copies do not fit."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from triton_lora.api.adapter import Drain, Revision
from triton_lora.api.model import next_whole_second
from triton_lora.decide.capacity.reservations import room_for
from triton_lora.decide.observation import AdapterObservation
from triton_lora.decide.pods import AdapterPod, with_role
from triton_lora.decide.rollout.policy import Policy

Wanted = Mapping[str, Revision | None]
"""What each pod should serve."""


def plan_drains(
    seen: AdapterObservation,
    pods: Sequence[AdapterPod],
    wanted: Wanted,
    policy: Policy,
    now: datetime,
) -> list[Drain]:
    active = with_role(pods, "active")

    def is_covered(pod: AdapterPod) -> bool:
        return policy.allow_downtime if len(active) == 1 else has_cover(pod, pods)

    def is_needed_back(pod: AdapterPod) -> bool:
        could_serve = pod.placed and pod.models.answers and pod.replica.controllable
        return could_serve and not is_covered(pod)

    under_way = (
        e for e in pods if e.role != "unchosen" and e.drain and not _is_back(e, wanted[e.name])
    )
    replacing = [pod for pod in under_way if not is_needed_back(pod)]
    for pod in pods:
        if pod.role == "unchosen" or pod.drain or room_for(pod, wanted[pod.name]) != "instead":
            continue
        has_turn = not replacing and (pod.placed or not seen.others.unreadies)
        # Draining a pod without traffic costs nothing, and the others may be waiting for it.
        if pod.role == "standby" or (pod.role == "active" and has_turn and is_covered(pod)):
            replacing.append(pod)

    is_replaced = bool(active) and all(pod.models.answers for pod in active)
    leaving = [e for e in pods if is_replaced and e.role == "unchosen" and e.models.alias]
    return [
        Drain(pod=pod.name, out_since=_out_since(seen, pod, now))
        for pod in sorted(replacing + leaving, key=lambda each: each.name)
    ]


def has_cover(pod: AdapterPod, pods: Sequence[AdapterPod]) -> bool:
    """Whether another replica can take this one's requests meanwhile."""
    others = (
        e for e in pods if e.role == "active" and e is not pod and e.models.answers and not e.drain
    )
    return any(each.placed or each.replica.pod_ready for each in others)


def is_quiet(pod: AdapterPod, policy: Policy, now: datetime) -> bool:
    """Whether requests have stopped. Open connections outlast an endpoint, so we count them."""
    if pod.drain is None or (out_since := pod.drain.out_since) is None:
        return False
    models = pod.models
    last_call = max(out_since, models.called_at or out_since)
    stood_still = models.read_at and models.read_at >= last_call + policy.drain_quiet_period
    return bool(stood_still) or now >= out_since + policy.drain_timeout


def _is_back(pod: AdapterPod, wanted: Revision | None) -> bool:
    is_ready = pod.replica.pod_ready and pod.replica.admitted
    return wanted is None or (pod.serves(wanted) and (pod.placed or is_ready))


def _out_since(seen: AdapterObservation, pod: AdapterPod, now: datetime) -> datetime | None:
    # We write the EndpointSlice before status. The pool's Service follows the pod's readiness.
    is_out = seen.service_problem is None if pod.placed else not pod.replica.in_service
    return ((pod.drain and pod.drain.out_since) or next_whole_second(now)) if is_out else None
