"""One Triton server, over gRPC.

Over HTTP a load would block every client connection that shares its worker thread.
"""

from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

import grpc
import tritonclient.grpc.aio as grpc_client
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from triton_lora.api.model import Json
from triton_lora.triton.access import TritonAccess
from triton_lora.triton.channel import Channel
from triton_lora.triton.errors import NoAnswer, NotFound, TritonError, answered
from triton_lora.verification.probes import Tensors

READ_SECONDS = 5.0
INFER_SECONDS = 120.0
# Time to download and deserialise an engine of tens of gigabytes.
LOAD_SECONDS = 1800.0
# A switch takes under a second, but waits for a free load thread, and 26 s if the store is down.
SWITCH_SECONDS = 60.0


class Counts(NamedTuple):
    succeeded: int = 0
    failed: int = 0
    nanoseconds: int = 0


class Triton:
    def __init__(self, address: str, access: TritonAccess | None = None) -> None:
        self.address = address
        self._channel = Channel(address, access or TritonAccess())

    def use(self, access: TritonAccess) -> None:
        """Sets new credentials, which are used once the present ones fail."""
        self._channel.access = access

    async def close(self) -> None:
        await self._channel.close()

    async def request_counts(self) -> dict[str, Counts]:
        """Returns the counts of every loaded model. Unlike the index, this spares the store."""
        answer = await self._call("get_inference_statistics", READ_SECONDS)
        stats = ((model.name, model.inference_stats) for model in answer.model_stats)
        return {name: Counts(e.success.count, e.fail.count, e.success.ns) for name, e in stats}

    async def is_loaded(self, model: str) -> bool:
        return bool(await self._call("is_model_ready", READ_SECONDS, model))

    async def config(self, model: str) -> Json | None:
        """Returns a model's config, or None if Triton says that the model is not loaded."""
        try:
            answer = await self._call("get_model_config", READ_SECONDS, model, as_json=True)
        except NotFound:
            return None
        except NoAnswer:
            # For a model that is loading or unloading, Triton answers UNAVAILABLE.
            if await self.is_loaded(model):
                raise
            return None
        return dict(answer["config"])

    async def load(self, model: str) -> None:
        await self._call("load_model", LOAD_SECONDS, model)

    async def load_inline(self, model: str, config: str, files: Mapping[str, bytes]) -> None:
        await self._call("load_model", SWITCH_SECONDS, model, config=config, files=files)

    async def unload(self, model: str) -> None:
        await self._call("unload_model", READ_SECONDS, model)

    async def infer(self, model: str, tensors: Tensors) -> Tensors:
        return _outputs(await self._call("infer", INFER_SECONDS, model, _inputs(tensors)))

    async def infer_decoupled(self, model: str, tensors: Tensors) -> Tensors:
        """Calls a decoupled model, which takes only streams, and returns its one response."""

        async def requests() -> AsyncIterator[Json]:
            yield {"model_name": model, "inputs": _inputs(tensors)}

        async def ask(client: Any, headers: dict[str, str]) -> list[Any]:
            stream = client.stream_infer(requests(), stream_timeout=INFER_SECONDS, headers=headers)
            try:
                return [each async for each in stream]
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.INTERNAL:
                    await _why_unavailable(client, headers)
                raise
            finally:
                stream.cancel()

        responses = await self._channel.call(ask)
        if error := next((error for _, error in responses if error), None):
            raise answered(str(error.message()))
        answers = list(filter(None, (_outputs(result) for result, _ in responses)))
        if len(answers) != 1:
            raise TritonError("TritonError", f"{model} gave {len(answers)} responses, and not one")
        return answers[0]

    async def _call(self, method: str, seconds: float, *arguments: Any, **options: Any) -> Any:
        return await self._channel.call(
            lambda client, headers: getattr(client, method)(
                *arguments, headers=headers, client_timeout=seconds, **options
            )
        )


async def _why_unavailable(client: Any, headers: dict[str, str]) -> None:
    """Raises the UNAVAILABLE that ended a stream, if a plain call gets that too.

    gRPC loses the status of a stream that ends during a write.
    """
    try:
        await client.infer("", [], headers=headers, client_timeout=READ_SECONDS)
    except InferenceServerException as error:
        if str(error.status()).endswith("UNAVAILABLE"):
            raise


def _inputs(tensors: Tensors) -> list[Any]:
    inputs = []
    for name, tensor in tensors.items():
        inputs.append(grpc_client.InferInput(name, tensor.shape, np_to_triton_dtype(tensor.dtype)))
        inputs[-1].set_data_from_numpy(tensor)
    return inputs


def _outputs(result: Any) -> Tensors:
    return {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}
