"""Watches each pool's pods, so that the API server sends us no event of any other pod."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from triton_lora.controller.pools.pool import Pool
from triton_lora.controller.pools.registry import Pools
from triton_lora.controller.runtime.health import Health
from triton_lora.controller.runtime.list_watch import ListWatch
from triton_lora.controller.runtime.queue import Key, WorkQueue
from triton_lora.errors import Refusal
from triton_lora.identity.labels import JOB_LABEL
from triton_lora.kube.client import PODS, Kube, Selection
from triton_lora.tasks import spawn, together


class PodWatches:
    def __init__(self, kube: Kube, health: Health, queue: WorkQueue, pools: Pools) -> None:
        self._kube = kube
        self._health = health
        self._queue = queue
        self._pools = pools
        self._running: dict[Key, dict[Selection, asyncio.Task[None]]] = {}

    def update(self, key: Key) -> None:
        """Starts and stops watches to match the pool as last read. Call it after each reconcile."""
        former = self._running.pop(key, {})
        for pool in self._pools.in_namespace(key.namespace):
            if pool.key == key:
                self._running[key] = {
                    each: former.pop(each) if each in former else spawn(self._watch(key, each))
                    for each in _selections(pool)
                }
        for task in former.values():
            task.cancel()

    async def _watch(self, key: Key, selection: Selection) -> None:
        watch = ListWatch(self._kube, self._health, selection, lambda *_: self._queue.wake(key))

        async def wake_once_listed() -> None:
            # No event tells of a pod that went between the pool's own listing and this one.
            await watch.listed.wait()
            self._queue.wake(key)

        await together([watch.run(), wake_once_listed()])


def _selections(pool: Pool) -> Iterator[Selection]:
    namespace = pool.key.namespace
    # The pool's status reports an invalid selector.
    with suppress(Refusal):
        yield Selection(PODS, namespace, f"{pool.resource.spec.selector.query()},!{JOB_LABEL}")
    # No label is known to match these, and a field selector takes only one name.
    for name in pool.facts().unselected:
        yield Selection(PODS, namespace, fields=f"metadata.name={name}")
