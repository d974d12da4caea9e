"""Which pods an adapter with `spec.replicas` goes on. It leaves a pod only for a better one."""

from collections import Counter
from collections.abc import Sequence

from triton_lora.api.adapter import AdapterStatus, LoraAdapter
from triton_lora.artifacts.identity import fingerprint
from triton_lora.decide.room import fit, shortage
from triton_lora.decide.seats import Seat
from triton_lora.decide.state import State


def place(adapter: LoraAdapter, seats: Sequence[Seat], status: AdapterStatus) -> list[str] | None:
    count, first = adapter.spec.replicas, status.current or status.under_way
    if count is None:
        return None
    held = status.placement
    if held is None:
        held = [seat.pod for seat in seats if seat.holding.front]
    nodes = Counter[str | None]()

    def flaws(seat: Seat) -> tuple[bool, ...]:
        lacks_room = (fit(seat, each) == "never" for each in (first, status.under_way))
        return not _is_sound(seat, status), *lacks_room

    # No other pod can rank above these.
    kept = [seat for seat in seats if seat.pod in held]
    if len(kept) == count and not any(any(flaws(seat)) for seat in kept):
        return sorted(seat.pod for seat in kept)

    def rank(seat: Seat) -> tuple[object, ...]:
        return (
            flaws(seat),
            seat.pod not in held,
            seat.holding.front is None,
            # Or scaling down could leave only canaries.
            seat.points_at(status.under_way),
            nodes[seat.replica.node],
            seat.others.steady / (seat.replica.budget or 2**40),
            fingerprint(adapter.name, seat.pod),
        )

    def could_take_it(seat: Seat) -> bool:
        is_built = seat.model(first) is not None and seat.replica.controllable
        is_fit = _is_sound(seat, status) and fit(seat, first) != "never"
        return is_built and (is_fit or seat.holding.front is not None)

    left, chosen = [e for e in seats if e.pod in held or could_take_it(e)], list[str]()
    while left and len(chosen) < count:
        best = min(left, key=rank)
        left.remove(best)
        chosen.append(best.pod)
        nodes[best.replica.node] += 1
    return sorted(chosen)


def shortfall(count: int | None, seats: Sequence[Seat], status: AdapterStatus) -> State | None:
    """Why fewer pods were chosen than the spec asks for."""
    found, first = len(status.placement or ()), status.current or status.under_way
    if count is None or found >= count or first is None:
        return None
    others = [seat for seat in seats if not seat.chosen and seat.replica.in_service]
    summary = f"Only {found} of {count} replicas could be placed."
    if cause := shortage(others, first) or next(
        filter(None, (e.obstacle(first) for e in others)), None
    ):
        return State("stalled", cause.reason, f"{summary} {cause.message}")
    message = f"{summary} Add a ready pod to the pool, or lower spec.replicas."
    return State("troubled", "NotEnoughReplicas", message)


def _is_sound(seat: Seat, status: AdapterStatus) -> bool:
    replica = seat.replica
    # A pod that another adapter's swap has made unready still answers through our own Service.
    is_up = replica.in_service or (replica.controllable and seat.holding.front is not None)
    is_barred = replica.evacuating or seat.holding.foreign or seat.obstacle(status.current)
    return is_up and not is_barred
