"""A pool's health, and which new replicas may be let into the traffic.

A restarted Triton is empty and calls itself ready. So its readiness probe asks for our readiness
model, which is loaded once the replica serves what the others serve.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.pool import CleanupStatus, PoolReplica, PoolStatus, StorePlace
from triton_lora.backends.registry import Defaults
from triton_lora.decide.build.prebuilt import backlog, prebuilt_condition
from triton_lora.decide.capacity.gpus import SERVING_ON_CPU, serving_on_cpu
from triton_lora.decide.observation import PoolView, ReplicaView
from triton_lora.decide.ownership import POD_TAKEN, STORE_TAKEN, TAKEN
from triton_lora.decide.state import State, conditions_for, some

MISCONFIGURED = ("WrongControlMode", "AccessRefused", "TlsFailed")


@dataclass(frozen=True)
class PoolDecision:
    status: PoolStatus
    state: State
    admit: tuple[str, ...]
    """The pods to load the readiness model on."""


@dataclass(frozen=True)
class PoolFacts:
    """What a pool reports in its status, and its adapters need not know."""

    taken: Mapping[str, str] = field(default_factory=dict)
    """The owner of each pod that the selector matches and another pool holds."""
    store: StorePlace | None = None
    cleanup: CleanupStatus | None = None
    unselected: Sequence[str] = ()
    """Pods that the selector no longer matches. They stay until one that it matches can serve."""
    served: Set[str] = frozenset()
    """The names of its adapters that have served."""


def is_loading(replica: ReplicaView) -> bool:
    return replica.controllable and not (replica.admitted or replica.filling)


def serves_nothing(pool: PoolView, served: Set[str]) -> bool:
    """Whether there are adapters that have served, and no ready replica answers to any."""
    ready = (each for each in pool.replicas if each.admitted and each.controllable)
    return bool(served) and all(served.isdisjoint(each.serves) for each in ready)


def needs_adapters(pool: PoolView) -> bool:
    """Whether the pool's decision depends on its adapters, which are costly to list."""
    return bool(pool.resource.spec.prebuild_for) or any(map(is_loading, pool.replicas))


def decide_pool(
    pool: PoolView,
    adapters: Sequence[LoraAdapter],
    defaults: Defaults,
    now: datetime,
    facts: PoolFacts | None = None,
) -> PoolDecision:
    facts = facts or PoolFacts()
    missing = {
        replica.pod: [each for each in adapters if holds_back(each, replica, pool)]
        or _being_restored(adapters, replica)
        for replica in pool.replicas
        if is_loading(replica)
    }
    replicas = [
        _describe(each, missing.get(each.pod, [])).replace(target=each.target)
        for each in pool.replicas
    ]
    replicas += [
        PoolReplica(pod=pod, state=TAKEN, message=f"It belongs to the TritonPool {owner}.")
        for pod, owner in sorted(facts.taken.items())
    ]
    ready = sum(replica.state == "Ready" for replica in replicas)
    state = _state(pool, facts, ready)
    conditions = conditions_for(pool.resource, state, now)
    if pool.resource.spec.prebuild_for:
        conditions.append(prebuilt_condition(pool, adapters, defaults, now))
    status = PoolStatus(
        observed_generation=pool.resource.metadata.generation,
        conditions=conditions,
        pods=f"{ready}/{len(replicas)}",
        replicas=replicas,
        store=facts.store,
        cleanup=facts.cleanup,
    )
    admit = tuple(pod for pod, held in missing.items() if not (held or _is_kept_out(pod, pool)))
    return PoolDecision(status, state, () if _lacks_its_store(pool) else admit)


def _being_restored(adapters: Sequence[LoraAdapter], replica: ReplicaView) -> list[LoraAdapter]:
    """Returns the adapters whose lost files are on their way, if the replica has no other."""
    if any(each.name in replica.serves for each in adapters):
        return []
    return [e for e in adapters if e.status.current and e.status.lost and not e.status.lost.stalled]


def _is_kept_out(pod: str, pool: PoolView) -> bool:
    """Whether a pod that has lost its GPU stays out of the traffic, as a better one serves."""
    on_cpu = {each.pod for each in pool.replicas if each.on_cpu}
    return pod in on_cpu and any(e.in_service and e.pod not in on_cpu for e in pool.replicas)


def _lacks_its_store(pool: PoolView) -> bool:
    return pool.store_problem is not None and pool.store_problem.reason == STORE_TAKEN


def _pods_taken(taken: Mapping[str, str]) -> State:
    causes = (
        f"Pod {some(sorted(pod for pod in taken if taken[pod] == owner))} belongs to the "
        f"TritonPool {owner}."
        for owner in sorted(set(taken.values()))
    )
    advice = "A pod can be in one pool only: change spec.selector, or delete one of the pools."
    return State("stalled", POD_TAKEN, " ".join((*causes, advice)))


