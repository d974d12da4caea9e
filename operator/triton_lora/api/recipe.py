"""Everything that determines the bytes of a built model.

These models are hashed into store keys. A new field must be optional and default to None, or
every artifact that users have would be built again.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from triton_lora.api.model import Json, Model

# The registry of backends: each name is a folder of `triton_lora.backends`.
Backend = Literal["tensorrt", "onnxruntime", "tensorrt-llm", "vllm"]
ONNX_BACKENDS = ("tensorrt", "onnxruntime")
Runtime = Literal["tensorrt-rtx", "stand-in"]
Component = Literal["unet", "transformer", "text_encoder", "text_encoder_2", "text_encoder_3"]
Precision = Literal["fp32", "fp16", "bf16"]
Task = Literal[
    "text-classification",
    "token-classification",
    "question-answering",
    "feature-extraction",
    "sentence-embedding",
    "causal-lm",
    "image-classification",
    "clip-text",
    "clip-text-with-projection",
    "diffusion-unet",
    "diffusion-transformer",
]


BatchSize = Annotated[int, Field(ge=1, le=4096)]
Tokens = Annotated[int, Field(ge=1, le=1048576)]
Pixels = Annotated[int, Field(ge=64, le=8192)]


ModuleName = Annotated[str, Field(max_length=200, pattern=r"^[A-Za-z0-9_]+(\.[A-Za-z0-9_]+)*$")]
ALL_MODULES = "all"
LARGEST_STACK = 8


class LoraSupport(Model):
    max_rank: Annotated[int, Field(ge=1, le=1024)] = 64
    """The highest rank that a runtime adapter may have. The ranks of a stack add up."""
    target_modules: Annotated[list[ModuleName], Field(min_length=1, max_length=64)] | None = None
    """The modules that runtime adapters may change, each by the end of its name as in PEFT, such as
    `q_proj`. `[all]` takes every linear and convolution layer. The default is the layers that
    trainers adapt by default."""


class EngineSettings(Model):
    backend: Backend | None = None
    """The Triton backend to build for. The default is the operator's `defaultBackend`."""
    stated_precision: Annotated[Precision | None, Field(alias="precision")] = None
    """The type of the weights and the arithmetic. Floating-point inputs and outputs stay FP32. The
    default is `fp32`. For `tensorrt-llm` and `vllm` it is `bf16` for a bf16 base and `fp16` for any
    other. `tensorrt-llm` refuses `fp32`, and so does `vllm` for runtime adapters on a GPU."""
    opt_batch_size: BatchSize | None = None
    """The batch size that TensorRT tunes for. The default is `maxBatchSize`."""
    max_batch_size: BatchSize = 8
    """The largest batch that a request may hold."""
    min_sequence_length: Tokens | None = None
    """The fewest tokens in a text input. The default is 1."""
    opt_sequence_length: Tokens | None = None
    """The sequence length that TensorRT tunes for. The default is 128, or the nearest allowed
    length."""
    max_sequence_length: Annotated[Tokens, Field(ge=2)] | None = None
    """The most tokens in a text input. The default is the model's own limit, up to 1024. For
    `tensorrt-llm` and `vllm` it counts the prompt and the answer, and the default goes up to
    4096."""
    text_pairs: bool | None = None
    """Whether a separator token in the input starts the second text of a pair, for models with
    segments such as BERT. The default is true, except for sentence-transformers embedding models.
    Set it to false if training joined the texts into one string."""
    min_image_size: Pixels | None = None
    """The shortest side, in pixels, of a diffusion model's image. The default is 64."""
    opt_image_size: Pixels | None = None
    """The image side, in pixels, that TensorRT tunes for. The default is the model's training
    size."""
    max_image_size: Annotated[Pixels, Field(ge=128)] | None = None
    """The longest side, in pixels, of a diffusion model's image. The default is its training
    size."""
    max_num_tokens: Tokens | None = None
    """For `tensorrt-llm` and `vllm`: the most tokens in one step, over all requests. The default is
    8192, or for `tensorrt-llm` the `maxSequenceLength` if that is more."""
    tensor_parallelism: Annotated[int, Field(ge=1, le=16)] | None = None
    """For `tensorrt-llm` and `vllm`: how many of a pod's GPUs the model is split across. The
    default is 1."""
    lora: LoraSupport | None = None
    """The ranks and modules that the shared engine accepts from runtime adapters."""

    @model_validator(mode="before")
    @classmethod
    def _with_default_precision(cls, given: Any) -> Any:
        """Fills in fp32 for the ONNX backends, so that omitting it gives the same store keys."""
        if isinstance(given, dict) and given.get("backend") in ONNX_BACKENDS:
            stated = given.get("precision") or given.get("stated_precision")
            return given | {"precision": stated or "fp32"}
        return given

    @property
    def precision(self) -> Precision:
        """The precision of an ONNX graph. For a language model, see `llm_precision`."""
        return self.stated_precision or "fp32"


