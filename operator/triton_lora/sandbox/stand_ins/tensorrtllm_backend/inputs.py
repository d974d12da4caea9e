"""Reads a request's tensors as the real backend does."""

import ctypes
import math
from contextlib import suppress
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from .lora_cache import LoraRequest
from .sampling import Sampler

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


class Inputs:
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
