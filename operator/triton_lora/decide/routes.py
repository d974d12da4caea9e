"""Which replicas an adapter's Service sends requests to."""

from collections.abc import Sequence

from triton_lora.api.adapter import AdapterStatus
from triton_lora.decide.drains import Wanted
from triton_lora.decide.observation import ReplicaView
from triton_lora.decide.seats import Seat


def service_name(adapter: str) -> str:
    """With a prefix, so that an adapter cannot take a name by which pods call something else."""
    return f"lora-{adapter}"


def is_draining(seat: Seat, status: AdapterStatus, wanted: Wanted) -> bool:
    is_done = seat.chosen and seat.serves(wanted[seat.pod])
    return not is_done and any(each.pod == seat.pod for each in status.drains)


def routes_of(seats: Sequence[Seat], status: AdapterStatus, wanted: Wanted) -> list[ReplicaView]:
    def is_routed(seat: Seat) -> bool:
        replica = seat.replica
        if replica.address is None or is_draining(seat, status, wanted):
            return False
        if not replica.controllable:
            # The fault may lie between us and the pod, so the kubelet's word counts.
            return bool(replica.pod_ready and seat.report and seat.report.routed)
        return seat.holding.answers and (seat.placed or replica.in_service)

    return [seat.replica for seat in seats if is_routed(seat)]
