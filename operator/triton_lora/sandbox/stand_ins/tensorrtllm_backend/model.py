"""What Triton calls: the model's parameters, its requests and its responses.

It logs each set of LoRA weights, eviction, cancellation and finished request, for tests to read.
While the model's folder has a file `hold`, it takes requests and answers none. A file
`free-gpu-bytes` there says how much of the imagined GPU is free once the weights are loaded.
"""

import ctypes
import itertools
import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from .engine import open_engine
from .executor import Executor, Generation
from .lora_cache import LoraCache, LoraRequest
from .sampling import Sampler

_REQUIRED = (
    "gpt_model_type",
    "tokenizer_dir",
    "xgrammar_tokenizer_info_path",
    "guided_decoding_backend",
)
_MODEL_TYPES = ("V1", "v1", "inflight_batching", "inflight_fused_batching")
_BOOLEANS = dict.fromkeys(("True", "true", "TRUE", "1"), True) | dict.fromkeys(
    ("False", "false", "FALSE", "0"), False
)
_FREE_GPU_BYTES = 8 * 2**30
_FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_SAMPLING = {
    "temperature": "temperature",
    "runtime_top_k": "top_k",
    "runtime_top_p": "top_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "seed": "seed",
}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        given = {key: each["string_value"] for key, each in config.get("parameters", {}).items()}

        def number(name: str, default: int) -> int:
            with suppress(KeyError, ValueError):
                return int(given[name])
            return default

        def log(message: str) -> None:
            triton.Logger.log_info(f"[stand-in] {config['name']}: {message}")

        for name in _REQUIRED:
            if name not in given:
                raise ValueError(f"Cannot find parameter with name: {name}")
        if given["gpt_model_type"] not in _MODEL_TYPES:
            raise ValueError(
                "Invalid gpt_model_type. Must be v1/inflight_batching/inflight_fused_batching."
            )
        if not given.get("gpt_model_path") or not Path(given["gpt_model_path"]).exists():
            raise ValueError("Both encoder and decoder model paths are empty")
        engine, cache = open_engine(Path(given["gpt_model_path"])), None
        if engine.lora_modules:
            stated = Path(arguments["model_repository"], "free-gpu-bytes")
            free = int(stated.read_text()) if stated.exists() else _FREE_GPU_BYTES
            cache = LoraCache(
                engine,
                number("lora_cache_host_memory_bytes", 2**30),
                int(free * float(given.get("lora_cache_gpu_memory_fraction") or 0.05)),
                number("lora_cache_optimal_adapter_size", 8),
                number("lora_cache_max_adapter_size", 64),
                log,
            )
        self._decoupled = triton.using_decoupled_model_transaction_policy(config)
        self._excludes_input = _BOOLEANS.get(given.get("exclude_input_in_output", ""), False)
        self._normalizes = _BOOLEANS.get(given.get("normalize_log_probs", ""), True)
        self._numbers = itertools.count(1)
        self._executor = Executor(engine, cache, log, Path(arguments["model_repository"]))

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._enqueue(request, sender)
            except ValueError as error:
                _fail(sender, str(error))

    def finalize(self) -> None:
        self._executor.close()

    def _enqueue(self, request: Any, sender: Any) -> None:
        inputs = Inputs(request)
        if inputs.scalar("stop"):
            if not request.request_id():
                raise ValueError("Trying to stop a request but request ID is not provided")
            self._executor.stop(request.request_id())
            sender.send(triton.InferenceResponse([]), _FINAL)
            return
        streaming = inputs.scalar("streaming", False)
        if streaming and not self._decoupled:
            raise ValueError(
                "Streaming is only supported if model is deployed using decoupled mode."
            )
        for name in ("output_ids", "sequence_length"):
            if name not in request.requested_output_names():
                raise ValueError(f"{name} tensor must be present in list of output tensors")
        responder = _Responder(
            sender,
            next(self._numbers),
            streaming,
            echoes=not inputs.scalar("exclude_input_in_output", self._excludes_input),
            returns_log_probs=inputs.scalar("return_log_probs", False),
            normalizes=self._normalizes,
        )
        self._executor.enqueue(
            Generation(
                request.request_id(),
                inputs.prompt(),
                inputs.max_tokens(),
                [inputs.scalar("end_id", -1)],
                inputs.sampler(),
                responder.report,
                sender.is_cancelled,
                inputs.stop_words(),
                inputs.lora(),
            )
        )


