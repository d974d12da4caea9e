"""The gRPC connection to one Triton, and what its failures mean.

Triton reads its key and its certificate only at its start. So a connection keeps the ones that
work, and turns to the pool's newer ones when they fail: during a rolling restart, old and new pods
are both reached.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
import tritonclient.grpc.aio as grpc_client
from tritonclient.utils import InferenceServerException

from triton_lora.triton.access import Key, Tls, TritonAccess
from triton_lora.triton.errors import (
    AccessRefused,
    Disconnected,
    NoAnswer,
    NotFound,
    TritonError,
    WrongControlMode,
    answered,
    expected_header,
    shows,
)

_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's own back-off grows to two minutes, for which a restarted replica would stay empty.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 300),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]


class Channel:
    def __init__(self, address: str, access: TritonAccess) -> None:
        self.access = access
        """The pool's latest credentials, which this connection may not use yet."""
        self._address = address
        self._closed = False
        self._key = access.keys[0] if access.keys else None
        self._tls = access.tls
        self._client = self._open(access.tls)

    async def close(self) -> None:
        self._closed = True
        await self._client.close()

    async def call(self, request: Callable[[Any, dict[str, str]], Awaitable[Any]]) -> Any:
        """Calls `request` with a tritonclient client and headers, trying each key in turn."""
        refused: list[Key | None] = []
        while True:
            key = self._key
            try:
                return await self._translated(
                    request(self._client, {key.header: key.value} if key else {})
                )
            except AccessRefused:
                refused.append(key)
                untried = [each for each in self.access.keys if each not in refused]
                # A key that is meant for TLS does not go out in plain text.
                if not untried or (self.access.tls and not self._tls):
                    raise
                self._key = untried[0]
            except Disconnected:
                await self._renew()
                raise

    async def _renew(self) -> None:
        if self._tls != self.access.tls and not self._closed:
            self._tls, self._key = self.access.tls, next(iter(self.access.keys), None)
            former, self._client = self._client, self._open(self._tls)
            await former.close()

    def _open(self, tls: Tls | None) -> Any:
        if tls is None:
            return grpc_client.InferenceServerClient(self._address, channel_args=_OPTIONS)
        credentials = grpc.ssl_channel_credentials(tls.authority, tls.private_key, tls.certificate)
        name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
        return grpc_client.InferenceServerClient(
            self._address, creds=credentials, channel_args=[*_OPTIONS, *name]
        )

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
        answer = answered(message)
        if shows(answer, "polling"):
            return WrongControlMode(
                "WrongControlMode",
                "Triton refuses to load models: start it with --model-control-mode=explicit.",
            )
        if status.endswith(("DEADLINE_EXCEEDED", "CANCELLED")):
            return NoAnswer("ReplicaUnreachable", message)
        if status.endswith("NOT_FOUND"):
            return NotFound("TritonError", message, said=message)
        if not status.endswith(("UNAVAILABLE", "UNKNOWN")):
            return answer
        if header := expected_header(message):
            return self._refusal(header)
        if self._tls and shows(answer, "TLS"):
            cause = message.rpartition(f"{self._address}: ")[2].rstrip(".")
            return Disconnected(
                "TlsFailed",
                f"TLS with Triton at {self._address} fails: {cause}. Check that it runs with "
                "--grpc-use-ssl, and that spec.tls fits its certificate.",
            )
        if status.endswith("UNKNOWN"):
            return answer
        return Disconnected("ReplicaUnreachable", message, said=message)

    def _refusal(self, header: str) -> AccessRefused:
        name = header.removeprefix("triton-grpc-protocol-")
        if not any(each.header == header for each in self.access.keys):
            fix = f"set spec.restrictedApi, with the header {name} and a Secret that has the key."
        else:
            fix = (
                "it was started with another key than that of spec.restrictedApi.secretRef. "
                "Restart the pod, or put that key into the Secret as previousKey. Triton must get "
                "its key without a line break at the end."
            )
        return AccessRefused(
            "AccessRefused", f"Triton's restricted API refuses the operator: {fix}"
        )
