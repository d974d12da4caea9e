"""STAND-IN for NVIDIA's llmapi model, which needs TensorRT-LLM and a GPU.

It has the same tensors and model.yaml. Where the real one imports TensorRT-LLM from its image, this
imports the sandbox's stand-in backend from Triton's backend directory.
"""

import json
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
import yaml
from tokenizers import Tokenizer

sys.path.append(str(Path(triton.__file__).parents[1] / "tensorrtllm"))
engine, executor, sampling = (
    import_module(f"tensorrtllm_backend.{name}") for name in ("engine", "executor", "sampling")
)

_SETTINGS = {
    "model",
    "backend",
    "dtype",
    "trust_remote_code",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "max_batch_size",
    "max_input_len",
    "max_seq_len",
    "max_num_tokens",
    "kv_cache_config",
}
_SAMPLING = ("temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty", "seed")
_DEFAULT_MAX_TOKENS = 32
_FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        def log(message: str) -> None:
            triton.Logger.log_info(f"[stand-in] {arguments['model_name']}: {message}")

        settings = yaml.safe_load(Path(triton.get_model_dir(), "model.yaml").read_bytes())
        self._decoupled = bool(settings.pop("triton_config")["decoupled"])
        if unknown := sorted(set(settings) - _SETTINGS):
            raise ValueError(f"LLM got invalid argument: {unknown[0]}")
        folder = Path(settings["model"])
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._end_ids: list[int | None] = []
        for path in (folder / "config.json", folder / "generation_config.json"):
            ends = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
            self._end_ids += ends if isinstance(ends, list) else [ends]
        limits = (settings.get("max_batch_size"), settings.get("max_seq_len"))
        opened = engine.open_checkpoint(folder, *limits)
        self._executor = executor.Executor(opened, None, log, Path(arguments["model_repository"]))

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._enqueue(request, sender)
            except ValueError as error:
                _fail(sender, f"Error generating request: {error}")

    def finalize(self) -> None:
        self._executor.close()

    def _enqueue(self, request: Any, sender: Any) -> None:
        arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        given = {name: array.item(0) for name, array in arrays.items() if array.size}
        if given.get("stop"):
            if not request.request_id():
                _fail(sender, "A request id must be provided for request cancellation")
                return
            self._executor.stop(request.request_id())
            _fail(sender, "Request cancelled by client", triton.TritonError.CANCELLED)
            return
        if "text_input" not in given or arrays["text_input"].ndim > 1:
            raise ValueError("text_input must be a 1D tensor.")
        if given.get("streaming") and not self._decoupled:
            raise ValueError("Streaming is only supported in decoupled mode.")
        if "sampling_param_stop" in given or given.get("return_cumulative_logprob"):
            raise ValueError("Stop words and log probabilities cannot be relied on in llmapi.")
        options = {n: given[key] for n in _SAMPLING if (key := f"sampling_param_{n}") in given}
        if options.get("temperature"):
            options.setdefault("top_p", 1.0)
        if not (prompt := self._tokenizer.encode(given["text_input"].decode()).ids):
            raise ValueError("The prompt has no tokens.")
        self._executor.enqueue(
            executor.Generation(
                request.request_id(),
                prompt,
                given.get("sampling_param_max_tokens", _DEFAULT_MAX_TOKENS),
                self._end_ids,
                sampling.Sampler(**options),
                partial(self._report, sender, given),
                sender.is_cancelled,
            )
        )

    def _report(self, sender: Any, given: dict[str, Any], generation: Any) -> None:
        """Each response has the whole text so far."""
        if generation.error:
            _fail(sender, f"Error generating request: {generation.error}")
        elif given.get("streaming") or generation.ending:
            tokens = generation.tokens
            if not (
                given.get("streaming") or given.get("sampling_param_exclude_input_from_output")
            ):
                tokens = generation.prompt + tokens
            texts = {"text_output": self._tokenizer.decode(tokens)}
            if given.get("return_finish_reason"):
                texts["finish_reason"] = str(generation.ending)
            tensors = [triton.Tensor(n, np.array([t.encode()], object)) for n, t in texts.items()]
            sender.send(triton.InferenceResponse(tensors), _FINAL if generation.ending else 0)


def _fail(sender: Any, message: str, *code: Any) -> None:
    sender.send(triton.InferenceResponse(error=triton.TritonError(message, *code)), _FINAL)
