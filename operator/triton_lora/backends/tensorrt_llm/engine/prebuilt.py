"""A TensorRT-LLM engine, as its config.json describes it.

A key is required here where TensorRT-LLM's runtime requires it, so that an engine which could not
load is refused before a replica is asked to.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from triton_lora.api.model import Json
from triton_lora.api.recipe import Precision
from triton_lora.backends.tensorrt_llm.packing.pack import RuntimeLimits
from triton_lora.builder.llm.decoder import (
    CLASS_OF_FAMILY,
    Count,
    Decoder,
    Layers,
    first_problem,
    read_decoder,
    unsupported_family,
)
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex, TensorInfo
from triton_lora.lora.formats.dtypes import DTYPE_NAMES, STORED_AS
from triton_lora.lora.formats.files import read_json, require_contents

# A fused MLP, which is trtllm-build's default, applies these only as a pair.
_MLP_PAIR = ("mlp_h_to_4h", "mlp_gate")


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, defer_build=True)


class _Mapping(_Section):
    tp_size: Count
    pp_size: Count | None = None
    cp_size: Count | None = None


class _Quantization(_Section):
    kv_cache_quant_algo: str | None = None


class _Experts(_Section):
    num_experts: int


class _Pretrained(_Section):
    architecture: str
    dtype: Literal["float32", "float16", "bfloat16"]
    num_hidden_layers: Layers
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_size: Count | None = None
    hidden_size: Count
    intermediate_size: Count
    vocab_size: Count
    logits_dtype: Literal["float32", "float16"] | None = None
    mapping: _Mapping
    quantization: _Quantization
    moe: _Experts | None = None
    qwen_type: str | None = None


class _Plugins(_Section):
    gpt_attention_plugin: str | None
    remove_input_padding: bool
    paged_kv_cache: bool
    tokens_per_block: Count
    context_fmha: bool
    use_paged_context_fmha: bool
    lora_plugin: str | None
    use_fused_mlp: bool = True


class _Lora(_Section):
    max_lora_rank: int | None = None
    lora_target_modules: list[str] | None = None


class _Build(_Section):
    max_batch_size: Count
    max_input_len: Count
    max_seq_len: Count
    max_num_tokens: Count
    kv_cache_type: str | None = None
    plugin_config: _Plugins
    lora_config: _Lora


class Engine(_Section):
    version: str
    pretrained_config: _Pretrained
    build_config: _Build

    @property
    def precision(self) -> Precision:
        return next(p for p, name in DTYPE_NAMES.items() if name == self.pretrained_config.dtype)

    @property
    def tensor_parallelism(self) -> int:
        return self.pretrained_config.mapping.tp_size

    @property
    def max_input_length(self) -> int:
        """The longest prompt. With fused attention, the runtime ignores max_input_len."""
        build = self.build_config
        limit = build.max_num_tokens if build.plugin_config.context_fmha else build.max_input_len
        return min(limit, build.max_seq_len - 1)

    @property
    def lora(self) -> RuntimeLimits | None:
        """Its limits on runtime adapters, or None if it takes none."""
        lora = self.build_config.lora_config
        has_plugin = self.build_config.plugin_config.lora_plugin is not None
        if not (has_plugin and lora.max_lora_rank and lora.lora_target_modules):
            return None
        modules = tuple(lora.lora_target_modules)
        has_pair = set(_MLP_PAIR) <= set(modules) and "mlp_gate_up" not in modules
        ignored = (
            _MLP_PAIR if self.build_config.plugin_config.use_fused_mlp and not has_pair else ()
        )
        return RuntimeLimits(lora.max_lora_rank, modules, self.tensor_parallelism, ignored)

    @property
    def decoder(self) -> Decoder:
        model = self.pretrained_config
        families = {name.lower(): family for family, name in CLASS_OF_FAMILY.items()}
        family = families.get(model.architecture.lower())
        if model.architecture == "QWenForCausalLM":
            family = model.qwen_type
        if model.moe and model.moe.num_experts:
            raise unsupported_family(f"{model.architecture} with experts")
        if family not in CLASS_OF_FAMILY:
            raise unsupported_family(model.architecture)
        head_size = model.head_size or model.hidden_size // model.num_attention_heads
        return read_decoder(model.model_dump() | {"model_type": family, "head_dim": head_size})

    def require_lora(self) -> RuntimeLimits:
        if self.lora is None:
            raise Refusal(
                "EngineWithoutLora",
                "The base is an engine that was built without LoRA support, so it takes no "
                "adapter. Build it with --lora_plugin auto, --max_lora_rank and "
                "--lora_target_modules, or name the Hugging Face model as the base.",
            )
        return self.lora


def parse_engine(config: Json) -> Engine:
    if "builder_config" in config or config.get("version") in (None, "none"):
        raise _unusable("config.json has no version: it is in the legacy builder_config format")
    try:
        engine = Engine.model_validate(config)
    except ValidationError as error:
        raise _unusable(f"config.json {first_problem(error)}") from error
    build, mapping = engine.build_config, engine.pretrained_config.mapping
    plugins = build.plugin_config
    is_paged = plugins.paged_kv_cache or (build.kv_cache_type or "").lower() == "paged"
    for is_there, flag in (
        (plugins.gpt_attention_plugin is not None, "--gpt_attention_plugin auto"),
        (plugins.remove_input_padding, "--remove_input_padding enable"),
        (is_paged, "--kv_cache_type paged"),
    ):
        if not is_there:
            raise _unusable(f"build lacked {flag}, which in-flight batching needs")
    if (mapping.pp_size or 1) * (mapping.cp_size or 1) > 1:
        raise _unusable("pp_size or cp_size is above 1, and only tensor parallelism is served")
    return engine


def read_engine(folder: Path) -> Engine:
    engine = parse_engine(_config_in(folder))
    for rank in range(engine.tensor_parallelism):
        path = folder / f"rank{rank}.engine"
        if not (path.is_file() and path.stat().st_size):
            raise _unusable(
                f"{path.name} is missing or empty, and its tp_size is {engine.tensor_parallelism}"
            )
        require_contents(path, "UnusableEngine")
    return engine


def read_engine_index(folder: Path) -> BaseIndex:
    """Returns the index of the checkpoint that the engine was built from, by its config."""
    engine = read_engine(folder)
    decoder, dtype = engine.decoder, STORED_AS[engine.precision]
    return BaseIndex(
        config=decoder.model_dump() | {"architectures": [CLASS_OF_FAMILY[decoder.model_type]]},
        tensors={name: TensorInfo(shape=s, dtype=dtype) for name, s in decoder.shapes().items()},
        engine=_config_in(folder),
    )


def _config_in(folder: Path) -> Json:
    return read_json(folder / "config.json", "UnusableEngine")


def _unusable(problem: str) -> Refusal:
    return Refusal(
        "UnusableEngine",
        f"The engine's {problem}. Use all that the trtllm-build of the pool's image writes, or "
        "name the Hugging Face model as the base.",
    )
