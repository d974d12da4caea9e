"""Plans a rollout on the replicas: place, advance the steps, drain, switch and route."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from triton_lora.api.adapter import AdapterStatus, Revision
from triton_lora.backends.registry import rules_of
from triton_lora.decide.actions import ReplicaAction
from triton_lora.decide.capacity.placement import is_flawless, place, shortfall
from triton_lora.decide.capacity.reservations import (
    exhaustion,
    figures,
    gated_pods,
    reserve,
    room_for,
    shortage,
)
from triton_lora.decide.capacity.waiting import wait_of
from triton_lora.decide.observation import AdapterObservation, PoolView, ReplicaView, Reservations
from triton_lora.decide.pods import AdapterPod, adapter_pods, with_role
from triton_lora.decide.revision.commands import Promotion
from triton_lora.decide.rollout.drains import Wanted, plan_drains
from triton_lora.decide.rollout.policy import Policy, policy_of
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
    own_pods: frozenset[str] | None
    """The only pods whose state can change the plan, or None if any can."""


def roll_out(
    seen: AdapterObservation,
    pool: PoolView,
    status: AdapterStatus,
    promotion: Promotion | None,
    now: datetime,
) -> Plan:
    adapter, policy = seen.adapter, policy_of(seen.adapter, seen.base)
    staying = _pods_if_staying(seen, pool, status)
    pods = staying or adapter_pods(seen, pool, status)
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
        waiting=wait_of(pods, status, seen.others) if gate or lacking or is_stuck else None,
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
        own_pods=frozenset({*placement, *seen.loaded_models}) if staying and placement else None,
    )


def _pods_if_staying(
    seen: AdapterObservation, pool: PoolView, status: AdapterStatus
) -> list[AdapterPod] | None:
    """Returns the few pods that matter to a placed adapter which has no cause to move."""
    placement = status.placement
    is_calm = status.current and not (status.candidate or status.faults or status.drains)
    if not (placement and is_calm and len(placement) == seen.adapter.spec.replicas):
        return None
    # One pod of each target too, since status keeps the memory of every target's model.
    samples = {id(each.target): each.pod for each in pool.replicas}.values()
    names = {*placement, *seen.loaded_models, *samples}
    pods = adapter_pods(
        seen, replace(pool, replicas=[e for e in pool.replicas if e.pod in names]), status
    )
    chosen = (pod for pod in pods if pod.name in placement)
    staying = sum(is_flawless(e, status) and room_for(e, status.current) == "now" for e in chosen)
    return pods if staying == len(placement) else None


def closed_gate(
    pods: Sequence[AdapterPod], status: AdapterStatus, policy: Policy, others: Reservations
) -> State | None:
    """Returns what the candidate waits for before any replica loads it."""
    candidate, active = status.under_way, with_role(pods, "active")
    if candidate is None:
        return None
    guarded = not (policy.allow_interface_change or status.is_going_back)
    if guarded and status.current and (change := interface_change(status.current, candidate)):
        message = (
            f"Revision {candidate.id} would break clients: {change}. If they are ready for that, "
            "set rollout.allowInterfaceChange."
        )
        return State("stalled", "InterfaceChanged", message)
    if lack := shortage(gated_pods(pods), candidate):
        return lack
    if not any(room_for(pod, candidate) == "instead" for pod in active):
        return None
    if others.unreadies and status.placement is None and not status.drains:
        message = (
            "Waiting for another adapter's rollout, since only one pod turns unready at a time."
        )
        return State("progressing", "WaitingForRoom", message)
    if len(active) == 1 and not policy.allow_downtime:
        message = (
            f"The only replica has no room for two copies. {figures(active[0], candidate)} Add a "
            "replica, or set rollout.allowDowntime to unload the old revision first."
        )
        return State("stalled", "DowntimeNeeded", message)
    return None


def interface_change(old: Revision, new: Revision) -> str | None:
    before, after = (next((b.tensors for b in e.builds if b.tensors), None) for e in (old, new))
    changes = []
    if before and after:
        changes += [f"it drops {each}" for each in before if each not in after]
        added = [each for each in after if each not in before]
        # A further output breaks no client, but a further input does.
        if changes or any(each.startswith("input ") for each in added):
            changes += [f"it adds {each}" for each in added]
    was, now = (next((b.labels for b in e.builds if b.labels), None) for e in (old, new))
    if was and now and was != now:
        changes.append(f"its labels are {now} in place of {was}")
    largest = new.recipe.engine.max_batch_size
    if (
        not rules_of(new.recipe.engine.backend).generates_text
        and largest < old.recipe.engine.max_batch_size
    ):
        changes.append(f"it takes batches of at most {largest}")
    return "; ".join(changes) or None
