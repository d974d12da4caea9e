"""Which revision each replica should serve, and its next step towards that."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from triton_lora.api.adapter import AdapterStatus, Revision
from triton_lora.decide.actions import Flip, ReplicaAction, Stage, Unload, Withdraw
from triton_lora.decide.seats import Seat

HISTORY_KEPT = 10
# A request takes hold of the front first and of its target just after, so let those arrive.
UNLOAD_GRACE = timedelta(seconds=5)


def settle_candidate(seats: Sequence[Seat], status: AdapterStatus, now: datetime) -> AdapterStatus:
    """Rejects the candidate or makes it current, once the replicas have shown which."""
    candidate = None if status.failure else status.candidate
    active = [seat for seat in seats if seat.active]
    if candidate is None or not active:
        return status
    for seat in active:
        if obstacle := seat.obstacle(candidate):
            return status.model_copy(update={"failure": obstacle})
    if not all(seat.serves(candidate) for seat in active):
        return status

    current = status.current
    since = current.serving_since if current and current.id == candidate.id else now
    older = (e for e in status.history if (e.id, e.request) != (candidate.id, candidate.request))
    history = [candidate.model_copy(update={"serving_since": since}), *older][:HISTORY_KEPT]
    return status.model_copy(update={"candidate": None, "history": history})


def is_cleared(seats: Sequence[Seat], candidate: Revision) -> bool:
    """No replica switches until all in service have verified it: a bad one reaches no client."""
    return all(seat.has_staged(candidate) for seat in seats if seat.active)


def next_steps(
    seats: Sequence[Seat], status: AdapterStatus, window: timedelta, at_once: bool, now: datetime
) -> Iterator[ReplicaAction]:
    candidate = None if status.failure else status.candidate
    cleared = candidate is not None and is_cleared(seats, candidate)
    for seat in seats:
        if not seat.replica.controllable or seat.holding.foreign:
            continue
        switching = seat.points_at(candidate) or (cleared and seat.active)
        wanted = candidate if switching else status.current
        if step := _towards(seat, wanted, now) if wanted else _withdrawal(seat, status):
            yield step
            continue
        peers = [seat] if at_once else seats
        if candidate and not switching and (step := _staging(seat, peers, candidate, now)):
            yield step
        yield from _retiring(seat, status, wanted, window, now)


def wake_times(
    seats: Sequence[Seat], status: AdapterStatus, window: timedelta
) -> Iterator[datetime]:
    yield from (fault.retry_at for fault in status.faults if fault.retry_at)
    yield from (seat.holding.flipped_at + UNLOAD_GRACE for seat in seats if seat.holding.flipped_at)
    if status.current and status.current.serving_since:
        yield status.current.serving_since + window


def _towards(seat: Seat, wanted: Revision, now: datetime) -> ReplicaAction | None:
    model, holding = seat.model(wanted), seat.holding
    if model is None or seat.serves(wanted) or not seat.may_try(wanted, now):
        return None
    if holding.flipping or model.name in holding.busy:
        return None
    return Flip(seat.pod, model) if model.name in holding.verified else Stage(seat.pod, model)


def _withdrawal(seat: Seat, status: AdapterStatus) -> Withdraw | None:
    rejected = seat.model(status.candidate) if status.failure else None
    if rejected and seat.holding.front == rejected.name and not seat.holding.flipping:
        return Withdraw(seat.pod, rejected.name)
    return None


def _staging(seat: Seat, seats: Sequence[Seat], candidate: Revision, now: datetime) -> Stage | None:
    model = seat.model(candidate)
    if model is None or not seat.active or seat.has_staged(candidate):
        return None
    if model.name in seat.holding.busy or not seat.may_try(candidate, now):
        return None
    # One replica goes first, so that a model that crashes Triton cannot crash them all.
    peers = [each for each in seats if each.active and each.model(candidate) == model]
    proven = any(each.has_staged(candidate) for each in peers)
    tried = (e for e in peers if model.name in e.holding.busy or e.fault(candidate))
    if proven or model.name in seat.holding.loaded or seat is next(tried, peers[0]):
        return Stage(seat.pod, model)
    return None


def _retiring(
    seat: Seat, status: AdapterStatus, wanted: Revision | None, window: timedelta, now: datetime
) -> Iterator[ReplicaAction]:
    holding, current = seat.holding, status.current
    kept = [current, None if status.failure else status.candidate]
    if current and current.serving_since and now < current.serving_since + window:
        kept.append(next((each for each in status.history if each.id != current.id), None))
    needed = {model.name for revision in kept if (model := seat.model(revision))}
    spare = holding.loaded - needed - holding.busy - {holding.front}
    if not spare or holding.flipping or holding.flip_state == "overdue":
        return
    if holding.flipped_at and now < holding.flipped_at + UNLOAD_GRACE:
        return
    if holding.front and holding.flip_state == "unknown":
        # A flip sent before the operator restarted could still land, on a model that is gone by
        # then. Triton makes flips in order, so one of our own rules that out.
        model = seat.model(wanted)
        if model and seat.points_at(wanted) and seat.may_try(wanted, now):
            yield Flip(seat.pod, model)
        return
    yield from (Unload(seat.pod, name) for name in sorted(spare))
