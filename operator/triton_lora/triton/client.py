"""One Triton server, over gRPC.

Over HTTP a load would block every client connection that shares its worker thread.

Triton reads its key and its certificate only at its start. So a connection keeps the ones that
work, and turns to the pool's newer ones when they fail: during a rolling restart, old and new pods
are both reached.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import grpc
import tritonclient.grpc.aio as grpc_client
from google.protobuf.json_format import MessageToDict
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from triton_lora.api.model import Json
from triton_lora.identity.names import trial_alias
from triton_lora.triton.access import Key, Tls, TritonAccess
from triton_lora.triton.errors import (
    AccessRefused,
    Disconnected,
    NoAnswer,
    NotFound,
    TritonError,
    answered,
    error_of,
    shows,
)
from triton_lora.verification.probes import Tensors

READ_SECONDS = 5.0
INFER_SECONDS = 120.0
# Time to download and deserialise an engine of tens of gigabytes.
LOAD_SECONDS = 1800.0
# A switch takes under a second, but waits for a free load thread, and 26 s if the store is down.
SWITCH_SECONDS = 60.0
_STATISTICS_TRIES = 5
_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's own back-off grows to two minutes, for which a restarted replica would stay empty.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 300),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]


class Counts(NamedTuple):
    succeeded: int = 0
    failed: int = 0
    nanoseconds: int = 0


class Triton:
    def __init__(self, address: str, access: TritonAccess | None = None) -> None:
        self.address = address
        self._access = access or TritonAccess()
        """The pool's latest credentials, which this connection may not use yet."""
        self._closed = False
        self._connect()

    def _connect(self) -> None:
        """Opens a channel with the latest credentials."""
        self._key = next(iter(self._access.keys), None)
        self._tls = self._access.tls
        creds, options = channel_settings(self._tls)
        self._client = grpc_client.InferenceServerClient(
            self.address, creds=creds, channel_args=options
        )

    def use(self, access: TritonAccess) -> None:
        """Sets new credentials, which are used once the present ones fail."""
        self._access = access

    async def close(self) -> None:
        self._closed = True
        await self._client.close()

    async def request_counts(self) -> dict[str, Counts]:
        """Returns the counts of every loaded model. Unlike the index, this spares the store."""
        for tries_left in reversed(range(_STATISTICS_TRIES)):
            try:
                answer = await self._call("get_inference_statistics", READ_SECONDS)
                break
            except TritonError as error:
                # Triton fails the whole call if a model leaves while it goes through them.
                if not (tries_left and shows(error, "model in transit")):
                    raise
        stats = ((model.name, model.inference_stats) for model in answer.model_stats)
        return {name: Counts(e.success.count, e.fail.count, e.success.ns) for name, e in stats}

    async def is_loaded(self, model: str) -> bool:
        return bool(await self._call("is_model_ready", READ_SECONDS, model))

    async def config(self, model: str) -> Json | None:
        """Returns a model's config, or None if Triton says that the model is not loaded."""
        try:
            answer = await self._call("get_model_config", READ_SECONDS, model)
        except NotFound:
            return None
        except NoAnswer:
            # For a model that is loading or unloading, Triton answers UNAVAILABLE.
            if await self.is_loaded(model):
                raise
            return None
        return MessageToDict(answer.config, preserving_proto_field_name=True)

    async def load(self, model: str) -> None:
        await self._call("load_model", LOAD_SECONDS, model)

    async def load_inline(self, model: str, config: str, files: Mapping[str, bytes]) -> None:
        await self._call("load_model", SWITCH_SECONDS, model, config=config, files=files)

    async def unload(self, model: str) -> None:
        await self._call("unload_model", READ_SECONDS, model)

    async def check_control(self) -> None:
        """No call reports the control mode, but only `explicit` accepts an unload."""
        await self.unload(trial_alias(""))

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

        responses = await self._send(ask)
        if error := next((error for _, error in responses if error), None):
            raise answered(str(error.message()))
        answers = list(filter(None, (_outputs(result) for result, _ in responses)))
        if len(answers) != 1:
            raise TritonError("TritonError", f"{model} gave {len(answers)} responses, and not one")
        return answers[0]

    async def _call(self, method: str, seconds: float, *arguments: Any, **options: Any) -> Any:
        return await self._send(
            lambda client, headers: getattr(client, method)(
                *arguments, headers=headers, client_timeout=seconds, **options
            )
        )

    async def _send(self, request: Callable[[Any, dict[str, str]], Awaitable[Any]]) -> Any:
        """Calls `request` with a tritonclient client and headers, trying each key in turn."""
        refused: list[Key | None] = []
        while True:
            key = self._key
            headers = {key.header: key.value} if key else {}
            try:
                return await self._translated(request(self._client, headers))
            except AccessRefused:
                refused.append(key)
                untried = [each for each in self._access.keys if each not in refused]
                # A key that is meant for TLS does not go out in plain text.
                if not untried or (self._access.tls and not self._tls):
                    raise
                self._key = untried[0]
            except Disconnected:
                if self._tls != self._access.tls and not self._closed:
                    former = self._client
                    self._connect()
                    await former.close()
                raise

    async def _translated(self, call: Awaitable[Any]) -> Any:
        try:
            return await call
        except (grpc.aio.UsageError, asyncio.CancelledError) as error:
            # Closing a channel cancels its calls, which must not cancel the callers' tasks.
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from error
            raise NoAnswer("ReplicaUnreachable", "the connection was closed") from error
        except InferenceServerException as error:
            raise self._error(str(error.status()), str(error.message())) from error
        except grpc.aio.AioRpcError as error:
            # tritonclient does not wrap what a stream raises.
            raise self._error(str(error.code()), str(error.details())) from None

    def _error(self, status: str, message: str) -> TritonError:
        headers = [each.header for each in self._access.keys]
        return error_of(status, message, self.address, self._tls is not None, headers)


def channel_settings(tls: Tls | None) -> tuple[Any, list[tuple[str, int | str]]]:
    """Returns the credentials and the options of a gRPC channel to Triton."""
    if tls is None:
        return None, list(_OPTIONS)
    name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    creds = grpc.ssl_channel_credentials(tls.authority, tls.private_key, tls.certificate)
    return creds, [*_OPTIONS, *name]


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
