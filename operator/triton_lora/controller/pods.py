"""What a pod's own record says about the Triton in it."""

from triton_lora.api.model import GROUP, Json
from triton_lora.api.pool import PoolSpec
from triton_lora.api.recipe import Target
from triton_lora.controller.labels import JOB_LABEL
from triton_lora.decide.observation import ReplicaView

_GPU_ANNOTATION = f"{GROUP}/gpu"
_IMAGE_ANNOTATION = f"{GROUP}/image"


def is_replica(pod: Json) -> bool:
    """A terminating pod is left alone: it serves what it has until it is gone."""
    metadata = pod["metadata"]
    ended = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
    ours = JOB_LABEL in metadata.get("labels", {})
    return not (ended or ours or metadata.get("deletionTimestamp"))


def read_pod(pod: Json, pool: PoolSpec, node_gpu: str | None) -> ReplicaView:
    port, annotations = pool.grpc_port, pod["metadata"].get("annotations", {})
    container, status = _triton_container(pod, port), pod.get("status", {})
    target = Target(
        image=annotations.get(_IMAGE_ANNOTATION) or pool.targets.image or container["image"],
        gpu=annotations.get(_GPU_ANNOTATION) or pool.targets.gpu or node_gpu,
    )
    states = status.get("containerStatuses", [])
    state: Json = next((each for each in states if each["name"] == container["name"]), {})
    ip = status.get("podIP") if "running" in state.get("state", {}) else None
    ready = (c["status"] == "True" for c in status.get("conditions", []) if c["type"] == "Ready")
    return ReplicaView(
        pod=pod["metadata"]["name"],
        incarnation=f"{pod['metadata']['uid']}/{state.get('restartCount', 0)}",
        address=ip and (f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"),
        target=target if pod["spec"].get("nodeName") else None,
        pod_ready=any(ready),
        node_has_gpu_label=node_gpu is not None,
    )


def _triton_container(pod: Json, port: int) -> Json:
    def likeness(container: Json) -> tuple[bool, bool, bool]:
        ports = (each["containerPort"] for each in container.get("ports", []))
        return port in ports, "tritonserver" in container["image"], "triton" in container["name"]

    containers: list[Json] = pod["spec"]["containers"]
    return max(containers, key=likeness)
