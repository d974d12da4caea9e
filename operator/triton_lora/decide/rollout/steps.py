"""Takes a candidate through its steps, and makes it current or rejects it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from triton_lora.api.adapter import AdapterStatus
from triton_lora.api.model import next_whole_second, parse_duration
from triton_lora.api.rollout import Analysis, Canary, Counters, Progress
from triton_lora.decide.capacity.reservations import room_for
from triton_lora.decide.pods import AdapterPod, with_role
from triton_lora.decide.revision.commands import Promotion
from triton_lora.decide.revision.history import make_current
from triton_lora.decide.revision.rejections import reject
from triton_lora.decide.rollout.analysis import explain, judge, measure, traffic_between
from triton_lora.decide.rollout.faults import is_for_memory
from triton_lora.decide.rollout.policy import Policy
from triton_lora.decide.state import State

# As often as the statistics are read, at most.
_MEASURE_EVERY = timedelta(seconds=2)


@dataclass(frozen=True)
class Advance:
    status: AdapterStatus
    due_pods: frozenset[str] = frozenset()
    """The pods that may take the candidate now."""
    waiting: State | None = None
    """The pause or the analysis under way."""
    wake_at: datetime | None = None


def advance(
    pods: Sequence[AdapterPod],
    status: AdapterStatus,
    policy: Policy,
    promotion: Promotion | None,
    is_open: bool,
    now: datetime,
) -> Advance:
    """Takes as many steps as possible. `is_open`: the candidate is built, and no gate is closed."""
    candidate = status.under_way
    if candidate is None:
        return Advance(status)
    for pod in pods:
        if (
            pod.role == "active"
            and (obstacle := pod.obstacle(candidate))
            and not is_for_memory(obstacle)
        ):
            return Advance(status.replace(failure=obstacle))

    progress = _progress_of(status, policy)
    if name := restarted_canary(pods, progress):
        cause = f"Triton stopped on the canary {name}: see its log."
        return Advance(reject(status, "CanaryRestarted", cause))
    # A step that was edited meanwhile is not the one that was promoted.
    if progress.step and (promotion == "full" or (promotion and progress is status.progress)):
        progress = _pass(progress, len(progress.steps) if promotion == "full" else 1)

    # A closed gate keeps the candidate from further replicas, but not from being judged.
    while progress.step and (is_open or _is_watching(pods, status, progress)):
        canaries = choose_canaries(pods, status, progress) if is_open else progress.canaries
        since = progress.since or next_whole_second(now)
        progress = progress.replace(since=since, canaries=canaries)
        taken = _take_step(pods, status.replace(progress=progress), now)
        if isinstance(taken, Advance):
            return _within_deadline(taken, policy, now)
        progress = _pass(taken)
    if not is_open:
        # Once it has traffic, waiting for room counts against the deadline like any other wait.
        if not any(pod.points_at(candidate) for pod in pods):
            return Advance(_timed(status, progress, None))
        held = _timed(status, progress, progress.since or next_whole_second(now))
        return _within_deadline(Advance(held), policy, now)

    active = with_role(pods, "active")
    if all(pod.serves(candidate) for pod in active):
        return Advance(make_current(status, now))
    status = _timed(status, progress, progress.since or next_whole_second(now))
    return _within_deadline(Advance(status, frozenset(e.name for e in active)), policy, now)


def stop_clock(status: AdapterStatus) -> AdapterStatus:
    """Stops the timer for a suspension. The current step then begins again."""
    if status.progress is None or status.failure:
        return status
    return status.replace(progress=_pass(status.progress, 0))


def _progress_of(status: AdapterStatus, policy: Policy) -> Progress:
    steps = policy.steps if _is_update(status) else []
    if status.progress and status.progress.steps == steps:
        return status.progress
    # If the steps were edited, start again from the first, and keep the canaries.
    return Progress(steps=steps, canaries=status.progress.canaries if status.progress else [])


def _is_watching(pods: Sequence[AdapterPod], status: AdapterStatus, progress: Progress) -> bool:
    """Whether a pause or an analysis is under way on canaries that need no further load."""
    serving = {pod.name for pod in pods if pod.serves(status.candidate)}
    names = {canary.pod for canary in progress.canaries}
    return progress.steps[progress.passed].replicas is None and bool(names) and names <= serving


def _is_update(status: AdapterStatus) -> bool:
    return status.current is not None and not status.is_going_back


def _pass(progress: Progress, count: int = 1) -> Progress:
    """Moves on by `count` steps. An analysis's figures stay until the next analysis begins."""
    progress = progress.replace(passed=min(progress.passed + count, len(progress.steps)))
    kept = None if progress.step and progress.step.analysis else progress.measurement
    return progress.replace(since=None, measurement=kept.replace(readings=[]) if kept else None)


def _timed(status: AdapterStatus, progress: Progress, since: datetime | None) -> AdapterStatus:
    return status.replace(progress=progress.replace(since=since))


