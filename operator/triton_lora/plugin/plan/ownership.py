"""What the other pools of its namespace would leave to a pool."""

from collections.abc import Sequence
from dataclasses import replace

from triton_lora.api.pool import TritonPool
from triton_lora.decide import ownership
from triton_lora.decide.state import State, some
from triton_lora.plugin.surroundings import Fleet


def among_pools(fleet: Fleet, others: Sequence[TritonPool]) -> tuple[Fleet, State | None]:
    """The fleet without the pods that others hold, and the conflict that would be reported."""
    pool, holdings = fleet.pool, ownership.holdings_of(fleet.pool)
    neighbours = [ownership.holdings_of(each) for each in others]
    kept, lost = [], []
    for pod in fleet.pods or ():
        name, labels = pod["metadata"]["name"], pod["metadata"].get("labels", {})
        if ownership.pod_owner(name, labels, holdings, neighbours) is holdings:
            kept.append(pod)
        else:
            lost.append(name)
    if lost:
        message = f"Pod {some(lost)} belongs to another TritonPool: change spec.selector."
        return replace(fleet, pods=kept), State("stalled", ownership.POD_TAKEN, message)
    for rival in ownership.store_rivals(holdings, neighbours):
        if ownership.place_of(rival.pool).endpoint == ownership.place_of(pool).endpoint:
            return fleet, State(
                "stalled", ownership.STORE_TAKEN, ownership.store_taken(pool, rival.pool)
            )
    return fleet, None
