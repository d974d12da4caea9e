"""A decoder of any family as transformers builds it, and the limits of its engine."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.pytorch_utils import Conv1D

from triton_lora.api.recipe import ALL_MODULES, EngineSettings, LoraSupport, Precision
from triton_lora.builder.llm.limits import (
    LONGEST_DEFAULT,
    TOKENS_PER_STEP,
    invalid_settings,
    require_room_for_probes,
)
from triton_lora.builder.llm.precision import llm_precision
from triton_lora.errors import Refusal
from triton_lora.identity.manifests import EngineFacts, VllmFacts
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.formats.dtypes import DTYPE_NAMES, STORAGE, STORED_AS

# vLLM has kernels for these.
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# vLLM refuses to run these in fp16, in which they overflow.
_NEVER_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
# vLLM's router of experts takes no adapter.
_ROUTERS = ("gate", "router", "shared_expert_gate")
_MOST_LAYERS = 1024


def vllm_precision(base: BaseIndex, stated: Precision | None) -> Precision:
    dtype = base.config.get("dtype") or base.config.get("torch_dtype")
    if base.quantised:
        return stated or ("bf16" if dtype == DTYPE_NAMES["bf16"] else "fp16")
    if base.config.get("model_type") not in _NEVER_FP16:
        return llm_precision(base, stated)
    if stated == "fp16":
        raise Refusal(
            "UnsupportedPrecision",
            f"engine.precision is fp16, in which {base.config['model_type']} overflows. Remove it.",
        )
    return stated or "bf16"


def empty_model(config: Any) -> Any:
    """Builds the model in fp32, with its buffers and with parameters that take no memory."""

    def on_meta(module: Any, name: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), False)

    with register_module_parameter_registration_hook(on_meta):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        ).eval()


@dataclass(frozen=True)
class Architecture:
    index: BaseIndex

    @cached_property
    def model(self) -> Any:
        settings = {k: v for k, v in self.index.config.items() if k != "quantization_config"}
        try:
            config = transformers.AutoConfig.for_model(**settings)
            if config.get_text_config().num_hidden_layers > _MOST_LAYERS:
                raise ValueError(f"it has more than {_MOST_LAYERS} layers")
            return empty_model(config)
        except Exception as error:  # each family checks its config in its own way
            raise Refusal(
                "UnsupportedBase",
                f"transformers cannot build a language model from the base's config.json: "
                f"{error!s:.300}. Restore the file as it was saved, or use another base.",
            ) from error

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @cached_property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each layer that can take an adapter, by the module's name."""
        head, layers = self.model.get_output_embeddings(), {}
        for name, module in self.model.named_modules():
            is_linear = isinstance(module, torch.nn.Linear | Conv1D)
            if is_linear and module is not head and last_part(name) not in _ROUTERS:
                rows, columns = module.weight.shape
                layers[name] = (columns, rows) if isinstance(module, Conv1D) else (rows, columns)
        return layers

    def lora_modules(self, settings: EngineSettings) -> list[str]:
        known = sorted(set(map(last_part, self.linear_layers)))
        names = (settings.lora or LoraSupport()).target_modules or [ALL_MODULES]
        if unknown := set(names) - {ALL_MODULES, *known}:
            raise invalid_settings(
                f"lora.targetModules has {min(unknown)}. Choose from {', '.join(known)}"
            )
        return known if ALL_MODULES in names else sorted(set(names))

    def facts(
        self, settings: EngineSettings, end_ids: list[int], stored_bytes: int = 0
    ) -> EngineFacts:
        """Works out the engine's limits, or refuses the settings.

        `stored_bytes` is the size of a quantised base's files.
        """
        precision = vllm_precision(self.index, settings.stated_precision)
        size, length = STORAGE[STORED_AS[precision]].itemsize, self._length(settings)
        step = settings.max_num_tokens or TOKENS_PER_STEP
        if step < settings.max_batch_size:
            raise invalid_settings(f"maxNumTokens is {step}, which is below maxBatchSize. Raise it")
        gpus, rank, modules, per_rank = settings.tensor_parallelism or 1, None, None, 0
        if settings.lora:
            rank, modules = _engine_rank(settings.lora), self.lora_modules(settings)
            per_rank = sum(sum(e) for n, e in self.linear_layers.items() if last_part(n) in modules)
        values = sum(math.prod(each.shape) for each in self.index.tensors.values())
        return EngineFacts(
            precision=precision,
            tensor_parallelism=gpus,
            max_batch_size=settings.max_batch_size,
            max_input_length=length - 1,
            max_sequence_length=length,
            end_ids=end_ids,
            kv_bytes_per_token=self._kv_values(gpus) * size,
            max_lora_rank=rank,
            largest_lora_bytes=rank and rank * per_rank * size,
            vllm=VllmFacts(
                weight_bytes=stored_bytes if self.index.quantised else values * size,
                vocabulary_size=self.config.vocab_size,
                max_num_tokens=min(step, settings.max_batch_size * length),
                lora_modules=modules,
            ),
        )

    def _length(self, settings: EngineSettings) -> int:
        reach = getattr(self.config, "max_position_embeddings", None)
        rope = getattr(self.config, "rope_parameters", None) or {}
        # These stretch the positions without saying so in max_position_embeddings.
        if reach and rope.get("rope_type") in ("linear", "dynamic", "yarn"):
            trained = rope.get("original_max_position_embeddings") or reach
            reach = int(trained * (rope.get("factor") or 1))
        length = settings.max_sequence_length or min(reach or LONGEST_DEFAULT, LONGEST_DEFAULT)
        if reach and length > reach:
            raise Refusal(
                "SequenceTooLong",
                f"maxSequenceLength is {length}, but the base has positions for only {reach} "
                "tokens. Lower it, or leave it out.",
            )
        require_room_for_probes(length)
        return length

    def _kv_values(self, gpus: int) -> int:
        """The values that one token takes in the key-value cache, over all GPUs."""
        config = self.config
        if not (heads := getattr(config, "num_attention_heads", None)):
            raise Refusal(
                "UnsupportedBase",
                f"The base is a {config.model_type}, which has no attention, so its memory cannot "
                "be bounded. Use another base.",
            )
        usual = 1 if getattr(config, "multi_query", False) else heads
        kv_heads = getattr(config, "num_key_value_heads", None) or usual
        possible = [
            n for n in range(1, 17) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)
        ]
        if gpus not in possible:
            raise invalid_settings(
                f"tensorParallelism is {gpus}, which does not divide the base's {heads} attention "
                f"heads and {kv_heads} key-value heads. Use one of: {', '.join(map(str, possible))}"
            )
        if latent := getattr(config, "kv_lora_rank", None):
            # Latent attention caches one vector, whole on every GPU.
            return int(config.num_hidden_layers * (latent + config.qk_rope_head_dim) * gpus)
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        return int(2 * config.num_hidden_layers * max(kv_heads, gpus) * width)


def last_part(module: str) -> str:
    return module.rpartition(".")[2]


def _engine_rank(lora: LoraSupport) -> int:
    if lora.max_rank > _RANKS[-1]:
        raise invalid_settings(
            f"lora.maxRank is {lora.max_rank}, and vLLM takes {_RANKS[-1]}. Lower it"
        )
    return next(each for each in _RANKS if each >= lora.max_rank)
