"""The folder of the engine model: a TensorRT-LLM engine, or NVIDIA's llmapi model."""

import json

from triton_lora.api.memory import parse_size
from triton_lora.api.serving import LoraCache, ServingSettings
from triton_lora.backends.interface import ServedModel
from triton_lora.backends.tensorrt_llm.files import CHECKPOINT_FOLDER, ENGINE_FOLDER
from triton_lora.backends.tensorrt_llm.rules import lora_gpu_fraction
from triton_lora.backends.text import kv_cache_tokens
from triton_lora.identity.manifests import EngineFacts
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.signature import Signature, TensorSpec
from triton_lora.lora.formats.dtypes import DTYPE_NAMES
from triton_lora.triton.config import as_text, optional_inputs, streaming_config

_PENALTIES = ("presence_penalty", "frequency_penalty")


def model_folder(model: ServedModel) -> ModelFolder:
    assert model.llm, "every engine's artifact has them"
    return engine_folder(model.name, model.llm, model.serving, model.repository)


def engine_folder(
    name: str, facts: EngineFacts, serving: ServingSettings, repository: str
) -> ModelFolder:
    """`repository` is the absolute path at which Triton sees its repository."""
    folder = f"{repository.rstrip('/')}/{name}/1"
    if facts.llmapi:
        return _llmapi_folder(name, facts, serving, folder)
    config = streaming_config(name, "tensorrtllm", _engine_signature(facts))
    for tensor in config.input:
        if list(tensor.dims) == [1] and tensor.name not in ("stop", "streaming"):
            tensor.reshape.SetInParent()
        elif -1 in tensor.dims:
            tensor.allow_ragged_batch = True
    for key, value in _parameters(facts, serving, folder).items():
        config.parameters[key].string_value = str(value)
    return ModelFolder(config=as_text(config))


def _engine_signature(facts: EngineFacts) -> Signature:
    inputs = [
        TensorSpec(name="input_ids", datatype="INT32", dims=[-1]),
        TensorSpec(name="input_lengths", datatype="INT32", dims=[1]),
        TensorSpec(name="request_output_len", datatype="INT32", dims=[1]),
        *optional_inputs(dict.fromkeys(("end_id", "runtime_top_k"), "INT32") | {"seed": "UINT64"}),
        *optional_inputs(
            dict.fromkeys(("temperature", "runtime_top_p", "repetition_penalty"), "FP32")
        ),
        *optional_inputs(dict.fromkeys(_PENALTIES, "FP32")),
        *optional_inputs(dict.fromkeys(("streaming", "stop", "return_log_probs"), "BOOL")),
    ]
    if facts.max_lora_rank:
        weights = facts.precision.upper()
        inputs += [
            *optional_inputs({"lora_task_id": "UINT64"}),
            TensorSpec(name="lora_weights", datatype=weights, dims=[-1, -1], optional=True),
            TensorSpec(name="lora_config", datatype="INT32", dims=[-1, 3], optional=True),
        ]
    outputs = [
        TensorSpec(name="output_ids", datatype="INT32", dims=[-1, -1]),
        TensorSpec(name="sequence_length", datatype="INT32", dims=[-1]),
        TensorSpec(name="cum_log_probs", datatype="FP32", dims=[-1]),
    ]
    return Signature(inputs=inputs, outputs=outputs, max_batch_size=facts.max_batch_size)


def _parameters(facts: EngineFacts, serving: ServingSettings, folder: str) -> dict[str, object]:
    parameters: dict[str, object] = {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": f"{folder}/{ENGINE_FOLDER}",
        # The backend refuses to load without these keys.
        "tokenizer_dir": "",
        "xgrammar_tokenizer_info_path": "",
        "guided_decoding_backend": "",
        # By default it takes 90% of the free memory, and no second engine would ever fit.
        "max_tokens_in_paged_kv_cache": kv_cache_tokens(facts, serving),
        "exclude_input_in_output": "true",
        # Or a greedy token's log-probability would always be 0, and the probes would show nothing.
        "normalize_log_probs": "false",
    }
    if facts.max_lora_rank:
        cache = serving.lora_cache or LoraCache()
        # Twice, for the rounding to pages.
        least = 2 * (facts.largest_lora_bytes or 0)
        parameters |= {
            "lora_cache_host_memory_bytes": max(parse_size(cache.host_memory), least),
            "lora_cache_gpu_memory_fraction": lora_gpu_fraction(facts, serving),
            "lora_cache_max_adapter_size": facts.max_lora_rank,
            "lora_cache_optimal_adapter_size": min(facts.max_lora_rank, 8),
        }
    return parameters


def _llmapi_folder(
    name: str, facts: EngineFacts, serving: ServingSettings, folder: str
) -> ModelFolder:
    flags = ("streaming", "stop", "return_finish_reason")
    sampling = dict.fromkeys(("temperature", "top_p", *_PENALTIES), "FP32")
    sampling |= {"top_k": "INT32", "max_tokens": "INT32", "seed": "UINT64"}
    sampling |= {"exclude_input_from_output": "BOOL"}
    texts = ("text_output", "finish_reason")
    signature = Signature(
        inputs=[
            TensorSpec(name="text_input", datatype="STRING", dims=[-1]),
            *optional_inputs(dict.fromkeys(flags, "BOOL")),
            *optional_inputs({f"sampling_param_{each}": kind for each, kind in sampling.items()}),
        ],
        outputs=[TensorSpec(name=each, datatype="STRING", dims=[-1]) for each in texts],
        max_batch_size=0,
    )
    settings = {
        "model": f"{folder}/{CHECKPOINT_FOLDER}",
        "dtype": DTYPE_NAMES[facts.precision],
        "tensor_parallel_size": facts.tensor_parallelism,
        "max_batch_size": facts.max_batch_size,
        "max_seq_len": facts.max_sequence_length,
        "max_num_tokens": facts.max_num_tokens or max(facts.max_input_length, 8192),
        "kv_cache_config": {"max_tokens": kv_cache_tokens(facts, serving)},
        "triton_config": {"max_batch_size": 0, "decoupled": True},
    }
    config = streaming_config(name, "python", signature)
    # JSON is YAML too.
    return ModelFolder(config=as_text(config), texts={"model.yaml": json.dumps(settings, indent=1)})
