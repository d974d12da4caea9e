"""The folder of the engine model, which runs vLLM."""

import json

from triton_lora.api.model import Json
from triton_lora.api.serving import ServingSettings
from triton_lora.backends.interface import ServedModel
from triton_lora.backends.vllm.rules import adapter_slots, kv_cache_bytes
from triton_lora.backends.vllm.version.files import SETTINGS_FILE, SETTINGS_FORMAT
from triton_lora.identity.manifests import EngineFacts
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.signature import Signature, TensorSpec
from triton_lora.lora.formats.dtypes import DTYPE_NAMES
from triton_lora.triton.config import (
    HEALTH_INPUT,
    as_text,
    optional_inputs,
    streaming_config,
)

_FOLDER_FORMAT = 3
_SAMPLING = ("temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SIGNATURE = Signature(
    inputs=[
        TensorSpec(name="input_ids", datatype="INT32", dims=[-1], optional=True),
        *optional_inputs(dict.fromkeys(("max_tokens", "top_k"), "INT32")),
        *optional_inputs(dict.fromkeys(("revision", "seed"), "UINT64")),
        *optional_inputs(dict.fromkeys(_SAMPLING, "FP32")),
        *optional_inputs(dict.fromkeys(("return_log_probs", "streaming", HEALTH_INPUT), "BOOL")),
    ],
    outputs=[
        TensorSpec(name="output_ids", datatype="INT32", dims=[-1]),
        TensorSpec(name="finish_reason", datatype="STRING", dims=[1]),
        TensorSpec(name="cum_log_probs", datatype="FP32", dims=[1]),
    ],
    max_batch_size=0,
)
# vLLM fuses these. Its earlier releases know a fused layer only by the fused name.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def model_folder(model: ServedModel) -> ModelFolder:
    facts = model.llm
    assert facts, "every engine's artifact has them"
    assert facts.vllm
    settings = {
        "format": SETTINGS_FORMAT,
        "end_ids": facts.end_ids,
        "vocabulary_size": facts.vllm.vocabulary_size,
        "arguments": _arguments(facts, model.serving),
    }
    return ModelFolder(
        format=_FOLDER_FORMAT,
        config=as_text(streaming_config(model.name, "python", _SIGNATURE)),
        texts={SETTINGS_FILE: json.dumps(settings, indent=1)},
        code="vllm",
    )


def _arguments(facts: EngineFacts, serving: ServingSettings) -> Json:
    """Returns vLLM's engine arguments."""
    assert facts.vllm
    arguments = {
        "dtype": DTYPE_NAMES[facts.precision],
        "tensor_parallel_size": facts.tensor_parallelism,
        "max_num_seqs": facts.max_batch_size,
        "max_model_len": facts.max_sequence_length,
        "max_num_batched_tokens": facts.vllm.max_num_tokens,
        # By default it takes nine tenths of the GPU, and no second engine would ever fit.
        "kv_cache_memory_bytes": kv_cache_bytes(facts, serving),
        # With a size for the cache, this is only the share that must be free at the start.
        "gpu_memory_utilization": 0.01,
    }
    if (modules := facts.vllm.lora_modules) is None:
        return arguments
    fused = (name for name, parts in _FUSED.items() if not set(parts).isdisjoint(modules))
    return arguments | {
        "enable_lora": True,
        "max_lora_rank": facts.max_lora_rank,
        **dict.fromkeys(("max_loras", "max_cpu_loras"), adapter_slots(facts, serving)),
        "lora_target_modules": sorted({*modules, *fused}),
    }
