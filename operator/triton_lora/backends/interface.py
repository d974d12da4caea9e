"""What the operator asks of a backend."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from triton_lora.api.adapter import Revision
from triton_lora.api.conditions import Failure
from triton_lora.api.model import Json
from triton_lora.api.pool import PoolSpec, TritonPool
from triton_lora.api.recipe import EngineSettings, LoraSupport, Recipe, Target
from triton_lora.api.serving import ServingSettings
from triton_lora.identity.manifests import Artifact, EngineFacts
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.signature import Signature


class JobSize(NamedTuple):
    """In bytes."""

    memory: float
    disk: float


class Rules:
    """A backend's pure rules. It overrides those in which it differs."""

    generates_text = False
    """It builds from the checkpoint, not from an ONNX export, and serves through the router."""
    needs_gpu = True
    """Its models load only on a GPU, and its builds run in a builder image of its own."""
    longest_silence = 600.0
    """The seconds for which a text model that works may send nothing, as while a request waits."""

    def engine_settings(self, engine: EngineSettings, is_runtime: bool) -> EngineSettings:
        """Returns the settings as they go into a recipe."""
        # What runtime adapters need must not rebuild the merged ones.
        return engine.replace(lora=engine.lora or LoraSupport() if is_runtime else None)

    def require_servable(self, engine: EngineSettings, pool: TritonPool) -> None:
        """Refuses a pool that lacks what the backend needs."""

    def require_safe(self, engine: EngineSettings, serving: Revision) -> None:
        """Refuses settings that an earlier release accepted for this base, and must not have."""

    def target(self, server: Target, pool: PoolSpec) -> Target:
        """Returns what a build for pods of this image and GPU type is tied to."""
        return server

    def builder_release(self, server_image: str) -> str | None:
        """Returns NVIDIA's release of the builder image that suits a Triton image."""
        return None

    def builds_on_gpu(self, target: Target) -> bool:
        return self.needs_gpu

    def build_size(self, fp32_bytes: int, served_bytes: int) -> JobSize:
        """Estimates what a build takes beyond its downloads, from the sizes of the weights."""
        raise NotImplementedError

    def packing_size(self, fp32_bytes: int) -> float:
        """Estimates the memory in which a language model's runtime adapter gets its probes."""
        return 0

    def unbuildable(self, recipe: Recipe, target: Target) -> Failure | None:
        return None

    def unloadable(
        self, recipe: Recipe, target: Target, pod: str, container: Json
    ) -> Failure | None:
        """Returns why a Triton that was started in this way cannot load the model."""
        return None

    def engine_memory(
        self, facts: EngineFacts, size: int, serving: ServingSettings, target: Target
    ) -> int:
        """Estimates the bytes on each GPU of an engine that generates text."""
        raise NotImplementedError

    def mismatch(self, load_error: str, artifact: Artifact) -> Failure | None:
        """Names the cause where the runtime says that a model was built for something else."""
        return None


@dataclass(frozen=True)
class ServedModel:
    """The Triton model that computes: a revision, or the engine behind the router."""

    name: str
    signature: Signature
    serving: ServingSettings
    llm: EngineFacts | None = None
    repository: str = ""
    """The absolute path of Triton's repository, for a backend that opens files itself."""
    revision: str | None = None
    """Its id, for a model that clients call without an alias."""


class Serve(Protocol):
    def model_folder(self, model: ServedModel) -> ModelFolder: ...
