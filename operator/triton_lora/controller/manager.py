"""Wires together all that the leader does, and runs it on an event loop of its own."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import uvloop

from triton_lora import tasks
from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.pool import TritonPool
from triton_lora.controller import metrics
from triton_lora.controller.jobs.runner import Jobs
from triton_lora.controller.jobs.slots import Slots
from triton_lora.controller.pools.registry import Pools
from triton_lora.controller.reconcilers.adapter import AdapterReconciler
from triton_lora.controller.reconcilers.base_model import BaseReconciler
from triton_lora.controller.reconcilers.pool import PoolReconciler
from triton_lora.controller.reconcilers.services import Services
from triton_lora.controller.runtime.health import Health
from triton_lora.controller.runtime.pod_watches import PodWatches
from triton_lora.controller.runtime.queue import Key, Reconcile, WorkQueue
from triton_lora.controller.runtime.scope import ScopedKube
from triton_lora.controller.runtime.watches import Watches
from triton_lora.controller.settings import Settings
from triton_lora.controller.status import StatusWriter

# Store calls wait in threads. With the default of cores + 4, a few uploads would block all.
_THREADS = 64
_BLOCKED_LOOP_SECONDS = 60.0


class Manager:
    def __init__(self, settings: Settings, health: Health) -> None:
        self._settings = settings
        self._health = health
        self._stop: Future[None] = Future()

    def run(self) -> None:
        """Runs the operator. Returns only when all its tasks and threads have ended."""
        with ThreadPoolExecutor(_THREADS) as threads:
            uvloop.run(self._run(threads))

    def stop(self) -> None:
        """Asks `run` to return. Safe to call from any thread."""
        self._stop.set_result(None)

    async def _run(self, threads: ThreadPoolExecutor) -> None:
        asyncio.get_running_loop().set_default_executor(threads)
        kube = await ScopedKube.connect()
        running = asyncio.create_task(self._operate(kube))
        ends = [running, asyncio.create_task(self._beat())]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            running.cancel()
            await asyncio.wait([running])
            if not running.cancelled():
                running.result()
        finally:
            await kube.close()

    async def _beat(self) -> None:
        """Tells the liveness probe that the event loop runs, until `stop` is called."""
        # Shielded, or the end of the loop would cancel the future that `stop` is about to set.
        stop = asyncio.shield(asyncio.wrap_future(self._stop))
        while not stop.done():
            self._health.expect("loop", _BLOCKED_LOOP_SECONDS, "The event loop is blocked.")
            await asyncio.wait([stop], timeout=_BLOCKED_LOOP_SECONDS / 10)

    async def _operate(self, kube: ScopedKube) -> None:
        settings, queue = self._settings, WorkQueue(self._health)
        await kube.enter(settings.namespaces, settings.cluster_reads)
        writer = StatusWriter(kube)
        pools = Pools(kube, queue, writer, settings.defaults)
        jobs = Jobs(kube, settings, writer)
        slots, services = Slots(kube, queue), Services(kube)
        reconcilers: dict[str, Reconcile] = {
            TritonPool.kind: PoolReconciler(kube, pools, writer, settings.defaults),
            BaseModel.kind: BaseReconciler(kube, pools, jobs, writer),
            LoraAdapter.kind: AdapterReconciler(
                kube, queue, pools, jobs, slots, services, writer, settings.defaults
            ),
        }
        pod_watches = PodWatches(kube, self._health, queue, pools)

        async def reconcile(key: Key) -> float | None:
            with ExitStack() as afterwards:
                if key.kind == TritonPool.kind:
                    afterwards.callback(pod_watches.update, key)
                elif key.kind == LoraAdapter.kind:
                    for pool in pools.in_namespace(key.namespace):
                        afterwards.enter_context(pool.reservations.reconciling(key.name))
                delay = await reconcilers[key.kind](key)
            if delay is None:
                metrics.OBJECTS.forget(key)
            return delay

        watches = Watches(kube, self._health, queue, jobs, slots, services, writer.cache)

        async def work() -> None:
            await watches.await_listings()
            await queue.run(reconcile)

        parts = [tasks.spawn(each) for each in (watches.run(), work(), kube.await_other_rights())]
        try:
            done, _ = await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            await tasks.cancel_all()
