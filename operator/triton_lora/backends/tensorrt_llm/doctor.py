"""What a pool needs for the backend tensorrt-llm."""

from collections.abc import Iterator

from triton_lora.api.containers import triton_container
from triton_lora.api.model import Json
from triton_lora.api.pool import Builder
from triton_lora.backends.checks import (
    BackendPool,
    Finding,
    by_kind_of_pod,
    check_router,
)
from triton_lora.backends.releases import llm_release_of
from triton_lora.backends.tensorrt_llm.rules import orchestrates, uses_llmapi
from triton_lora.decide.replicas import read_pod

_ORCHESTRATE = (
    "Start a single tritonserver, alone or under `mpirun -n 1`, with TRTLLM_ORCHESTRATOR=1 in its "
    "env. In the pool's chart, set tensorrtLlm.orchestrator."
)
# This release has TensorRT-LLM 1.2.1. From 1.3 on there is no trtllm-build.
_LAST_WITH_LLM_ENGINES = "26.07"


def check_pool(pool: BackendPool) -> list[Finding]:
    findings = by_kind_of_pod(
        (pod["metadata"]["name"], each) for pod in pool.pods for each in _check_pod(pod, pool)
    )
    return sorted([*findings, *check_router(pool)], key=lambda each: each.check)


def _check_pod(pod: Json, pool: BackendPool) -> Iterator[Finding]:
    spec, is_stand_in = pool.spec, pool.runtime is not None
    triton, target = triton_container(pod, spec.grpc_port), read_pod(pod, spec, {}).target
    image = target.image if target else triton["image"]
    if not is_stand_in:
        yield _image(image, spec.builder_for(image))
    if (pool.ranks > 1 or not is_stand_in) and not uses_llmapi(image, spec):
        yield _orchestrator(triton, pool.ranks)


def _image(image: str, builder: Builder | None) -> Finding:
    check = "LLM image"
    # The tag is enough for a warning. Only a build can tell for sure.
    is_later = (llm_release_of(image) or "") > _LAST_WITH_LLM_ENGINES
    if is_later and (builder is None or builder.llmapi is None):
        return Finding(
            check,
            "warning",
            f"{image} is later than 26.07, the last release known to have engines.",
            "Use 26.07-trtllm-python-py3, or set llmapi for this image in spec.builders: true "
            "to serve merged checkpoints, or false if it has engines.",
        )
    if "trtllm" in image or builder:
        return Finding(check, "pass", f"{image} is meant for it.")
    message = f"The name {image} does not say that it has TensorRT-LLM."
    fix = "Use a -trtllm-python-py3 image, or name this one in spec.builders."
    return Finding(check, "warning", message, fix)


def _orchestrator(triton: Json, ranks: int) -> Finding:
    check = "LLM ranks"
    if orchestrates(triton):
        return Finding(check, "pass", "Triton starts them itself.")
    if ranks == 1:
        message = "An update puts two engines into one process, which NVIDIA does not support."
        return Finding(check, "warning", message, _ORCHESTRATE)
    message = f"A base takes {ranks} GPUs, and Triton cannot load such an engine while it runs."
    return Finding(check, "fail", message, _ORCHESTRATE)
