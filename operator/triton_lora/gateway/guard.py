"""What every call under /v1 passes: the key, the size limit, the metrics and cancellation."""

import asyncio
import hmac

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from triton_lora.gateway.errors import RequestError
from triton_lora.gateway.metrics import Metrics, Tally
from triton_lora.gateway.settings import Settings

TALLY = "tally"
"""The key of the request's Tally in its scope."""
_CLIENT_LEFT = 499


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/v1/"):
            return await self._app(scope, receive, send)
        tally = scope[TALLY] = Tally()
        headers = dict(scope["headers"])
        try:
            self._require_key(headers.get(b"authorization", b""))
            body = await self._body(receive, headers.get(b"content-length", b""))
            # `curl -d` calls its JSON a form.
            scope["headers"] = [*(headers | {b"content-type": b"application/json"}).items()]
            await self._answer(scope, body, receive, send, tally)
        except RequestError as error:
            tally.status = error.status
            await error.response()(scope, receive, send)
        except Exception:
            tally.status = 500
            raise
        finally:
            self._metrics.record(tally)

    def _require_key(self, header: bytes) -> None:
        scheme, _, given = header.partition(b" ")
        matches = [
            hmac.compare_digest(given.strip(), each) for each in self._settings.client_keys()
        ]
        if scheme.lower() != b"bearer" or not any(matches):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise RequestError(401, "invalid_api_key", message)

    async def _body(self, receive: Receive, stated: bytes) -> bytes:
        limit, body = self._settings.max_body_bytes, bytearray()
        size, goes_on = int(stated) if stated.isdigit() else 0, True
        while goes_on and size <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise RequestError(_CLIENT_LEFT, "client_left", "The request broke off.")
            body += message.get("body", b"")
            size, goes_on = len(body), message.get("more_body", False)
        if size > limit:
            problem = f"The body has more than {limit} bytes. Send less in one request."
            raise RequestError(413, "request_too_large", problem)
        return bytes(body)

    async def _answer(
        self, scope: Scope, body: bytes, receive: Receive, send: Send, tally: Tally
    ) -> None:
        """Runs the application, and cancels it if the client leaves. That stops the engine."""
        unread: list[Message] = [{"type": "http.request", "body": body}]
        is_answered = False

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        async def note(message: Message) -> None:
            nonlocal is_answered
            if message["type"] == "http.response.start":
                tally.status = message["status"]
            elif is_answered := not message.get("more_body"):
                listener.cancel()
            await send(message)

        async def listen() -> None:
            await receive()
            if not is_answered:
                limit.reschedule(0)

        listener = asyncio.create_task(listen())
        try:
            async with asyncio.timeout(None) as limit:
                await self._app(scope, replay, note)
        except TimeoutError:
            if not limit.expired():
                raise
            tally.status = _CLIENT_LEFT
        finally:
            listener.cancel()
