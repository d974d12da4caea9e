"""Everything that determines the bytes of a built model.

These models are hashed into store keys. A new field must be optional and default to None, or
every artifact that users have would be built again.
"""

from typing import Annotated, Literal

from pydantic import Field

from triton_lora.api.model import Model

Backend = Literal["tensorrt", "onnxruntime"]
Precision = Literal["fp32", "fp16"]
Task = Literal["text-classification", "feature-extraction"]


class EngineSettings(Model):
    backend: Backend | None = None
    """The Triton backend to build for. The default is the operator's `defaultBackend`."""
    precision: Precision = "fp32"
    """The type of the weights and the arithmetic. Floating-point inputs and outputs stay FP32."""
    max_batch_size: Annotated[int, Field(ge=1, le=4096)] = 8
    """The largest batch that a request may hold."""
    max_sequence_length: Annotated[int, Field(ge=2, le=1048576)] | None = None
    """The most tokens in a text input. The default comes from the model's config."""


class MergeOptions(Model):
    scale: Annotated[float, Field(ge=-100, le=100)] = 1.0
    """The adapter's strength: 1 is as it was trained."""


class Fit(Model):
    """What an adapter needs of the graph that is exported from its base."""

    task: Task
    """The task that the model is built for."""
    graph: dict[str, int] = {}
    """Config values that the adapter changes and that shape the graph, such as `num_labels`."""


class Recipe(Model):
    base: str
    """Digest of the base model's files."""
    adapter: str
    """Digest of the adapter's files."""
    options: MergeOptions
    """How the adapter is merged."""
    fit: Fit
    """The graph that the adapter needs."""
    engine: EngineSettings
    """The engine settings, with the backend filled in."""


class Target(Model):
    """What an engine is tied to."""

    image: str
    """The image of the Triton container."""
    gpu: str | None = None
    """The node's `nvidia.com/gpu.product` label, where it has one."""
    runtime: Literal["tensorrt-rtx"] | None = None
    """Set where TensorRT-RTX built the engine in place of TensorRT."""
