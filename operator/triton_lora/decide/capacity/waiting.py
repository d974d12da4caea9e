"""What an adapter that lacks memory waits for, and whether that has come.

Only other adapters' reservations count here. A change of a pod, the pool or the spec causes a
reconcile anyway.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from typing import get_args

from triton_lora.api.adapter import AdapterStatus, Revision
from triton_lora.decide.capacity.demand import Demand, Goal, Room, Wait
from triton_lora.decide.capacity.reservations import demand_of, gated_pods, room_for
from triton_lora.decide.observation import Reservation, Reservations
from triton_lora.decide.pods import AdapterPod

_ANY: frozenset[Room] = frozenset(get_args(Room))
_NEVER: frozenset[Room] = frozenset({"never"})
_AT_ONCE: frozenset[Room] = frozenset({"now", "instead"})


def wait_of(pods: Sequence[AdapterPod], status: AdapterStatus, others: Reservations) -> Wait:
    candidate, current = status.under_way, status.current
    chosen = [pod for pod in pods if pod.role != "unchosen"]
    # The current revision is loaded pod by pod. So is a candidate whose drains have begun.
    singly = [current, candidate] if status.drains else [current]
    goals = [goal for each in singly for pod in chosen for goal in _any_change(pod, each)]
    goals += _gate_goals(gated_pods(pods), candidate)
    if status.placement is not None:
        goals += (goal for each in (current, candidate) for goal in _placement_goals(pods, each))
    must_drain = any(
        room_for(e, each) == "instead" for each in (current, candidate) for e in chosen
    )
    exhausted = (pod.name for pod in pods if pod.is_out_of_memory)
    return Wait(
        tuple(goals),
        {pod: others.by_pod.get(pod, Reservation()).peak for pod in exhausted},
        for_drain=others.unreadies and status.placement is None and must_drain,
    )


def is_over(
    wait: Wait, changed: Set[str], others_on: Callable[[str], Reservation], unreadies: bool
) -> bool:
    """`changed` has each pod whose reservations may have changed since this was last False."""

    def room(demand: Demand) -> Room:
        others = others_on(demand.pod)
        if demand.held_engines:
            others = others.with_engines(demand.held_engines)
        return demand.room(others.steady, others.peak, others.engines)

    def is_reached(goal: Goal) -> bool:
        is_touched = any(each.pod in changed for each in goal.demands)
        return is_touched and all(room(each) in goal.rooms for each in goal.demands)

    return (
        (wait.for_drain and not unreadies)
        or any(others_on(pod).peak < peak for pod, peak in wait.peaks.items())
        or any(map(is_reached, wait.goals))
    )


def _gate_goals(pods: Sequence[AdapterPod], candidate: Revision | None) -> Iterator[Goal]:
    """A candidate is loaded on all of these pods or on none, so room on some is no use."""
    if full := [pod for pod in pods if room_for(pod, candidate) == "never"]:
        yield from _goal(full, candidate, _ANY - _NEVER)
    elif crowded := [pod for pod in pods if room_for(pod, candidate) == "later"]:
        yield from _goal(crowded, candidate, _AT_ONCE)
        # If it can no longer fit, it must stop asking others to give up their rollback windows.
        yield from (goal for pod in pods for goal in _goal([pod], candidate, _NEVER))
    elif any(room_for(pod, candidate) == "instead" for pod in pods):
        yield from (goal for pod in pods for goal in _any_change(pod, candidate))


def _placement_goals(pods: Sequence[AdapterPod], revision: Revision | None) -> Iterator[Goal]:
    """Placement asks only whether a revision can ever fit on a pod."""
    for pod in pods:
        replica, is_full = pod.replica, room_for(pod, revision) == "never"
        is_eligible = pod.models.alias or (replica.in_service and not replica.evacuating)
        if pod.role != "unchosen" or (is_full and is_eligible):
            yield from _goal([pod], revision, _ANY - _NEVER if is_full else _NEVER)


def _any_change(pod: AdapterPod, revision: Revision | None) -> Iterator[Goal]:
    return _goal([pod], revision, _ANY - {room_for(pod, revision)})


def _goal(
    pods: Sequence[AdapterPod], revision: Revision | None, rooms: frozenset[Room]
) -> Iterator[Goal]:
    if demands := tuple(filter(None, (demand_of(pod, revision) for pod in pods))):
        yield Goal(demands, rooms)