@dataclass
class _Responder:
    sender: Any
    number: int
    streaming: bool
    echoes: bool
    returns_log_probs: bool
    normalizes: bool
    sent: int = 0

    def report(self, generation: Generation) -> None:
        if generation.error:
            prefix = f"Executor failed process requestId {self.number} due to the following error"
            _fail(self.sender, f"{prefix}: {generation.error}")
        elif self.streaming or generation.ending:
            tensors = [triton.Tensor(*each) for each in self._outputs(generation).items()]
            self.sender.send(triton.InferenceResponse(tensors), _FINAL if generation.ending else 0)
            self.sent = len(generation.choices)

    def _outputs(self, generation: Generation) -> dict[str, Any]:
        """Tokens are sent once, but log probabilities each time from the start."""
        tokens, choices = generation.tokens[self.sent :], generation.choices
        if self.echoes and not self.streaming:
            tokens = generation.prompt + tokens
        outputs: dict[str, Any] = {
            "output_ids": np.array([[tokens]], np.int32),
            "sequence_length": np.array([[len(tokens)]], np.int32),
        }
        if self.returns_log_probs:
            each = [c.normalized_log_prob if self.normalizes else c.log_prob for c in choices]
            outputs["output_log_probs"] = np.array([[each]], np.float32)
            outputs["cum_log_probs"] = np.array([[sum(c.log_prob for c in choices)]], np.float32)
        return outputs


def _fail(sender: Any, message: str) -> None:
    sender.send(triton.InferenceResponse(error=triton.TritonError(message)), _FINAL)


class Inputs:
    """Reads a request's tensors as the real backend does."""

    def __init__(self, request: Any) -> None:
        self._arrays = {tensor.name(): _as_array(tensor) for tensor in request.inputs()}

    def scalar(self, name: str, default: Any = None) -> Any:
        if name not in self._arrays:
            return default
        if self._arrays[name].size != 1:
            raise ValueError(f"Invalid size for tensor {name}")
        return self._arrays[name].item()

    def prompt(self) -> list[int]:
        ids = self._arrays.get("input_ids")
        if ids is None:
            raise ValueError("input_ids or encoder_input_features is not present in the request.")
        if ids.size == 0:
            raise ValueError("Assertion failed: !mInputTokenIds.empty()")
        if ids.size != ids.shape[-1]:
            raise ValueError("The stand-in takes one prompt in a request.")
        return list(ids.ravel().tolist())

    def max_tokens(self) -> int:
        if (count := self.scalar("request_output_len")) is None:
            raise ValueError("request_output_len is not present in the request")
        if count <= 0:
            raise ValueError("Assertion failed: mMaxNewTokens > 0")
        return int(count)

    def sampler(self) -> Sampler:
        given = {field: self.scalar(name) for name, field in _SAMPLING.items()}
        return Sampler(**{field: value for field, value in given.items() if value is not None})

    def stop_words(self) -> list[list[int]]:
        """One row has the tokens of all words. The other has where each ends, and then -1."""
        if "stop_words_list" not in self._arrays:
            return []
        tokens, offsets = self._arrays["stop_words_list"].reshape(2, -1).tolist()
        ends = [end for end in offsets if end != -1]
        if offsets[: len(ends)] != ends:
            raise ValueError("Sparse list must not have additional -1s")
        if any(end > len(tokens) for end in ends):
            raise ValueError("Sparse list must not have out-of-bound offsets")
        if ends != sorted(set(ends)):
            raise ValueError("Sparse list must not have non-increasing offsets")
        return [tokens[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def lora(self) -> LoraRequest | None:
        """Weights without an id are ignored."""
        if (task := self.scalar("lora_task_id")) is None:
            return None
        return LoraRequest(task, self._matrix("lora_weights"), self._matrix("lora_config"))

    def _matrix(self, name: str) -> NDArray[Any] | None:
        array = self._arrays.get(name)
        return array[0] if array is not None and array.shape[:-2] == (1,) else array


def _as_array(tensor: Any) -> NDArray[Any]:
    """A copy. BF16 becomes uint16: Triton hands it over only by DLPack, and NumPy refuses that."""
    # A tensor cannot tell Python its type.
    with suppress(triton.TritonModelException):
        return np.array(tensor.as_numpy())
    capsule = tensor.to_dlpack()
    # A DLTensor starts with the address of its data.
    address = ctypes.c_void_p.from_address(_capsule_pointer(capsule, b"dltensor"))
    content = ctypes.string_at(address, 2 * math.prod(tensor.shape()))
    return np.frombuffer(content, np.uint16).reshape(tensor.shape())
