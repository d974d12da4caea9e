"""The pure rules of the backend vllm."""

import math

from triton_lora.api.conditions import Failure
from triton_lora.api.containers import gpus_of
from triton_lora.api.model import Json
from triton_lora.api.pool import PoolSpec
from triton_lora.api.recipe import ANY_TARGET, Recipe, Target
from triton_lora.api.serving import LoraCache, ServingSettings
from triton_lora.backends.interface import JobSize
from triton_lora.backends.text import TextRules, kv_cache_tokens
from triton_lora.identity.manifests import EngineFacts

_USUAL_SLOTS = 16
# vLLM's block on a CPU. On a GPU it is smaller.
_BLOCK_TOKENS = 128
# The engine's own CUDA context, its CUDA graphs and its sampler.
_PROCESS_BYTES = 3 * 2**29
# The weights, and a share for one step's activations.
_BYTES_PER_WEIGHT_BYTE = 1.15


class VllmRules(TextRules):
    needs_gpu = False
    # Its engine model sends signs of life, which the router passes on.
    longest_silence = 30.0

    def target(self, server: Target, pool: PoolSpec) -> Target:
        return ANY_TARGET

    def build_size(self, fp32_bytes: int, served_bytes: int) -> JobSize:
        # On disk: the merged model in fp32 for the probes, and then in the engine's type.
        return JobSize(self.packing_size(fp32_bytes), fp32_bytes)

    def packing_size(self, fp32_bytes: int) -> float:
        # The weights are mapped from their files. The embedding is the largest that is widened.
        return fp32_bytes / 4

    def unloadable(
        self, recipe: Recipe, target: Target, pod: str, container: Json
    ) -> Failure | None:
        if not (recipe.mode and recipe.precision == "fp32" and gpus_of(container)):
            return None
        message = (
            f"The BaseModel's engine.precision is fp32, and pod {pod} has a GPU, on which vLLM "
            "applies adapters only in 16 bits. Remove it, or set it to bf16 or fp16."
        )
        return Failure(reason="UnsupportedPrecision", message=message)

    def engine_memory(
        self, facts: EngineFacts, size: int, serving: ServingSettings, target: Target
    ) -> int:
        assert facts.vllm
        weights = facts.vllm.weight_bytes * _BYTES_PER_WEIGHT_BYTE / facts.tensor_parallelism
        # Each GPU holds one of an adapter's two factors whole, so this is a little too much.
        adapters = adapter_slots(facts, serving) * (facts.largest_lora_bytes or 0)
        return int(weights + kv_cache_bytes(facts, serving) + adapters + _PROCESS_BYTES)


RULES = VllmRules()


def adapter_slots(facts: EngineFacts, serving: ServingSettings) -> int:
    """How many adapters the engine holds at once."""
    stated = (serving.lora_cache or LoraCache()).max_adapters
    return stated or min(facts.max_batch_size, _USUAL_SLOTS)


def kv_cache_bytes(facts: EngineFacts, serving: ServingSettings) -> int:
    """On each GPU. vLLM keeps one block for itself, and a sliding window takes another."""
    blocks = math.ceil(kv_cache_tokens(facts, serving) / _BLOCK_TOKENS) + 2
    return blocks * _BLOCK_TOKENS * facts.kv_bytes_per_token // facts.tensor_parallelism
