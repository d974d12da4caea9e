"""The liveness check, and the HTTP server of /healthz, /readyz and /metrics."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

log = logging.getLogger(__name__)


class _Deadline(NamedTuple):
    due: float
    fault: str


class Health:
    """A watchdog: each part sets a deadline for its next sign of life. Thread-safe."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._deadlines: dict[Hashable, _Deadline] = {}

    def expect(self, part: Hashable, within: float, fault: str) -> None:
        self._deadlines[part] = _Deadline(self._clock() + within, fault)

    def forget(self, part: Hashable) -> None:
        self._deadlines.pop(part, None)

    def faults(self) -> list[str]:
        now = self._clock()
        return [each.fault for each in self._deadlines.copy().values() if each.due < now]


async def serve_endpoints(
    host: str, port: int, health: Health, is_ready: Callable[[], bool]
) -> web.AppRunner:
    async def liveness(_: web.Request) -> web.Response:
        if faults := " ".join(health.faults()):
            log.error("%s", faults)
        return web.Response(status=500 if faults else 200, text=faults or "ok")

    async def readiness(_: web.Request) -> web.Response:
        if is_ready():
            return web.Response(text="ok")
        return web.Response(status=503, text="The Lease has not been read yet: see the log.")

    async def metrics(_: web.Request) -> web.Response:
        # In a thread, because this loop also renews the Lease.
        body = await asyncio.to_thread(generate_latest)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    for path, handler in (("/healthz", liveness), ("/readyz", readiness), ("/metrics", metrics)):
        app.router.add_get(path, handler)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
    return runner
