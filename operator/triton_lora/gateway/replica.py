"""Inference on one Triton replica, over gRPC. The gateway has no other call, and no admin key."""

import asyncio
import hashlib
import secrets
import struct
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype

from triton_lora.gateway.directory import Alias
from triton_lora.gateway.errors import RequestError, Unavailable
from triton_lora.identity.names import ROUTER
from triton_lora.router.version.asking import BARE, CANCEL, TICKET
from triton_lora.tasks import spawn
from triton_lora.triton.access import Tls
from triton_lora.triton.client import INFER_SECONDS, channel_settings
from triton_lora.triton.config import alias_revision, alias_target, signature_of
from triton_lora.triton.errors import answered, shows, without_ensembles

Inputs = Mapping[str, NDArray[Any] | Sequence[str]]
"""A list of texts is one row."""

EMPTY_REQUEST: Inputs = {"text_input": [""], "max_tokens": np.zeros((1, 1), np.int32)}
"""The router refuses it."""

_Response = tuple[str, str] | RequestError | None
_READ_SECONDS = 2.0
_GENERATE_SECONDS = 3600.0
# Without it, a stream's errors come as text with no status code.
_STATUS_CODES = (("triton_grpc_error", "true"),)
_Code = grpc.StatusCode
_GONE = (_Code.UNAVAILABLE, _Code.NOT_FOUND, _Code.CANCELLED, _Code.UNKNOWN)


class Replica:
    def __init__(self, address: str, tls: Callable[[], Tls | None]) -> None:
        self._address, self._read_tls = address, tls
        self._connect()

    def _connect(self) -> None:
        self._tls = self._read_tls()
        creds, options = channel_settings(self._tls)
        if creds:
            self._channel = grpc.aio.secure_channel(self._address, creds, options)
        else:
            self._channel = grpc.aio.insecure_channel(self._address, options)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def close(self) -> None:
        """Lets the calls that are under way finish."""
        spawn(self._channel.close(_GENERATE_SECONDS))

    async def alias(self, adapter: str, known: Alias | None) -> Alias:
        """Returns `known` if it still holds, which saves parsing a config for every request."""
        request = messages.ModelConfigRequest(name=adapter)
        try:
            answer = await self._stub.ModelConfig(request, timeout=_READ_SECONDS)
        except (grpc.aio.AioRpcError, grpc.aio.UsageError) as error:
            raise Unavailable(self._translated(error).message) from None
        digest = hashlib.sha256(answer.SerializeToString(deterministic=True)).digest()
        if known and known.digest == digest:
            return known
        config = MessageToDict(answer.config, preserving_proto_field_name=True)
        if (model := alias_target(config)) is None:
            raise Unavailable("Another model has its name.")
        return Alias(model, alias_revision(config), signature_of(config), digest)

    async def infer(self, model: str, inputs: Inputs, output: str) -> NDArray[np.float32]:
        request = _request(model, inputs)
        request.outputs.add(name=output)
        try:
            answer = await self._stub.ModelInfer(request, timeout=INFER_SECONDS)
        except (grpc.aio.AioRpcError, grpc.aio.UsageError) as error:
            raise self._translated(error) from None
        values = np.frombuffer(answer.raw_output_contents[0], np.float32)
        return values.reshape(answer.outputs[0].shape)

    async def generate(
        self, model: str, inputs: Inputs, silence: float, is_bare: bool = False
    ) -> AsyncGenerator[tuple[str, str], None]:
        """Yields each text_output and finish_reason. Closing it early stops the engine.

        It gives up after `silence` seconds, since Triton never ends the answers of a dead router.
        """
        request, ticket = _request(model, inputs), secrets.token_hex(16)
        request.parameters[TICKET].string_param = ticket
        request.parameters[BARE].bool_param = is_bare
        # A task reads to the end in any case, since Triton counts a dropped stream as a failure.
        responses: asyncio.Queue[_Response] = asyncio.Queue()
        reading = spawn(self._stream(request, responses.put_nowait))
        try:
            while True:
                async with asyncio.timeout(silence):
                    response = await responses.get()
                if response is None:
                    return
                if isinstance(response, RequestError):
                    raise response
                yield response
        except TimeoutError:
            raise Unavailable(f"The replica has sent nothing for {silence:g} s.") from None
        finally:
            if not reading.done():
                asyncio.get_running_loop().call_later(silence, reading.cancel)
                cancel = _request(ROUTER, EMPTY_REQUEST)
                cancel.parameters[CANCEL].string_param = ticket
                spawn(self._stream(cancel, lambda _: None, _READ_SECONDS))

    async def _stream(
        self, request: Any, deliver: Callable[[_Response], None], seconds: float = _GENERATE_SECONDS
    ) -> None:
        """Delivers each response, then an error if there is one, and last None."""
        try:
            call = self._stub.ModelStreamInfer(timeout=seconds, metadata=_STATUS_CODES)
            # A write fails if the call has ended, and reading then says why.
            with suppress(asyncio.InvalidStateError):
                await call.write(request)
                await call.done_writing()
            async for each in call:
                answer = each.infer_response
                pairs = zip(answer.outputs, answer.raw_output_contents, strict=True)
                # A text has its length in four bytes before it.
                texts = {tensor.name: data[4:] for tensor, data in pairs}
                if each.error_message:
                    deliver(RequestError(502, "model_failed", each.error_message))
                elif "finish_reason" in texts:
                    deliver((texts["text_output"].decode(), texts["finish_reason"].decode()))
        except (grpc.aio.AioRpcError, grpc.aio.UsageError) as error:
            deliver(self._translated(error))
        finally:
            deliver(None)

    def _translated(self, error: Any) -> RequestError:
        if isinstance(error, grpc.aio.UsageError):
            return Unavailable("The replica has left the pool.")
        code, message = error.code(), without_ensembles(str(error.details()))
        if code == _Code.UNAVAILABLE and self._tls != self._read_tls():
            self.close()
            self._connect()
        if code in _GONE or shows(answered(message), "dead process"):
            return Unavailable(message)
        if code == _Code.INVALID_ARGUMENT and TICKET in message:
            return Unavailable("A replica's router is older than the gateway. Restart its pod.")
        if code == _Code.INVALID_ARGUMENT:
            return RequestError(400, "invalid_value", message)
        if code == _Code.DEADLINE_EXCEEDED:
            return RequestError(504, "timeout", "Triton did not answer in time.")
        return RequestError(502, "model_failed", message)


def _request(model: str, inputs: Inputs) -> Any:
    request = messages.ModelInferRequest(model_name=model)
    for name, value in inputs.items():
        if isinstance(value, np.ndarray):
            request.inputs.add(
                name=name, datatype=np_to_triton_dtype(value.dtype), shape=value.shape
            )
            request.raw_input_contents.append(value.tobytes())
        else:
            request.inputs.add(name=name, datatype="BYTES", shape=(1, len(value)))
            texts = (struct.pack("<I", len(each)) + each for each in map(str.encode, value))
            request.raw_input_contents.append(b"".join(texts))
    return request
