"""Clients for `Traffic` that call a language model. Their tensors are plain values."""

import json
from queue import SimpleQueue
from typing import Any

import numpy as np

from triton_lora.sandbox.traffic import TIMEOUT_SECONDS, Client, GrpcClient, HttpClient, as_inputs
from triton_lora.verification.probes import Tensors


def text_request(prompt: str, max_tokens: int, **more: Any) -> Tensors:
    values = {"text_input": prompt, "max_tokens": np.int32(max_tokens), **more}
    return {
        name: np.array([[value]], np.object_ if isinstance(value, str) else None)
        for name, value in values.items()
    }


class GenerateClient(HttpClient):
    def infer(self, model: str, tensors: Tensors) -> Tensors:
        body = json.dumps({name: tensor.item() for name, tensor in tensors.items()})
        answer = self._post(f"/v2/models/{model}/generate", body.encode())
        return {"text_output": np.array(answer["text_output"])}


class StreamClient(GrpcClient):
    def infer(self, model: str, tensors: Tensors) -> Tensors:
        results: SimpleQueue[Any] = SimpleQueue()
        self._client.start_stream(lambda result, error: results.put(error or result))
        try:
            streaming = {"stream": np.array([[True]]), **tensors}
            self._client.async_stream_infer(model, as_inputs(streaming))
            text, is_finished = b"", False
            while not is_finished:
                if isinstance(result := results.get(timeout=TIMEOUT_SECONDS), Exception):
                    raise result
                text += result.as_numpy("text_output").item()
                is_finished = bool(result.as_numpy("finish_reason").item())
        except BaseException:
            self._client.stop_stream(cancel_requests=True)
            raise
        self._client.stop_stream()
        return {"text_output": np.array(text.decode())}


TEXT_PROTOCOLS: dict[str, type[Client]] = {"HTTP": GenerateClient, "gRPC": StreamClient}