def _take_step(
    pods: Sequence[AdapterPod], status: AdapterStatus, now: datetime
) -> Advance | Progress:
    """Returns the progress alone once the step has passed."""
    progress, candidate = status.progress, status.candidate
    assert progress
    assert candidate
    step, names = progress.steps[progress.passed], frozenset(e.pod for e in progress.canaries)
    going = Advance(status, names)
    if not all(e.serves(candidate) and not e.drain for e in pods if e.name in names):
        return going
    title = f"Step {progress.passed + 1} of {len(progress.steps)} for revision {candidate.id}"
    if step.analysis:
        return _analyse(pods, going, step.analysis, title, now)
    if step.pause and step.pause.duration is None:
        message = f"{title}: waiting to be promoted or aborted."
        return replace(going, waiting=State("progressing", "Paused", message))
    if step.pause and now < (end := _planned_end(progress)):
        message = f"{title}: pausing for {step.pause.duration}."
        return replace(going, waiting=State("progressing", "Pausing", message), wake_at=end)
    return progress


def _analyse(
    pods: Sequence[AdapterPod], going: Advance, rule: Analysis, title: str, now: datetime
) -> Advance | Progress:
    status, progress = going.status, going.status.progress
    assert progress
    if progress.measurement is None:
        # The duration is for measuring, not for loading the canaries.
        progress = progress.replace(since=next_whole_second(now))
    is_due = now >= _planned_end(progress)
    measured = measure(pods, status, progress, rule, is_due)
    progress, verdict = progress.replace(measurement=measured), judge(measured, rule, is_due)
    if verdict == "passed":
        return progress
    status = status.replace(progress=progress)
    if verdict != "inconclusive":
        return Advance(reject(status, "AnalysisFailed", explain(measured, rule, verdict)))
    # The figures stay out of the message, since each change of it posts an Event.
    state = State("progressing", "Analyzing", f"{title}: comparing it with the old revision.")
    if is_due:
        message = f"{title}: too few requests to judge it. Send more, or promote it."
        state = State("progressing", "Inconclusive", message)
    return Advance(status, going.due_pods, state, now + _MEASURE_EVERY)


def _planned_end(progress: Progress) -> datetime:
    assert progress.since
    timed = progress.step and (progress.step.pause or progress.step.analysis)
    return progress.since + parse_duration((timed and timed.duration) or "0s")


def _within_deadline(going: Advance, policy: Policy, now: datetime) -> Advance:
    status, progress = going.status, going.status.progress
    assert progress
    step = progress.step
    awaits_person = step and step.pause and step.pause.duration is None
    # No deadline for a first revision or a rollback: there is nothing better to go back to.
    if status.failure or awaits_person or not _is_update(status):
        return going
    if now < (limit := _planned_end(progress) + policy.deadline):
        return replace(going, wake_at=min(going.wake_at or limit, limit))
    what = f"Step {progress.passed + 1}" if step else "The switch of all replicas"
    cause = f"{what} did not end within rollout.deadline."
    if step and step.analysis and progress.measurement:
        cause += f" {explain(progress.measurement, step.analysis, 'inconclusive')}"
    return Advance(reject(status, "RolloutDeadlineExceeded", cause))


def replica_count(amount: int | str, total: int) -> int:
    if isinstance(amount, int):
        return min(amount, total)
    count = math.ceil(int(amount.removesuffix("%")) * total / 100)
    # Rounding up must not turn a canary into the whole rollout.
    return count if amount == "100%" else min(count, max(total - 1, 1))


def choose_canaries(
    pods: Sequence[AdapterPod], status: AdapterStatus, progress: Progress
) -> list[Canary]:
    active, so_far = with_role(pods, "active"), progress.steps[: progress.passed + 1]
    amounts = [step.replicas or 1 for step in so_far if step.pause is None]
    count = max((replica_count(each, len(active)) for each in amounts), default=0)
    # A canary that stops answering is not replaced, or a revision that hangs Triton would work its
    # way through the pool.
    staying = {e.replica.uid for e in pods if e.role != "unchosen" or not e.replica.controllable}
    canaries = [e for e in progress.canaries if e.uid in staying]
    others = sorted(
        (pod for pod in active if pod.name not in {each.pod for each in canaries}),
        key=lambda e: (not e.points_at(status.candidate), room_for(e, status.candidate) != "now"),
    )
    for pod in others[: max(count - len(canaries), 0)]:
        before = traffic_between(Counters(), pod.models.counters)
        canaries.append(Canary(pod=pod.name, incarnation=pod.replica.incarnation, before=before))
    return canaries


def restarted_canary(pods: Sequence[AdapterPod], progress: Progress) -> str | None:
    """Returns a canary whose Triton has restarted. The statistics do not show a crash."""
    chosen_as = {each.uid: each.incarnation for each in progress.canaries}
    for replica in (pod.replica for pod in pods):
        before = chosen_as.get(replica.uid)
        if before and (replica.address is None or replica.incarnation != before):
            return replica.pod
    return None
