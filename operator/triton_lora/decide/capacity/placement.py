"""Which pods an adapter with `spec.replicas` goes on. It leaves a pod only for a better one."""

from collections import Counter
from collections.abc import Sequence

from triton_lora.api.adapter import AdapterStatus, LoraAdapter
from triton_lora.decide.capacity.reservations import room_for, shortage
from triton_lora.decide.pods import AdapterPod
from triton_lora.decide.state import State
from triton_lora.identity.keys import fingerprint


def place(
    adapter: LoraAdapter, pods: Sequence[AdapterPod], status: AdapterStatus
) -> list[str] | None:
    count, first = adapter.spec.replicas, status.current or status.under_way
    if count is None:
        return None
    held = status.placement
    if held is None:
        held = [pod.name for pod in pods if pod.models.alias]
    nodes = Counter[str | None]()

    # No other pod can rank above these.
    kept = [pod for pod in pods if pod.name in held]
    if len(kept) == count and all(is_flawless(pod, status) for pod in kept):
        return sorted(pod.name for pod in kept)

    def rank(pod: AdapterPod) -> tuple[object, ...]:
        return (
            _flaws(pod, status),
            pod.name not in held,
            pod.models.alias is None,
            # Prefer pods without the candidate, or scaling down could leave only canaries.
            pod.points_at(status.under_way),
            nodes[pod.replica.node],
            pod.others.steady / (pod.replica.budget or 2**40),
            fingerprint(adapter.name, pod.name),
        )

    def could_take_it(pod: AdapterPod) -> bool:
        is_built = pod.model(first) is not None and pod.replica.controllable
        is_fit = _is_sound(pod, status) and room_for(pod, first) != "never"
        return is_built and (is_fit or pod.models.alias is not None)

    left, chosen = [e for e in pods if e.name in held or could_take_it(e)], list[str]()
    while left and len(chosen) < count:
        best = min(left, key=rank)
        left.remove(best)
        chosen.append(best.name)
        nodes[best.replica.node] += 1
    return sorted(chosen)


def shortfall(count: int | None, pods: Sequence[AdapterPod], status: AdapterStatus) -> State | None:
    """Why fewer pods were chosen than the spec asks for."""
    found, first = len(status.placement or ()), status.current or status.under_way
    if count is None or found >= count or first is None:
        return None
    others = [pod for pod in pods if pod.role == "unchosen" and pod.replica.in_service]
    summary = f"Only {found} of {count} replicas could be placed."
    if cause := shortage(others, first) or next(
        filter(None, (e.obstacle(first) for e in others)), None
    ):
        return State("stalled", cause.reason, f"{summary} {cause.message}")
    message = f"{summary} Add a ready pod to the pool, or lower spec.replicas."
    return State("troubled", "NotEnoughReplicas", message)


def is_flawless(pod: AdapterPod, status: AdapterStatus) -> bool:
    return not any(_flaws(pod, status))


def _flaws(pod: AdapterPod, status: AdapterStatus) -> tuple[bool, ...]:
    revisions = (status.current or status.under_way, status.under_way)
    return not _is_sound(pod, status), *(room_for(pod, each) == "never" for each in revisions)


def _is_sound(pod: AdapterPod, status: AdapterStatus) -> bool:
    replica = pod.replica
    # A pod that another adapter's drain has made unready still answers through our Service.
    is_up = replica.in_service or (replica.controllable and pod.models.alias is not None)
    # Its sidecar is bringing the adapter back, which a move would not do any sooner.
    is_up |= replica.filling and pod.placed and pod.role != "unchosen"
    is_barred = (
        replica.evacuating or pod.models.alias_state == "foreign" or pod.obstacle(status.current)
    )
    return is_up and not is_barred
