"""Which replicas an adapter's Service sends requests to."""

from collections.abc import Sequence

from triton_lora.api.adapter import AdapterStatus
from triton_lora.decide.observation import ReplicaView
from triton_lora.decide.pods import AdapterPod
from triton_lora.decide.rollout.drains import Wanted


def service_name(adapter: str) -> str:
    """Returns the Service's name. The prefix keeps an adapter from taking another's name."""
    return f"lora-{adapter}"


def is_draining(pod: AdapterPod, status: AdapterStatus, wanted: Wanted) -> bool:
    is_done = pod.role != "unchosen" and pod.serves(wanted[pod.name])
    return not is_done and any(each.pod == pod.name for each in status.drains)


def routes_of(
    pods: Sequence[AdapterPod], status: AdapterStatus, wanted: Wanted
) -> list[ReplicaView]:
    def is_routed(pod: AdapterPod) -> bool:
        replica = pod.replica
        if replica.address is None or is_draining(pod, status, wanted):
            return False
        if not replica.controllable:
            # Only the operator may be cut off from the pod, so trust the kubelet's readiness.
            return bool(replica.pod_ready and pod.report and pod.report.routed)
        return pod.models.answers and not pod.lacks_engine and (pod.placed or replica.in_service)

    return [pod.replica for pod in pods if is_routed(pod)]
