"""The rules that the backends which generate text have in common."""

from triton_lora.api.pool import TritonPool
from triton_lora.api.recipe import EngineSettings
from triton_lora.api.serving import ServingSettings
from triton_lora.backends.interface import Rules
from triton_lora.errors import Refusal
from triton_lora.identity.manifests import EngineFacts


class TextRules(Rules):
    generates_text = True

    def require_servable(self, engine: EngineSettings, pool: TritonPool) -> None:
        if pool.spec.sidecar is None:
            raise Refusal(
                "SidecarNeeded",
                f"The backend {engine.backend} reads its model from a local path. Give Triton's "
                f"pods the sidecar, and set spec.sidecar of the TritonPool {pool.name}.",
            )


def kv_cache_tokens(facts: EngineFacts, serving: ServingSettings) -> int:
    """Never too few for one request of the greatest length."""
    wanted = serving.kv_cache_tokens or facts.max_batch_size * facts.max_sequence_length
    return max(wanted, facts.max_sequence_length)
