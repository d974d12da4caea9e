"""What an adapter's status says. "Is it serving?" and "is it up to date?" are kept apart."""

from collections.abc import Sequence
from datetime import datetime

from triton_lora.api.adapter import (
    AdapterReplica,
    AdapterStatus,
    LoraAdapter,
    ReplicaState,
    Revision,
)
from triton_lora.api.conditions import AVAILABLE, Condition
from triton_lora.decide.capacity.gpus import SERVING_ON_CPU, serving_on_cpu
from triton_lora.decide.capacity.reservations import room_for, shortage
from triton_lora.decide.observation import AdapterObservation, PoolView, Reservation
from triton_lora.decide.pods import AdapterPod, with_role
from triton_lora.decide.rollout.plan import Plan
from triton_lora.decide.rollout.routes import is_draining, service_name
from triton_lora.decide.state import State, condition, some
from triton_lora.identity.names import READINESS_MODEL


def rollout_state(
    seen: AdapterObservation, pool: PoolView, plan: Plan, building: State | None
) -> State:
    """Returns how far the revision that the spec asks for has come."""
    status = plan.status
    if status.failure:
        return State.stalled_by(status.failure)
    target = status.candidate or status.current
    assert target, "a resolved spec has a failure, a candidate or a current revision"
    if plan.waiting:
        return plan.waiting

    expected = with_role(plan.pods, "active", "silent")
    behind = [pod for pod in expected if not pod.serves(target)]
    if expected and not behind and not (plan.shortfall and building):
        if seen.service_problem and status.placement is not None:
            return State.stalled_by(seen.service_problem)
        if on_cpu := [pod.name for pod in expected if pod.replica.on_cpu]:
            return State("stalled", SERVING_ON_CPU, serving_on_cpu(some(on_cpu)))
        return plan.shortfall or _draining(status) or _serving(seen, expected, status, target)
    for pod in behind:
        if obstacle := pod.obstacle(target):
            return State.stalled_by(obstacle)
    if building:
        return building
    if not expected and plan.shortfall and any(each.in_service for each in pool.replicas):
        return plan.shortfall
    if not expected:
        message = f"The TritonPool {pool.resource.name} has no ready replica: see its status."
        return State("troubled", "NoReplicas", message)
    return _catching_up(plan, behind, target)


def _serving(
    seen: AdapterObservation, pods: Sequence[AdapterPod], status: AdapterStatus, revision: Revision
) -> State:
    where = "every ready replica" if status.placement is None else some(status.placement)
    message = f"Revision {revision.id} serves on {where}."
    if problem := seen.service_problem:
        message += f" It has no Service of its own: {problem.message}"
    if any(build and build.inconclusive for build in (e.build(revision) for e in pods)):
        message += (
            " Its verification is inconclusive: the answers fit, but the adapter's effect is "
            "below the precision's noise."
        )
    if status.source_failure:
        message += f" Its source could not be checked: {status.source_failure.message}"
    return State("ready", "Serving", message)


def _draining(status: AdapterStatus) -> State | None:
    if not status.drains:
        return None
    names = some([each.pod for each in status.drains])
    message = f"Pod {names} leaves the traffic, and unloads once its requests have stopped."
    if status.placement is None and not all(each.out_since for each in status.drains):
        message += f" For that, its readiness probe must ask for the model {READINESS_MODEL}."
    return State("progressing", "Draining", message)


def _catching_up(plan: Plan, behind: Sequence[AdapterPod], target: Revision) -> State:
    for pod in behind:
        if fault := pod.fault(target):
            return State.troubled_by(fault)
    active = [pod for pod in behind if pod.role == "active"]
    if not active:
        problem = behind[0].replica.problem
        reason = problem.reason if problem else "ReplicaUnreachable"
        message = f"Pod {behind[0].name} gets traffic, but we cannot tell what it serves."
        return State("troubled", reason, f"{message} {problem.message}" if problem else message)
    if state := shortage(active, target) or _draining(plan.status):
        return state
    # Refilling an empty replica is no switch, or every adapter would report one after a restart.
    moving = (pod for pod in active if plan.status.candidate or pod.models.alias)
    if any(plan.wanted[pod.name] is target and pod.has_staged(target) for pod in moving):
        return State("progressing", "Switching", f"Switching the traffic to revision {target.id}.")
    return State("progressing", "Verifying", f"Loading and probing revision {target.id}.")


