"""Wins, keeps and releases the Lease. Run as a program, it releases a given holder's Lease."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from triton_lora.api.model import Json
from triton_lora.controller.runtime import fence
from triton_lora.controller.runtime.election import Election
from triton_lora.kube.client import LEASES, ApiError, Conflict, Kube

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_RELEASE_SECONDS = 5.0
# Time to log why the process ends, before the fence kills it.
_EXIT_LOG_SECONDS = 0.25


class LeaseLost(Exception):
    pass


class Lease:
    def __init__(
        self,
        kube: Kube,
        namespace: str,
        name: str,
        election: Election,
        on_term: Callable[[float], None],
    ) -> None:
        """`on_term` is called after each renewal, with the time until which we may act."""
        self.was_read = False
        self.address = (namespace, name, election.identity)
        self._kube = kube
        self._namespace, self._name = namespace, name
        self._election = election
        self._on_term = on_term
        self._term_end = 0.0
        self._last_logged = ""

    async def win(self) -> None:
        while not await self._try(self._election.term_seconds / 2):
            await asyncio.sleep(_POLL_SECONDS)
        self._log_once(logging.INFO, f"Leading as {self._election.identity}.")

    async def keep(self) -> None:
        """Renews the Lease until it is lost, and then raises LeaseLost."""
        election, pause = self._election, self._election.renew_seconds
        while True:
            await asyncio.sleep(min(pause, self._time_left()))
            if (left := self._time_left()) <= 0:
                raise LeaseLost(f"it was not renewed within {election.term_seconds:.0f} s")
            renewed = await self._try(min(left, election.term_seconds / 2))
            if election.holder not in ("", election.identity):
                raise LeaseLost(f"{election.holder} holds it")
            pause = election.renew_seconds if renewed else _POLL_SECONDS

    def _time_left(self) -> float:
        return self._term_end - _EXIT_LOG_SECONDS - fence.now()

    async def _try(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                return await self._take()
        except Conflict:
            return False
        except (ApiError, TimeoutError) as error:
            cause = str(error) or "The API server did not answer in time."
            self._log_once(logging.WARNING, f"The Lease {self._name} is out of reach: {cause}")
            return False

    async def _take(self) -> bool:
        election = self._election
        found = await self._kube.get(LEASES, self._namespace, self._name)
        self.was_read = True
        election.observe(found.get("spec", {}) if found else None, fence.now())
        if not election.may_take(fence.now()):
            self._log_once(logging.INFO, f"Standing by while {election.holder} leads.")
            return False
        spec, sent_at = election.lease_spec(datetime.now(UTC)), fence.now()
        if found:
            await _replace(self._kube, found, spec)
        else:
            body = {"metadata": {"name": self._name}, "spec": spec}
            await self._kube.create(LEASES, self._namespace, body)
        election.observe(spec, fence.now())
        self._term_end, self._last_logged = sent_at + election.term_seconds, ""
        self._on_term(self._term_end)
        return True

    def _log_once(self, level: int, message: str) -> None:
        if message != self._last_logged:
            self._last_logged = message
            log.log(level, "%s", message)


async def release(kube: Kube, namespace: str, name: str, holder: str) -> None:
    """Releases the Lease of a holder that has stopped. If this fails, the Lease expires."""
    with suppress(ApiError, TimeoutError):
        async with asyncio.timeout(_RELEASE_SECONDS):
            while found := await kube.get(LEASES, namespace, name):
                if found.get("spec", {}).get("holderIdentity") != holder:
                    return
                # A renewal that was given up on may have landed in between.
                with suppress(Conflict):
                    await _replace(kube, found, found["spec"] | {"holderIdentity": ""})
                    return


async def _replace(kube: Kube, found: Json, spec: Json) -> None:
    """Writes the spec. The resource version lets only one of two writers win."""
    path = LEASES.path(found["metadata"]["namespace"], found["metadata"]["name"])
    await kube.call("PUT", path, found | {"spec": spec})


async def _release_for(namespace: str, name: str, holder: str) -> None:
    kube = await Kube.connect()
    await release(kube, namespace, name, holder)
    await kube.close()


if __name__ == "__main__":
    asyncio.run(_release_for(*sys.argv[1:]))
