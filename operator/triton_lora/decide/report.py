"""What an adapter's status says. "Is it serving?" and "is it up to date?" are kept apart."""

from collections.abc import Sequence
from datetime import datetime

from triton_lora.api.adapter import AdapterReplica, AdapterStatus, LoraAdapter, ReplicaState
from triton_lora.api.conditions import AVAILABLE, Condition
from triton_lora.decide.observation import PoolView
from triton_lora.decide.seats import Seat
from triton_lora.decide.state import State, condition
from triton_lora.decide.swap import is_cleared


def rollout_state(
    pool: PoolView, seats: Sequence[Seat], status: AdapterStatus, building: State | None
) -> State:
    """How it stands with the revision that the spec asks for."""
    if status.failure:
        return State.stalled_by(status.failure)
    target = status.candidate or status.current
    assert target, "a resolved spec has a failure, a candidate or a current revision"

    in_service = [seat for seat in seats if seat.replica.in_service]
    behind = [seat for seat in in_service if not seat.serves(target)]
    if in_service and not behind:
        message = f"Revision {target.id} serves on every ready replica."
        if any(build and build.inconclusive for build in (e.build(target) for e in in_service)):
            message += (
                " Its verification is inconclusive: the answers fit, but the adapter's effect is "
                "below the precision's noise."
            )
        if status.source_failure:
            message += f" Its source could not be checked: {status.source_failure.message}"
        return State("ready", "Serving", message)
    for seat in behind:
        if obstacle := seat.obstacle(target):
            return State.stalled_by(obstacle)
    if building:
        return building
    if not in_service:
        message = f"The TritonPool {pool.resource.name} has no ready replica: see its status."
        return State("troubled", "NoReplicas", message)
    for seat in behind:
        if fault := seat.fault(target):
            return State.troubled_by(fault)
    if not any(seat.active for seat in behind):
        problem = behind[0].replica.problem
        reason = problem.reason if problem else "ReplicaUnreachable"
        message = f"Pod {behind[0].pod} gets traffic, but we cannot tell what it serves."
        return State("troubled", reason, f"{message} {problem.message}" if problem else message)
    if is_cleared(seats, target):
        return State("progressing", "Switching", f"Switching the traffic to revision {target.id}.")
    return State("progressing", "Verifying", f"Loading and probing revision {target.id}.")


def availability(adapter: LoraAdapter, seats: Sequence[Seat] | None, now: datetime) -> Condition:
    if seats is None and adapter.status.current:
        message = "Without its pool, what serves cannot be read."
        return condition(adapter, AVAILABLE, "Unknown", "PoolNotFound", message, now)
    active = [seat for seat in seats or () if seat.active]
    lacking = [seat.pod for seat in active if seat.holding.front is None]
    if len(lacking) == len(active):
        message = "No ready replica answers to this name."
        return condition(adapter, AVAILABLE, "False", "NotServing", message, now)
    if lacking:
        message = f"Pod {lacking[0]} gets traffic but does not answer to this name."
        return condition(adapter, AVAILABLE, "False", "PartlyServing", message, now)
    message = "Every ready replica answers to this name."
    return condition(adapter, AVAILABLE, "True", "Serving", message, now)


def replica_statuses(seats: Sequence[Seat], status: AdapterStatus) -> list[AdapterReplica]:
    revisions = [each for each in (status.candidate, *status.history) if each]
    return [
        AdapterReplica(
            pod=seat.pod,
            incarnation=seat.replica.incarnation,
            address=seat.replica.address,
            state=_replica_state(seat, status),
            revision=next((each.id for each in revisions if seat.points_at(each)), None),
        )
        for seat in seats
        if seat.replica.address
    ]


def _replica_state(seat: Seat, status: AdapterStatus) -> ReplicaState:
    needed = status.current or status.candidate
    if not seat.replica.controllable:
        return "Unreachable"
    if seat.holding.front:
        return "Serving"
    if seat.obstacle(needed) or (status.failure and not status.current):
        return "Failed"
    return "Loading" if seat.model(needed) else "AwaitingBuild"
