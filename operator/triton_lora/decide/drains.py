"""Which replicas are out of the traffic: to leave, or to swap where two copies do not fit."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from triton_lora.api.adapter import Drain, Revision
from triton_lora.api.model import next_whole_second
from triton_lora.decide.observation import AdapterObservation
from triton_lora.decide.policy import Policy
from triton_lora.decide.room import fit
from triton_lora.decide.seats import Seat

Wanted = Mapping[str, Revision | None]
"""What each pod should serve."""


def plan_drains(
    seen: AdapterObservation, seats: Sequence[Seat], wanted: Wanted, policy: Policy, now: datetime
) -> list[Drain]:
    active = [seat for seat in seats if seat.active]

    def is_covered(seat: Seat) -> bool:
        return policy.allow_downtime if len(active) == 1 else has_cover(seat, seats)

    def is_needed_back(seat: Seat) -> bool:
        could_serve = seat.placed and seat.holding.answers and seat.replica.controllable
        return could_serve and not is_covered(seat)

    under_way = (e for e in seats if e.chosen and e.drain and not _is_back(e, wanted[e.pod]))
    swapping = [seat for seat in under_way if not is_needed_back(seat)]
    for seat in seats:
        if not seat.chosen or seat.drain or fit(seat, wanted[seat.pod]) != "instead":
            continue
        has_turn = not swapping and (seat.placed or not seen.others.unreadies)
        # One that gets no traffic anyway takes nothing away, and may be what the others wait for.
        if not seat.expected or (seat.active and has_turn and is_covered(seat)):
            swapping.append(seat)

    is_replaced = bool(active) and all(seat.holding.answers for seat in active)
    leaving = [e for e in seats if is_replaced and not e.chosen and e.holding.front]
    return [
        Drain(pod=seat.pod, out_since=_out_since(seen, seat, now))
        for seat in sorted(swapping + leaving, key=lambda each: each.pod)
    ]


def has_cover(seat: Seat, seats: Sequence[Seat]) -> bool:
    """Another replica takes the requests meanwhile."""
    others = (e for e in seats if e.active and e is not seat and e.holding.answers and not e.drain)
    return any(each.placed or each.replica.pod_ready for each in others)


def is_quiet(seat: Seat, policy: Policy, now: datetime) -> bool:
    """Open connections outlast an endpoint, so only the count of requests can tell."""
    if seat.drain is None or (out_since := seat.drain.out_since) is None:
        return False
    holding = seat.holding
    last_call = max(out_since, holding.called_at or out_since)
    stood_still = holding.read_at and holding.read_at >= last_call + policy.drain_quiet_period
    return bool(stood_still) or now >= out_since + policy.drain_timeout


def _is_back(seat: Seat, wanted: Revision | None) -> bool:
    is_ready = seat.replica.pod_ready and seat.replica.marked
    return wanted is None or (seat.serves(wanted) and (seat.placed or is_ready))


def _out_since(seen: AdapterObservation, seat: Seat, now: datetime) -> datetime | None:
    # The EndpointSlice is written before this status. The pool's Service goes by the kubelet.
    is_out = seen.service_problem is None if seat.placed else not seat.replica.in_service
    return ((seat.drain and seat.drain.out_since) or next_whole_second(now)) if is_out else None