class MergeOptions(Model):
    scale: Annotated[float, Field(ge=-100, le=100)] = 1.0
    """The adapter's strength. At 1, it is applied as it was trained."""
    alpha: Annotated[float, Field(gt=0, le=65536)] | None = None
    """The LoRA alpha used in training, for a file that does not record it. For diffusion adapters,
    the default is the rank."""
    skip_components: Annotated[list[Component], Field(max_length=5)] | None = None
    """Parts of a diffusion adapter to leave out, such as `text_encoder` when the base is a UNet."""


class PrebuiltEngine(Model):
    precision: Precision
    """The type of the engine's weights."""
    tensor_parallelism: int
    """How many GPUs the engine is split across."""


Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal[
    "Identity", "Tanh", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Softplus", "Mish"
]
Width = Annotated[int, Field(ge=1, le=65536)]


class SentenceLayer(Model):
    kind: Literal["Dense", "LayerNorm", "Normalize"]
    """The module's class in sentence-transformers."""
    inputs: Width | None = None
    """The layer's input width."""
    outputs: Width | None = None
    """The layer's output width."""
    bias: bool | None = None
    """Whether a Dense layer has a bias."""
    activation: Activation | None = None
    """A Dense layer's activation, as torch names it."""
    residual: bool | None = None
    """Whether a Dense layer adds its input to its output."""
    base_folder: str | None = None
    """The base's folder with the layer's weights. Absent if they come from the adapter."""


class SentenceModules(Model):
    pooling: list[Pooling]
    """The pooling modes. Their results are concatenated."""
    layers: list[SentenceLayer]
    """The layers that follow the pooling, in order."""
    truncate_dim: Width | None = None
    """The width that the embedding is truncated to."""


class Fit(Model):
    """What an adapter requires of the graph that is exported from its base."""

    task: Task
    """The task that the model is built for."""
    definition: int | None = None
    """The version of the task's definition. An operator release that corrects the task raises
    it."""
    graph: dict[str, int] = {}
    """Config values that the adapter changes and that shape the graph, such as `num_labels`."""
    settings: str | None = None
    """Other config values that training changed, such as the rope scaling, as a JSON object."""
    sentence: SentenceModules | None = None
    """What sentence-transformers runs after the transformer, as modules.json lists it."""
    prebuilt: PrebuiltEngine | None = None
    """Set if the base is a prebuilt engine. These values then override the engine settings."""
    quantised: bool | None = None
    """True if the base's weights are quantised, so that samples take the place of probes."""

    def config_of(self, base: Json) -> Json:
        """Returns the base's config.json with the adapter's changes applied."""
        settings: Json = json.loads(self.settings or "{}")
        return base | settings | self.graph


class Stacked(Model):
    adapter: str
    """Digest of this adapter's files."""
    options: MergeOptions
    """How this adapter is applied."""


class Recipe(Model):
    base: str
    """Digest of the base model's files."""
    adapter: str
    """Digest of the adapter's files."""
    options: MergeOptions
    """How the adapter is merged."""
    fit: Fit
    """What the adapter requires of the model's graph."""
    engine: EngineSettings
    """The engine settings, with the backend filled in."""
    mode: Literal["Runtime"] | None = None
    """`Runtime` if a shared engine applies the adapter per request. Absent for a merged adapter."""
    stack: list[Stacked] | None = None
    """Further adapters that are added to the first."""
    scale_per_request: bool | None = None
    """True if the model takes the input `lora_scale`."""

    @property
    def adapters(self) -> list[str]:
        """The digests of the adapter and of its stack."""
        return [self.adapter, *(each.adapter for each in self.stack or ())]

    @property
    def takes_factors(self) -> bool:
        """Whether it is served by an ONNX or TensorRT engine that takes factors as an input."""
        return self.mode is not None and self.engine.backend in ONNX_BACKENDS

    @property
    def precision(self) -> Precision | None:
        """The precision, or None if a language model uses that of its base's weights."""
        return self.fit.prebuilt.precision if self.fit.prebuilt else self.engine.stated_precision

    @property
    def tensor_parallelism(self) -> int:
        return (self.fit.prebuilt or self.engine).tensor_parallelism or 1


class Target(Model):
    """The GPU type and Triton image that an engine is built for."""

    image: str
    """The image of the Triton container."""
    gpu: str | None = None
    """The GPU type, if it is known."""
    tensorrt: str | None = None
    """The image's TensorRT version, if the pool's `builders` state it."""
    runtime: Runtime | None = None
    """Set if the engine was built by TensorRT-RTX instead of TensorRT, or by the sandbox's stand-in
    instead of TensorRT-LLM."""
    llmapi: bool | None = None
    """True if the pool's `builders` ask for `llmapi`, which serves the merged checkpoint."""


ANY_TARGET = Target(image="any")
"""The target of files that suit every replica."""
