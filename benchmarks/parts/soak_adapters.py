"""The soak's adapters, and how each goes round its versions."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.changes import Changes, await_unload, introduce
from benchmarks.parts.soak_clients import Client
from benchmarks.parts.soak_tally import GATEWAY, Change, Tally
from tests.e2e.cluster import Cluster, Version, message
from triton_lora.decide.rollout.switch import UNLOAD_GRACE
from triton_lora.sandbox.session import holds


@dataclass(frozen=True)
class Adapter:
    name: str
    mode: str
    versions: list[Version]
    unloads: bool
    """Whether it waits for the old revision to be unloaded, so that each of its swaps loads."""


def create_adapters(cluster: Cluster) -> list[Adapter]:
    """Takes each adapter through its versions, so that the soak itself needs no Job."""
    # Two each, since a rollback window keeps only one old revision loaded.
    shared, own = ([cluster.train(), cluster.train()] for _ in range(2))
    adapters = [
        Adapter("merged-quick-a", "Merged", shared, unloads=False),
        Adapter("merged-quick-b", "Merged", shared[::-1], unloads=False),
        Adapter("merged-loading", "Merged", shared, unloads=True),
        Adapter("runtime-quick-a", "Runtime", shared, unloads=False),
        Adapter("runtime-quick-b", "Runtime", shared[::-1], unloads=False),
        # Equal factors are one model in Triton, which another adapter would keep loaded.
        Adapter("runtime-loading", "Runtime", own, unloads=True),
    ]

    def create(adapter: Adapter) -> None:
        window = {adapter.name: "0s" if adapter.unloads else "1h"}
        introduce(cluster, window, adapter.versions, "bert", mode=adapter.mode)
        # The API server then stops tracking who owns each field, which slows every write.
        untracked = '--patch={"metadata": {"managedFields": [{}]}}'
        cluster.kubectl("patch", f"lora/{adapter.name}", "--type=merge", untracked)

    with ThreadPoolExecutor(len(adapters)) as threads:
        list(threads.map(create, adapters))
    return adapters


class Swapper:
    def __init__(
        self,
        cluster: Cluster,
        changes: Changes,
        adapter: Adapter,
        clients: list[Client],
        tally: Tally,
    ) -> None:
        self._cluster, self._changes, self._adapter, self._tally = cluster, changes, adapter, tally
        self._hosts = list(cluster.ready_replicas().values())
        self._clients = clients
        tally.changes[adapter.name].append(Change(adapter.versions[-1].name, -math.inf, -math.inf))

    async def run(self, is_enough: Callable[[], bool]) -> None:
        """Swaps until it is enough, and then once more, to show that the last kill has healed."""
        await self._confirm()
        for version in itertools.cycle(self._adapter.versions):
            is_last = is_enough()
            if problem := await self._change(version):
                self._tally.stuck.append(f"{self._adapter.name} {problem}")
                return
            await self._confirm()
            if is_last:
                return
            if self._adapter.unloads and (problem := await self._unload()):
                self._tally.stuck.append(f"{self._adapter.name} {problem}")
                return

    async def _change(self, version: Version) -> str | None:
        """Returns what went wrong, if anything."""
        name, change = self._adapter.name, Change(version.name, time.monotonic())
        self._tally.changes[name].append(change)
        try:
            adapter = await self._changes.settle(name, version)
        except TimeoutError:
            return f"did not get Ready: {message(await self._changes.until(name, bool))}"
        if not holds(adapter, "Ready"):
            return f"has stalled: {message(adapter)}"
        change.ready_at = time.monotonic()
        return None

    async def _confirm(self) -> None:
        """Calls by every route before the next change, while only one version is right."""
        requests = await asyncio.gather(*(each.call() for each in self._clients))
        self._tally.confirm(self._adapter.mode, [e for e in requests if e.route != GATEWAY])

    async def _unload(self) -> str | None:
        # The operator unloads nothing sooner, so polling would only take CPU time.
        await asyncio.sleep(UNLOAD_GRACE.total_seconds())
        try:
            await asyncio.to_thread(await_unload, self._cluster, self._hosts, self._adapter.name)
        except Exception as error:
            return f"did not unload its old revision: {error}"
        return None
