"""One decision for one adapter: resolve the spec, provide the builds, swap, report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from triton_lora.api.adapter import AdapterStatus
from triton_lora.api.conditions import Failure
from triton_lora.api.model import parse_duration
from triton_lora.decide.actions import ReplicaAction, RunJob
from triton_lora.decide.builds import provide_builds
from triton_lora.decide.faults import record_outcomes
from triton_lora.decide.observation import AdapterObservation
from triton_lora.decide.report import availability, replica_statuses, rollout_state
from triton_lora.decide.resolve import resolve
from triton_lora.decide.seats import Seat, seats_of
from triton_lora.decide.state import State, conditions_for
from triton_lora.decide.swap import next_steps, settle_candidate, wake_times
from triton_lora.decide.waves import admit


@dataclass(frozen=True)
class AdapterDecision:
    status: AdapterStatus
    state: State
    jobs: tuple[RunJob, ...] = ()
    steps: tuple[ReplicaAction, ...] = ()
    wake_at: datetime | None = None
    held: bool = False
    """A further Job may not start yet."""
    awaits: frozenset[str] = frozenset()
    """The steps for which it wants a slot."""


def decide_adapter(seen: AdapterObservation, now: datetime) -> AdapterDecision:
    resolution = resolve(seen, now)
    pool, status = seen.pool, resolution.status
    if pool is None:
        assert resolution.pending, "nothing resolves without a pool"
        return _reported(seen, AdapterDecision(status, resolution.pending), None, now)

    # What ended under an earlier attempt must not use up this one's budget.
    if status.attempt != seen.adapter.status.attempt:
        seen = replace(seen, outcomes=())
    status = record_outcomes(seen, pool, status, now)
    building = provide_builds(seen, pool, status)
    seats = seats_of(seen, pool, building.status)
    status = settle_candidate(seats, building.status, now)

    window = parse_duration(seen.adapter.spec.rollout.rollback_window or "5m")
    at_once = seen.base is not None and seen.base.spec.load_all_at_once
    times = (resolution.wake_at, *wake_times(seats, status, window))
    admission = admit(resolution.jobs + building.jobs, status, seen.wave)

    def held_up(state: State) -> State:
        return admission.held.get(state.job or "", state)

    def gravest(waits: Sequence[State]) -> State | None:
        return min(map(held_up, waits), key=lambda each: each.kind == "progressing", default=None)

    wait = gravest(building.background)
    waiting = wait and Failure(reason=wait.reason, message=wait.message)
    status = status.model_copy(update={"background": waiting})
    state = resolution.pending or rollout_state(pool, seats, status, gravest(building.pending))
    decision = AdapterDecision(
        status=status,
        state=held_up(state),
        jobs=admission.jobs,
        held=bool(admission.held),
        awaits=admission.awaits,
        steps=tuple(next_steps(seats, status, window, at_once, now)),
        wake_at=min((time for time in times if time and time > now), default=None),
    )
    return _reported(seen, decision, seats, now, resolved=resolution.pending is None)


def _reported(
    seen: AdapterObservation,
    decision: AdapterDecision,
    seats: list[Seat] | None,
    now: datetime,
    resolved: bool = False,
) -> AdapterDecision:
    adapter, status = seen.adapter, decision.status
    target = status.candidate or (status.current if resolved and not status.failure else None)
    update = {
        "observed_generation": adapter.metadata.generation,
        "conditions": [
            *conditions_for(adapter, decision.state, now),
            availability(adapter, seats, now),
        ],
        "serving": status.current and status.current.id,
        "target": target and target.id,
        "pods": None,
    }
    if seats is not None:
        serving = sum(seat.serves(status.current) for seat in seats)
        update |= {"pods": f"{serving}/{len(seats)}", "replicas": replica_statuses(seats, status)}
    return replace(decision, status=status.model_copy(update=update))
