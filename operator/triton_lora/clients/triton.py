"""One Triton server, over gRPC.

Over HTTP a load would block every client connection that shares its worker thread.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Mapping
from typing import Any, NamedTuple

import grpc
import tritonclient.grpc.aio as grpc_client
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from triton_lora.api.model import Json
from triton_lora.artifacts.probes import Tensors
from triton_lora.errors import TritonLoraError

READ_SECONDS = 5.0
INFER_SECONDS = 120.0
# Time to download and deserialise an engine of tens of gigabytes.
LOAD_SECONDS = 1800.0
# A flip takes under a second, but waits for a free load thread and, with the store down, for 26 s.
FLIP_SECONDS = 60.0

_CHANNEL = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's own back-off grows to two minutes, for which a restarted replica would stay empty.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 300),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]


class TritonError(TritonLoraError):
    """Triton answered with an error."""


class NoAnswer(TritonError):
    """The call was cut off, so it may still take effect."""


class WrongControlMode(TritonError):
    pass


class Counts(NamedTuple):
    succeeded: int = 0
    failed: int = 0
    nanoseconds: int = 0


class Triton:
    def __init__(self, address: str) -> None:
        self.address = address
        self._client = grpc_client.InferenceServerClient(address, channel_args=_CHANNEL)

    async def close(self) -> None:
        await self._client.close()

    async def request_counts(self) -> dict[str, Counts]:
        """Every loaded model. Unlike the repository index, this sends nothing to the store."""
        answer = await _call(self._client.get_inference_statistics(client_timeout=READ_SECONDS))
        stats = ((model.name, model.inference_stats) for model in answer.model_stats)
        return {name: Counts(e.success.count, e.fail.count, e.success.ns) for name, e in stats}

    async def is_loaded(self, model: str) -> bool:
        return bool(await _call(self._client.is_model_ready(model, client_timeout=READ_SECONDS)))

    async def config(self, model: str) -> Json | None:
        """None where the model is not loaded."""
        try:
            answer = await _call(
                self._client.get_model_config(model, as_json=True, client_timeout=READ_SECONDS)
            )
        except NoAnswer:
            if await self.is_loaded(model):
                raise
            return None
        except TritonError:
            return None
        return dict(answer["config"])

    async def load(self, model: str) -> None:
        await _call(self._client.load_model(model, client_timeout=LOAD_SECONDS))

    async def load_inline(self, model: str, config: str, files: Mapping[str, bytes]) -> None:
        await _call(
            self._client.load_model(model, config=config, files=files, client_timeout=FLIP_SECONDS)
        )

    async def unload(self, model: str) -> None:
        await _call(self._client.unload_model(model, client_timeout=READ_SECONDS))

    async def infer(self, model: str, tensors: Tensors) -> Tensors:
        call = self._client.infer(model, _inputs(tensors), client_timeout=INFER_SECONDS)
        return _outputs(await _call(call))

    async def infer_decoupled(self, model: str, tensors: Tensors) -> Tensors:
        """For a model that takes streams only, and a request that gets one response."""

        async def requests() -> AsyncIterator[Json]:
            yield {"model_name": model, "inputs": _inputs(tensors)}

        async def answer() -> Any:
            stream = self._client.stream_infer(requests(), stream_timeout=INFER_SECONDS)
            responses = [each async for each in stream]
            result, error = responses[0] if responses else (None, None)
            if result is None:
                raise error or InferenceServerException("it gave no response")
            return result

        return _outputs(await _call(answer()))


def _inputs(tensors: Tensors) -> list[Any]:
    inputs = []
    for name, tensor in tensors.items():
        inputs.append(grpc_client.InferInput(name, tensor.shape, np_to_triton_dtype(tensor.dtype)))
        inputs[-1].set_data_from_numpy(tensor)
    return inputs


def _outputs(result: Any) -> Tensors:
    return {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}


async def _call(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except (grpc.aio.UsageError, asyncio.CancelledError) as error:
        # Closing a channel cancels its calls, which is no reason to end those who made them.
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError from error
        raise NoAnswer("ReplicaUnreachable", "the connection was closed") from error
    except InferenceServerException as error:
        status, message = str(error.status()), str(error.message())
        if "not allowed if polling is enabled" in message:
            raise WrongControlMode(
                "WrongControlMode",
                "Triton refuses to load models: start it with --model-control-mode=explicit.",
            ) from error
        if status.endswith(("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED")):
            raise NoAnswer("ReplicaUnreachable", message) from error
        raise TritonError("TritonError", message) from error
