"""The main thread: signals, probes and the Lease, which a busy manager cannot delay.

A process leads at most once. What it knew as the leader is stale afterwards, so it ends.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
import uuid
from collections.abc import Awaitable
from typing import NoReturn

from triton_lora.controller import metrics
from triton_lora.controller.manager import Manager
from triton_lora.controller.runtime.election import Election
from triton_lora.controller.runtime.fence import Fence
from triton_lora.controller.runtime.health import Health, serve_endpoints
from triton_lora.controller.runtime.lease import Lease, LeaseLost, release
from triton_lora.controller.settings import Settings
from triton_lora.kube.client import Kube

log = logging.getLogger(__name__)

# Long enough for the store's clean-up to put back the records that it has hidden.
_STOP_SECONDS = 3.0


async def run_process(settings: Settings) -> NoReturn:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    kube, health = await Kube.connect(), Health()
    lease = _lease(kube, settings)
    if settings.http_host:
        await serve_endpoints(
            settings.http_host, settings.http_port, health, lambda: not lease or lease.was_read
        )
    stopping, code = asyncio.create_task(stop.wait()), 0
    if lease:
        winning = asyncio.create_task(lease.win())
        await asyncio.wait([winning, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not winning.cancel():
            winning.result()
    if not stop.is_set():
        code = await _lead(Manager(settings, health), lease, stopping)
    if lease:
        await release(kube, *lease.address)
    os._exit(code)


def _lease(kube: Kube, settings: Settings) -> Lease | None:
    if not settings.lease_name:
        return None
    identity = settings.identity or f"{socket.gethostname()}_{uuid.uuid4()}"
    election = Election(identity, settings.lease_seconds)
    return Lease(kube, settings.lease_namespace, settings.lease_name, election, Fence().kill_at)


async def _lead(manager: Manager, lease: Lease | None, stopping: Awaitable[object]) -> int:
    """Runs the manager. Returns the exit code once it has stopped acting."""
    keeping = asyncio.create_task(_keep(lease)) if lease else None
    metrics.LEADER.set(1)
    working = asyncio.create_task(asyncio.to_thread(manager.run))
    ends = [working, asyncio.ensure_future(stopping)]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    log.info("Stopping.")
    manager.stop()
    await asyncio.wait([working], timeout=_STOP_SECONDS)
    if not working.done():
        _abandon_threads(lease)
    if keeping:
        keeping.cancel()
    if error := working.exception():
        log.error("The operator has failed", exc_info=error)
    return 1 if error else 0


async def _keep(lease: Lease) -> None:
    try:
        await lease.keep()
    except LeaseLost as cause:
        log.error("Ending, because the Lease is lost: %s.", cause)
        os._exit(1)


def _abandon_threads(lease: Lease | None) -> NoReturn:
    """Ends stuck threads with `exec` before the Lease is released: they cannot be cancelled."""
    if lease:
        os.execv(sys.executable, [sys.executable, "-m", Lease.__module__, *lease.address])
    os._exit(0)
