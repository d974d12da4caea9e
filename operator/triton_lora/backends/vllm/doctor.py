"""What a pool needs for the backend vllm."""

from triton_lora.api.containers import gpus_of, triton_container
from triton_lora.api.model import Json
from triton_lora.backends.checks import BackendPool, Finding, by_kind_of_pod, check_router
from triton_lora.backends.releases import llm_release_of

# It has vLLM 0.24, the oldest release whose interface the engine model was compared with.
_OLDEST = "26.07"
_FIX = f"Use the image {_OLDEST}-vllm-python-py3 or a later one, or your own with vLLM."


def check_pool(pool: BackendPool) -> list[Finding]:
    tritons = {e["metadata"]["name"]: triton_container(e, pool.spec.grpc_port) for e in pool.pods}
    findings = [(pod, _image(each["image"])) for pod, each in tritons.items()]
    if pool.ranks > 1:
        findings += [(pod, _gpus(each, pool.ranks)) for pod, each in tritons.items()]
    return [*by_kind_of_pod(findings), *check_router(pool)]


def _image(image: str) -> Finding:
    check = "vLLM image"
    if "vllm" not in image:
        return Finding(check, "warning", f"The name {image} does not say that it has vLLM.", _FIX)
    if (llm_release_of(image) or _OLDEST) < _OLDEST:
        return Finding(check, "warning", f"{image} is older than {_OLDEST}.", _FIX)
    return Finding(check, "pass", f"{image} is meant for it.")


def _gpus(triton: Json, ranks: int) -> Finding:
    check, count = "vLLM GPUs", sum(gpus_of(triton).values())
    message = f"A base takes {ranks} GPUs, and Triton asks for {count}."
    if count >= ranks:
        return Finding(check, "pass", message)
    return Finding(check, "fail", message, "Give the pods more, or lower engine.tensorParallelism.")