def _describe(replica: ReplicaView, missing: Sequence[LoraAdapter]) -> PoolReplica:
    if replica.address is None:
        return PoolReplica(pod=replica.pod, state="Starting")
    if problem := replica.problem:
        state = "Misconfigured" if problem.reason in MISCONFIGURED else "Unreachable"
        return PoolReplica(pod=replica.pod, state=state, message=problem.message)
    if replica.on_cpu:
        cause = serving_on_cpu(replica.pod)
        return PoolReplica(pod=replica.pod, state="Misconfigured", message=cause)
    if replica.admitted:
        return PoolReplica(pod=replica.pod, state="Ready")
    message = f"Waiting for the adapters {backlog(missing)}" if missing else None
    return PoolReplica(pod=replica.pod, state="Filling", message=message)


def _state(pool: PoolView, facts: PoolFacts, ready: int) -> State:
    problems = [State.stalled_by(pool.selector_problem)] if pool.selector_problem else []
    if facts.taken:
        problems.append(_pods_taken(facts.taken))
    if pool.store_problem and _lacks_its_store(pool):
        problems.append(State.stalled_by(pool.store_problem))
    for reason in (*MISCONFIGURED, "ReplicaUnreachable"):
        stalls = reason in MISCONFIGURED
        # A pod that is still starting is no fault while others serve.
        faulty = {
            replica.pod: replica.problem
            for replica in pool.replicas
            if replica.problem
            and replica.problem.reason == reason
            and (stalls or replica.in_service or not ready)
        }
        if faulty:
            message = f"Pod {some(list(faulty))}: {next(iter(faulty.values())).message}"
            problems.append(State("stalled" if stalls else "troubled", reason, message))
    if on_cpu := [each.pod for each in pool.replicas if each.on_cpu]:
        problem = State("stalled", SERVING_ON_CPU, serving_on_cpu(some(on_cpu)))
        problems.insert(sum(each.kind == "stalled" for each in problems), problem)
    if pool.store_problem and not _lacks_its_store(pool):
        problems.append(State.troubled_by(pool.store_problem))
    if port := wrong_http_port(pool):
        message = (
            f"spec.httpPort is {pool.resource.spec.http_port}, and Triton listens on {port}. The "
            f"adapters' Services lead to {port}. Correct spec.httpPort."
        )
        problems.append(State("stalled", "WrongHttpPort", message))
    if not (pool.selector_problem or facts.taken):
        problems += _selection(pool, facts.unselected)

    if problems:
        return State(problems[0].kind, problems[0].reason, " ".join(p.message for p in problems))
    if not ready:
        return State("progressing", "Filling", "No replica is ready yet: see status.replicas.")
    if serves_nothing(pool, facts.served):
        message = (
            f"No ready replica answers to any adapter, though {some(sorted(facts.served))} served "
            "before. Each adapter's status has the cause."
        )
        return State("troubled", "NothingServed", message)
    message = "The store is reachable and Triton takes our loads."
    if facts.cleanup and facts.cleanup.blocked:
        message += f" Nothing is collected from the store. {facts.cleanup.blocked.message}"
    return State("ready", "Serving", message)


def _selection(pool: PoolView, unselected: Sequence[str]) -> list[State]:
    selector, namespace = pool.resource.spec.selector.query(), pool.resource.namespace
    kept = (
        f"Pod {some(unselected)} stays in the pool until pods that it matches serve its adapters."
    )
    if len(pool.replicas) > len(unselected):
        message = f"The selector '{selector}' has changed. {kept}"
        return [State("progressing", "Filling", message)] if unselected else []
    message = (
        f"The selector '{selector}' matches no pod in the namespace {namespace}: "
        "start Triton, or fix spec.selector."
    )
    return [State("troubled", "NoReplicas", f"{message} {kept}" if unselected else message)]


def wrong_http_port(pool: PoolView) -> int | None:
    """Returns the port on which all of the pool's Tritons listen, if the spec names another."""
    ports = {each.other_http_port for each in pool.replicas}
    return ports.pop() if len(ports) == 1 else None


def holds_back(adapter: LoraAdapter, replica: ReplicaView, pool: PoolView) -> bool:
    """Whether this adapter keeps the replica out of the pool's traffic."""
    status = adapter.status
    # A placed adapter is called through its own Service.
    if adapter.metadata.deletion_timestamp or status.placement is not None:
        return False
    served_elsewhere = any(
        adapter.name in other.serves
        for other in pool.replicas
        if other.in_service and other.pod != replica.pod
    )
    candidate = status.under_way
    if status.current is None:
        # Wait only for a first rollout in mid-switch. Any other model of this name is not ours.
        return served_elsewhere and candidate is not None
    # Go by the adapter's status, since a loaded alias may not be verified yet.
    report = next((e for e in status.replicas if e.incarnation == replica.incarnation), None)
    state = report and report.state
    if report and state == "Serving" and adapter.name in replica.serves:
        good = [each.id for each in (status.current, candidate) if each]
        return served_elsewhere and report.revision not in good
    # An adapter that is broken everywhere must not take the others down with it.
    return served_elsewhere or state not in ("Failed", "AwaitingBuild", "NoRoom")
