"""Reads a Triton pod's address, target and memory budget from the pod and its node."""

import re
from collections.abc import Mapping

from triton_lora.api.addresses import host_port
from triton_lora.api.containers import (
    CommandLine,
    containers_of,
    gpus_of,
    is_sidecar,
    triton_container,
)
from triton_lora.api.memory import parse_size
from triton_lora.api.model import GROUP, Json
from triton_lora.api.pool import PoolSpec
from triton_lora.api.recipe import Target
from triton_lora.decide.capacity.gpus import gpu_label_of, gpu_memory
from triton_lora.decide.observation import ReplicaView
from triton_lora.identity.labels import JOB_LABEL

_GPU_ANNOTATION = f"{GROUP}/gpu"
_IMAGE_ANNOTATION = f"{GROUP}/image"
_EVACUATE_ANNOTATION = f"{GROUP}/evacuate"
# The rest is for CUDA's context and Triton's own pools.
_USABLE_SHARE = 0.9
_TRITONS_HTTP_PORT = 8000
_POOL_IN_SHARE = 2**29


def is_replica(pod: Json) -> bool:
    """Whether the operator manages this pod. A terminating one serves what it has."""
    metadata = pod["metadata"]
    ended = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
    ours = JOB_LABEL in metadata.get("labels", {})
    return not (ended or ours or metadata.get("deletionTimestamp"))


def read_pod(pod: Json, pool: PoolSpec, node_labels: Mapping[str, str]) -> ReplicaView:
    gpu_label = gpu_label_of(node_labels, pool.targets.gpu_label)
    node_gpu = node_labels[gpu_label] if gpu_label else None
    port, annotations = pool.grpc_port, pod["metadata"].get("annotations", {})
    container, status = triton_container(pod, port), pod.get("status", {})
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
        address=ip and host_port(ip, port),
        target=target if pod["spec"].get("nodeName") else None,
        pod_ready=any(ready),
        node=pod["spec"].get("nodeName"),
        budget=_budget(pool, target.gpu, gpu_memory(node_labels, container), container),
        runtime_class=pod["spec"].get("runtimeClassName"),
        evacuating=annotations.get(_EVACUATE_ANNOTATION) == "true",
        container=container,
        gpu_label=gpu_label,
        asks_for_gpu=bool(gpus_of(container)),
        other_http_port=_other_http_port(pod, container, pool.http_port),
    )


def _other_http_port(pod: Json, triton: Json, stated: int) -> int | None:
    """Reads the pod's spec, since a NetworkPolicy may keep the operator from the port itself."""
    containers = containers_of(pod)
    # Another container may be a proxy in front of Triton.
    proxies = (each for each in containers if each is not triton and not is_sidecar(each))
    if any(port["containerPort"] == stated for each in proxies for port in each.get("ports", [])):
        return None
    given = CommandLine.of(triton).values("--http-port")
    if given is None:
        named = (e["containerPort"] for e in triton.get("ports", []) if e.get("name") == "http")
        port = next(named, stated)
    else:
        port = int(given[-1]) if given and given[-1].isdecimal() else _TRITONS_HTTP_PORT
    return None if port == stated else port


def _budget(pool: PoolSpec, gpu: str | None, memory: int | None, container: Json) -> int | None:
    sizes = {each.gpu: each.size for each in pool.memory_budgets}
    if size := sizes.get(gpu) or sizes.get(None):
        return parse_size(size)
    given = CommandLine.of(container).given("--cuda-memory-pool-byte-size")
    sizes_given = (each.partition(":")[2] for each in given)
    pools = (int(each) for each in sizes_given if re.fullmatch("[0-9]{1,15}", each))
    beyond_share = max(max(pools, default=0) - _POOL_IN_SHARE, 0)
    return int(memory * _USABLE_SHARE) - beyond_share if memory else None
