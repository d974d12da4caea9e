"""One decision for one adapter: resolve the spec, provide the builds, roll out, report."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from triton_lora.api.adapter import AdapterStatus
from triton_lora.api.conditions import Condition, Failure
from triton_lora.decide.actions import ReplicaAction, RunJob
from triton_lora.decide.build.builds import exiting_jobs, provide_builds
from triton_lora.decide.build.jobs import outage_victims, outdated_successes
from triton_lora.decide.build.losses import (
    jobs_before_loss,
    loss_of,
    mark_lost_builds,
    with_loss,
    without_failures_from_loss,
)
from triton_lora.decide.build.refetch import finished_refetches, refetch
from triton_lora.decide.build.waves import throttle
from triton_lora.decide.observation import AdapterObservation, ReplicaView, Reservations
from triton_lora.decide.report import availability, rollout_state, with_replicas, without_pool
from triton_lora.decide.revision.commands import apply_commands
from triton_lora.decide.revision.history import log_rollouts, make_current
from triton_lora.decide.revision.rejections import forget_rejections, uphold_rejection
from triton_lora.decide.revision.resolve import Resolution, resolve
from triton_lora.decide.rollout.faults import record_results
from triton_lora.decide.rollout.plan import roll_out
from triton_lora.decide.rollout.steps import stop_clock
from triton_lora.decide.state import State, conditions_for

_SUSPENDED = State("progressing", "Suspended", "The rollout waits until spec.suspend is removed.")
# No event tells that files are back, if another BaseModel or a person has restored them.
_LOSS_POLL = timedelta(minutes=1)


@dataclass(frozen=True)
class AdapterDecision:
    status: AdapterStatus
    state: State
    jobs: tuple[RunJob, ...] = ()
    actions: tuple[ReplicaAction, ...] = ()
    wake_at: datetime | None = None
    held: bool = False
    """Whether a Job is waiting for a slot, or for halted rebuilds to resume."""
    awaits: frozenset[str] = frozenset()
    """The kinds of Job for which it is waiting for a slot."""
    reservations: Reservations = field(default_factory=Reservations)
    routes: Sequence[ReplicaView] = ()
    ignored: tuple[str, ...] = ()
    """A message for each command that did nothing."""
    exiting: frozenset[str] = frozenset()
    """Jobs that are not wanted any more, and are left to end by themselves."""
    discard: frozenset[str] = frozenset()
    """Ended Jobs to delete, so that they can run again."""
    own_pods: frozenset[str] | None = None
    """While the pool keeps its pods and targets, only these matter. None stands for all."""

    def is_final_for(self, before: AdapterStatus) -> bool:
        """Whether writing the status gives the next decision nothing new to act on."""
        status = self.status
        if self.state.kind != "ready" or self.actions or self.jobs or self.discard:
            return False
        # A new pod loads only after status has reserved its memory.
        if any((e.state, e.revision) != ("Serving", status.serving) for e in status.replicas):
            return False
        return status == before.replace(
            replicas=status.replicas,
            pods=status.pods,
            ready_replicas=status.ready_replicas,
            conditions=status.conditions,
        )


def decide_adapter(seen: AdapterObservation, now: datetime) -> AdapterDecision:
    lost = outage_victims(seen.jobs, seen.pool) | outdated_successes(seen.jobs, seen.results)
    lost |= jobs_before_loss(seen) | finished_refetches(seen)
    jobs = {name: job for name, job in seen.jobs.items() if name not in lost}
    return replace(_decide(replace(seen, jobs=jobs), now), discard=frozenset(lost))


def _decide(seen: AdapterObservation, now: datetime) -> AdapterDecision:
    commands = apply_commands(seen.adapter)
    seen = replace(seen, adapter=seen.adapter.replace(status=commands.status))
    seen = replace(seen, adapter=seen.adapter.replace(status=without_failures_from_loss(seen)))
    resolution = _resolve(seen, now)
    pool, status, resolved = seen.pool, resolution.status, resolution.pending is None
    if pool is None:
        assert resolution.pending, "nothing resolves without a pool"
        unknown = status.replace(pods=None)
        decision = AdapterDecision(unknown, resolution.pending, ignored=commands.ignored)
        return _reported(seen, decision, without_pool(seen.adapter, now), resolved, now)

    # Failures from an earlier attempt must not use up this attempt's retries.
    if status.attempt != commands.status.attempt:
        seen = replace(seen, results=())
    status = record_results(seen, pool, mark_lost_builds(seen, pool, status), now)
    refetching = refetch(seen, pool, status)
    building = provide_builds(seen, pool, status, refetching.waits)
    # A promotion is for the revision that was under way when it was given.
    promotion = commands.promotion if status.progress else None
    plan = roll_out(seen, pool, building.status, promotion, now)
    status = with_replicas(seen.adapter, log_rollouts(plan.status, now), plan)
    if resolved:
        status = forget_rejections(status, seen.adapter.spec.source.interval is not None)
    throttled = throttle(resolution.jobs + refetching.jobs + building.jobs, status, seen.wave)

    def held_up(state: State) -> State:
        return throttled.held.get(state.job or "", state)

    def gravest(waits: Sequence[State]) -> State | None:
        return min(map(held_up, waits), key=lambda each: each.kind == "progressing", default=None)

    wait = gravest(building.background) or plan.new_pod_shortage
    waiting = Failure(reason=wait.reason, message=wait.message) if wait else None
    state = resolution.pending or rollout_state(seen, pool, plan, gravest(building.pending))
    repairs = (*refetching.waits.values(), *building.pending, *building.background)
    loss = loss_of(seen, status, gravest(repairs))
    times = (resolution.wake_at, *plan.wake_times, now + _LOSS_POLL if loss else None)
    decision = AdapterDecision(
        status=status.replace(background=waiting, lost=loss),
        state=with_loss(held_up(state), loss),
        jobs=throttled.jobs,
        held=bool(throttled.held),
        awaits=throttled.awaits,
        actions=plan.actions,
        wake_at=min((time for time in times if time and time > now), default=None),
        reservations=plan.reservations,
        routes=plan.routes,
        ignored=commands.ignored,
        exiting=exiting_jobs(seen, pool, building.status),
        own_pods=plan.own_pods if resolved and not (repairs or loss) else None,
    )
    return _reported(seen, decision, availability(seen.adapter, plan, now), resolved, now)


def _resolve(seen: AdapterObservation, now: datetime) -> Resolution:
    resolution = resolve(seen, now)
    if _would_forget_what_serves(seen, resolution.status):
        status = make_current(seen.adapter.status, now)
        adapter = seen.adapter.replace(status=status)
        resolution = resolve(replace(seen, adapter=adapter), now)
    resolution = replace(resolution, status=uphold_rejection(resolution.status))
    if seen.adapter.spec.suspend:
        resolution = _suspended(seen.adapter.status, resolution)
    return replace(resolution, status=log_rollouts(resolution.status, now))


def _would_forget_what_serves(seen: AdapterObservation, status: AdapterStatus) -> bool:
    """Whether a first revision is superseded in mid-switch, and so must enter the history."""
    first = seen.adapter.status.under_way
    if first is None or status.current or (status.candidate and status.candidate.id == first.id):
        return False
    names = {build.model for build in first.builds if build.model}
    return any(names & {each.alias, each.switching_to} for each in seen.loaded_models.values())


def _reported(
    seen: AdapterObservation,
    decision: AdapterDecision,
    available: Condition,
    resolved: bool,
    now: datetime,
) -> AdapterDecision:
    adapter, status = seen.adapter, decision.status
    target = status.candidate or (status.current if resolved and not status.failure else None)
    builds = status.current.builds if status.current else []
    status = status.replace(
        observed_generation=adapter.metadata.generation,
        conditions=[*conditions_for(adapter, decision.state, now), available],
        serving=status.current.id if status.current else None,
        task_id=next((each.task_id for each in builds if each.task_id), None),
        target=target.id if target else None,
    )
    return replace(decision, status=status)


def _suspended(stored: AdapterStatus, resolution: Resolution) -> Resolution:
    """Holds the stored status in place, unless `resolution` would start nothing anyway."""
    status = resolution.status
    if resolution.pending or status.under_way or stored.under_way:
        frozen = stored.replace(pool=status.pool)
        return Resolution(stop_clock(frozen), _SUSPENDED)
    return Resolution(status)
