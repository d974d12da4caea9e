"""What a node's labels and a pod's resources say about the pod's GPU."""

import re
from collections.abc import Mapping

from triton_lora.api.containers import gpus_of
from triton_lora.api.model import Json

NVIDIA_LABEL = "nvidia.com/gpu.product"
GKE_LABEL = "cloud.google.com/gke-accelerator"
SERVING_ON_CPU = "ServingOnCpu"
GPU_ADVICE = (
    "Check the node's driver and the pod's runtimeClassName: `triton-lora doctor` looks at both."
)

_GKE_PARTITION_LABEL = "cloud.google.com/gke-gpu-partition-size"
_GIGABYTES = re.compile(r"[-.]([0-9]+)gb")
# GKE has no label for the memory. These are its types whose names do not give it.
_GKE_GIGABYTES = {
    "nvidia-tesla-p4": 8,
    "nvidia-tesla-t4": 16,
    "nvidia-tesla-p100": 16,
    "nvidia-tesla-v100": 16,
    "nvidia-l4": 24,
    "nvidia-tesla-a100": 40,
    "nvidia-rtx-pro-6000": 96,
    "nvidia-b200": 180,
}


def gpu_label_of(node_labels: Mapping[str, str], configured: str) -> str | None:
    """Returns the node label that names the GPU. GKE's is tried only in place of the default."""
    labels = (configured, GKE_LABEL) if configured == NVIDIA_LABEL else (configured,)
    return next((label for label in labels if node_labels.get(label)), None)


def gpu_memory(node_labels: Mapping[str, str], container: Json) -> int | None:
    """The bytes of one of the container's GPUs or slices."""
    # Under the mixed MIG strategy, the node's gpu.memory is that of the whole card.
    resource = next((name for name in gpus_of(container) if "/mig-" in name), "nvidia.com/gpu")
    mebibytes = node_labels.get(f"{resource.removesuffix('.shared')}.memory", "")
    if mebibytes.isdecimal():
        return int(mebibytes) * 2**20
    gke_type = node_labels.get(GKE_LABEL, "")
    named = _GIGABYTES.search(f"{resource} {node_labels.get(_GKE_PARTITION_LABEL, '')} {gke_type}")
    gigabytes = int(named[1]) if named else _GKE_GIGABYTES.get(gke_type.removesuffix("-vws"))
    # In powers of ten, since cards have a little less than their name in powers of two.
    return gigabytes and gigabytes * 10**9


def serving_on_cpu(pods: str) -> str:
    return (
        f"Pod {pods} asks for a GPU, but its Triton has found none and runs models on the CPU. "
        f"{GPU_ADVICE} To serve on the CPU, ask for no GPU."
    )