def without_pool(adapter: LoraAdapter, now: datetime) -> Condition:
    if adapter.status.current:
        message = "Without its pool, what serves cannot be read."
        return condition(adapter, AVAILABLE, "Unknown", "PoolNotFound", message, now)
    return _not_serving(adapter, now)


def availability(adapter: LoraAdapter, plan: Plan, now: datetime) -> Condition:
    routed = {replica.pod for replica in plan.routes}
    # A placed adapter's Service leads only to the replicas that have it.
    called = [
        pod
        for pod in plan.pods
        if pod.replica.controllable
        and (pod.name in routed if pod.placed else pod.replica.in_service)
    ]
    lacking = [pod.name for pod in called if pod.models.alias is None]
    if len(lacking) == len(called):
        return _not_serving(adapter, now)
    if lacking:
        message = f"Pod {lacking[0]} gets traffic but does not answer to this name."
        return condition(adapter, AVAILABLE, "False", "PartlyServing", message, now)
    message = "Every replica that gets its traffic answers to this name."
    return condition(adapter, AVAILABLE, "True", "Serving", message, now)


def _not_serving(adapter: LoraAdapter, now: datetime) -> Condition:
    message = "No ready replica answers to this name."
    return condition(adapter, AVAILABLE, "False", "NotServing", message, now)


def with_replicas(adapter: LoraAdapter, status: AdapterStatus, plan: Plan) -> AdapterStatus:
    revisions = status.revisions
    routed, replicas = {replica.pod for replica in plan.routes}, []
    for pod in plan.pods:
        reservation = plan.reservations.by_pod.get(pod.name, Reservation())
        if pod.replica.address and (
            pod.role != "unchosen" or pod.models.alias or reservation.peak or reservation.engines
        ):
            report = AdapterReplica(
                pod=pod.name,
                incarnation=pod.replica.incarnation,
                address=pod.replica.address,
                state=_replica_state(pod, plan),
                revision=next((each.id for each in revisions if pod.points_at(each)), None),
                served=_served(pod),
                routed=pod.name in routed,
                memory=reservation.steady or None,
                peak_memory=reservation.peak or None,
                engines=dict(reservation.engines) or None,
            )
            replicas.append(report)
    serving = sum(pod.role != "unchosen" and pod.serves(status.current) for pod in plan.pods)
    return status.replace(
        replicas=replicas,
        memory=_memory_in_use(plan),
        pods=f"{serving}/{adapter.spec.replicas or len(plan.pods)}",
        ready_replicas=len(routed),
        service=service_name(adapter.name),
    )


def _served(pod: AdapterPod) -> list[str] | None:
    if not pod.replica.controllable:
        # Its loaded models are unknown, so keep what status says.
        return pod.report.served if pod.report else None
    return sorted(pod.served)


def _memory_in_use(plan: Plan) -> dict[str, int]:
    memory: dict[str, int] = {}
    for pod in plan.pods:
        wanted = (pod.model(each) for each in (plan.status.candidate, plan.status.current))
        names = {*pod.models.loaded, *pod.models.busy, *(each.name for each in wanted if each)}
        names |= plan.reservations.by_pod.get(pod.name, Reservation()).engines.keys()
        memory |= {name: pod.memory[name] for name in names & pod.memory.keys()}
    return memory


def _replica_state(pod: AdapterPod, plan: Plan) -> ReplicaState:
    status = plan.status
    needed = status.current or status.candidate
    if not pod.replica.controllable:
        return "Unreachable"
    if is_draining(pod, status, plan.wanted):
        return "Draining"
    if pod.models.alias and not pod.lacks_engine:
        return "Serving"
    if pod.role == "unchosen":
        return "Draining"
    if pod.obstacle(needed) or (status.failure and not status.current):
        return "Failed"
    if room_for(pod, needed) == "never":
        return "NoRoom"
    return "Loading" if pod.model(needed) else "AwaitingBuild"
