"""The pure rules of the backend tensorrt-llm."""

import re

from triton_lora.api.adapter import Revision
from triton_lora.api.conditions import Failure
from triton_lora.api.containers import command_line
from triton_lora.api.model import Json
from triton_lora.api.pool import PoolSpec
from triton_lora.api.recipe import EngineSettings, Recipe, Target
from triton_lora.api.serving import LoraCache, ServingSettings
from triton_lora.backends.interface import JobSize
from triton_lora.backends.releases import llm_release_of
from triton_lora.backends.tensorrt.rules import TensorRtRules
from triton_lora.backends.text import TextRules, kv_cache_tokens
from triton_lora.errors import Refusal
from triton_lora.identity.manifests import EngineFacts

# Triton's backend always sets up the transfer of key-value caches between servers. That takes up
# to three buffers of 512 MiB on each GPU, which nothing here uses.
TRANSFER_BUFFER_BYTES = 3 * 2**29
# An adapter does not fill the cache's pages to the last value.
_CACHE_BYTES_PER_LORA_BYTE = 1.25
_LARGEST_FRACTION = 0.9
# The weights, and a quarter as much again for activations.
_BYTES_PER_FILE_BYTE = 1.25
_MPI = re.compile(r"\b(mpirun|mpiexec)\b(.*)", re.DOTALL)
_RANKS = re.compile(r"\s--?(?:n|np|c)[\s=]+(\S+)")
_VARIABLE = re.compile(r"\b(TRTLLM_ORCHESTRATOR\w*)=[\"']?(\w*)")
# NVIDIA's launch script runs mpirun with that many ranks, and sets the variables itself.
_LAUNCHER = "launch_triton_server.py"
_WORLD_SIZE = re.compile(r"--world_size[\s=]+(\S+)")


class TensorRtLlmRules(TextRules, TensorRtRules):
    matching_builder = "a builder of the same release"

    def require_safe(self, engine: EngineSettings, serving: Revision) -> None:
        if engine.stated_precision == "fp32" and not serving.recipe.fit.prebuilt:
            raise Refusal(
                "UnsupportedPrecision",
                "The BaseModel's engine.precision is fp32, in which a TensorRT-LLM batch with two "
                "adapters can end the server. Remove it to get the base's own 16-bit type, or set "
                "it to bf16 or fp16.",
            )

    def target(self, server: Target, pool: PoolSpec) -> Target:
        return server.replace(llmapi=uses_llmapi(server.image, pool) or None)

    def builder_release(self, server_image: str) -> str | None:
        return llm_release_of(server_image)

    def builds_on_gpu(self, target: Target) -> bool:
        # For llmapi the Job only merges, and copies NVIDIA's model out of the image.
        return not target.llmapi

    def build_size(self, fp32_bytes: int, served_bytes: int) -> JobSize:
        # On disk, in 16 bits: the merged checkpoint, NVIDIA's conversion of it, and the engine.
        return JobSize(fp32_bytes, 1.5 * fp32_bytes)

    def unbuildable(self, recipe: Recipe, target: Target) -> Failure | None:
        if not (target.llmapi and recipe.mode):
            return None
        message = (
            f"The TritonPool's builders set llmapi for {target.image}, and runtime adapters need "
            "an engine. Use Merged, or an image that has engines, such as that of 26.07, without "
            "llmapi."
        )
        return Failure(reason="RuntimeUnsupported", message=message)

    def unloadable(
        self, recipe: Recipe, target: Target, pod: str, container: Json
    ) -> Failure | None:
        # In leader mode the other ranks are processes that mpirun started with the server.
        if recipe.tensor_parallelism == 1 or target.llmapi or orchestrates(container):
            return None
        message = (
            f"The engine takes {recipe.tensor_parallelism} GPUs, and Triton on pod {pod} "
            "cannot load such a one while it runs. Start a single tritonserver, alone or under "
            "`mpirun -n 1`, with TRTLLM_ORCHESTRATOR=1 in its container's env, and retry. For "
            "leader mode, start new pods on the output of `triton-lora export`."
        )
        return Failure(reason="ReloadUnsupported", message=message)

    def engine_memory(
        self, facts: EngineFacts, size: int, serving: ServingSettings, target: Target
    ) -> int:
        weights = size * _BYTES_PER_FILE_BYTE / facts.tensor_parallelism
        has_buffers = not (facts.llmapi or target.runtime)
        later = kv_cache_bytes(facts, serving) + (TRANSFER_BUFFER_BYTES if has_buffers else 0)
        # The adapters' cache takes a share of whatever is free after the weights, and so also of
        # the room for a successor. An engine therefore counts as half of what the two need.
        left = 1 - lora_gpu_fraction(facts, serving)
        successor = weights + later / left
        return int((weights + (later + successor) / left) / 2)


RULES = TensorRtLlmRules()


def kv_cache_bytes(facts: EngineFacts, serving: ServingSettings) -> float:
    """On each GPU."""
    return kv_cache_tokens(facts, serving) * facts.kv_bytes_per_token / facts.tensor_parallelism


def lora_gpu_fraction(facts: EngineFacts, serving: ServingSettings) -> float:
    """The share of the free memory that the adapters' cache takes once the weights are loaded.

    The backend takes no size for it, and fails to load unless it holds one largest adapter. The
    key-value cache and the transfer buffers come later, so their memory is still free. This share
    is therefore enough on any GPU that has room for the engine.
    """
    if not facts.largest_lora_bytes:
        return 0
    needed = facts.largest_lora_bytes * _CACHE_BYTES_PER_LORA_BYTE
    least = needed / (needed + kv_cache_bytes(facts, serving) + TRANSFER_BUFFER_BYTES)
    return min(max((serving.lora_cache or LoraCache()).gpu_fraction, least), _LARGEST_FRACTION)


def uses_llmapi(image: str, pool: PoolSpec) -> bool:
    builder = pool.builder_for(image)
    return bool(builder and builder.llmapi)


def orchestrates(container: Json) -> bool:
    """Whether Triton starts workers for each engine. If not, its ranks are fixed at the start."""
    line = command_line(container)
    variables = {each["name"]: each.get("value") for each in container.get("env", [])}
    variables |= dict(_VARIABLE.findall(line))
    is_on = variables.get("TRTLLM_ORCHESTRATOR") == "1"
    spawns = variables.get("TRTLLM_ORCHESTRATOR_SPAWN_PROCESSES", "1") == "1"
    if _LAUNCHER in line and "--multi-model" in line:
        is_on, spawns = True, "--disable-spawn-processes" not in line
    return is_on and spawns and _is_one_rank(line)


def _is_one_rank(line: str) -> bool:
    if _LAUNCHER in line:
        return set(_WORLD_SIZE.findall(line)) <= {"1"}
    # Without a count, mpirun starts a rank for each core. A colon begins a further program.
    mpi = _MPI.search(line)
    return mpi is None or (_RANKS.findall(mpi[2])[:1] == ["1"] and ":" not in mpi[2].split())
