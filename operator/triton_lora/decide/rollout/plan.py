"""Plans a rollout on the replicas: place, advance the steps, drain, switch and route."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from triton_lora.api.adapter import AdapterStatus
from triton_lora.decide.actions import ReplicaAction
from triton_lora.decide.capacity.placement import place, shortfall
from triton_lora.decide.capacity.reservations import exhaustion, reserve, room_for, shortage
from triton_lora.decide.observation import AdapterObservation, PoolView, ReplicaView, Reservations
from triton_lora.decide.pods import AdapterPod, adapter_pods, with_role
from triton_lora.decide.revision.commands import Promotion
from triton_lora.decide.rollout.drains import Wanted, plan_drains
from triton_lora.decide.rollout.gates import closed_gate
from triton_lora.decide.rollout.policy import policy_of
from triton_lora.decide.rollout.routes import routes_of
from triton_lora.decide.rollout.steps import Advance, advance
from triton_lora.decide.rollout.switch import assign, next_actions, wake_times
from triton_lora.decide.state import State


@dataclass(frozen=True)
class Plan:
    status: AdapterStatus
    pods: Sequence[AdapterPod]
    wanted: Wanted
    actions: tuple[ReplicaAction, ...]
    routes: Sequence[ReplicaView]
    reservations: Reservations
    wake_times: tuple[datetime | None, ...]
    waiting: State | None
    """The gate, pause or analysis that the candidate is at."""
    shortfall: State | None
    new_pod_shortage: State | None


def roll_out(
    seen: AdapterObservation,
    pool: PoolView,
    status: AdapterStatus,
    promotion: Promotion | None,
    now: datetime,
) -> Plan:
    adapter, policy = seen.adapter, policy_of(seen.adapter, seen.base)
    pods = adapter_pods(seen, pool, status)
    if (placement := place(adapter, pods, status)) != status.placement:
        status = status.replace(placement=placement)
        pods = adapter_pods(seen, pool, status)

    gate = closed_gate(pods, status, policy, seen.others)
    gate = gate or exhaustion(pods, status.under_way, now)
    active = with_role(pods, "active")
    is_built = bool(active) and all(pod.model(status.under_way) for pod in active)
    is_open = is_built and gate is None and not adapter.spec.suspend
    if adapter.spec.suspend:
        advanced = Advance(status)
    else:
        advanced = advance(pods, status, policy, promotion, is_open, now)

    wanted = assign(pods, advanced.status, advanced.due_pods)
    drains = plan_drains(seen, pods, wanted, policy, now)
    status = advanced.status.replace(drains=drains)
    lacking = shortfall(adapter.spec.replicas, pods, status)
    is_stuck = any(e.is_out_of_memory or room_for(e, wanted[e.name]) != "now" for e in pods)
    reservations = Reservations(
        reserve(pods, status, is_open),
        waiting=bool(gate or lacking or is_stuck),
        unreadies=bool(drains) and placement is None,
    )
    new_pods = [pod for pod in pods if pod.role == "standby"]
    return Plan(
        status=status,
        pods=pods,
        wanted=wanted,
        actions=tuple(next_actions(pods, status, advanced.due_pods, wanted, policy, now)),
        routes=routes_of(pods, status, wanted),
        reservations=reservations,
        wake_times=(advanced.wake_at, *wake_times(pods, status, policy, now)),
        waiting=advanced.waiting or (gate if status.under_way else None),
        shortfall=lacking,
        new_pod_shortage=shortage(new_pods, status.current) if status.current else None,
    )
