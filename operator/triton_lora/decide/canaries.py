"""Which replicas get a candidate before the others."""

import math
from collections.abc import Sequence

from triton_lora.api.adapter import AdapterStatus
from triton_lora.api.rollout import Canary, Counters, Progress
from triton_lora.decide.analysis import traffic_between
from triton_lora.decide.room import fit
from triton_lora.decide.seats import Seat


def replica_count(amount: int | str, total: int) -> int:
    if isinstance(amount, int):
        return min(amount, total)
    count = math.ceil(int(amount.removesuffix("%")) * total / 100)
    # Rounding up must not turn a canary into the whole rollout.
    return count if amount == "100%" else min(count, max(total - 1, 1))


def choose_canaries(
    seats: Sequence[Seat], status: AdapterStatus, progress: Progress
) -> list[Canary]:
    active, so_far = [e for e in seats if e.active], progress.steps[: progress.passed + 1]
    amounts = [step.replicas or 1 for step in so_far if step.pause is None]
    count = max((replica_count(each, len(active)) for each in amounts), default=0)
    # One that has gone silent is not replaced, or a revision that hangs Triton would work its way
    # through the pool.
    staying = {e.replica.uid for e in seats if e.chosen or not e.replica.controllable}
    canaries = [e for e in progress.canaries if e.uid in staying]
    others = sorted(
        (seat for seat in active if seat.pod not in {each.pod for each in canaries}),
        key=lambda e: (not e.points_at(status.candidate), fit(e, status.candidate) != "now"),
    )
    for seat in others[: max(count - len(canaries), 0)]:
        before = traffic_between(Counters(), seat.holding.counters)
        canaries.append(Canary(pod=seat.pod, incarnation=seat.replica.incarnation, before=before))
    return canaries


def restarted_canary(seats: Sequence[Seat], progress: Progress) -> str | None:
    """A crash leaves no failed request in the statistics, which start again with the server."""
    chosen_as = {each.uid: each.incarnation for each in progress.canaries}
    for replica in (seat.replica for seat in seats):
        before = chosen_as.get(replica.uid)
        if before and (replica.address is None or replica.incarnation != before):
            return replica.pod
    return None
