"""All pools that the operator knows, from their first read until shortly after their deletion."""

import asyncio
from collections import defaultdict

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.pool import TritonPool
from triton_lora.backends.registry import Defaults
from triton_lora.controller.pools.ownership import PoolOwnership
from triton_lora.controller.pools.pool import Pool, adapters_of
from triton_lora.controller.runtime.queue import RESYNC_SECONDS, Key, WorkQueue
from triton_lora.controller.status import StatusWriter
from triton_lora.decide.ownership import place_of
from triton_lora.kube.client import Kind, Kube
from triton_lora.store.gc.keep import retention_of
from triton_lora.triton.access import TritonAccess


class Pools:
    def __init__(
        self, kube: Kube, queue: WorkQueue, writer: StatusWriter, defaults: Defaults
    ) -> None:
        self._kube = kube
        self._defaults = defaults
        self._writer = writer
        self._ownership = PoolOwnership(kube)
        self._queue = queue
        self._pools: dict[Key, Pool] = {}
        self._readable: set[Key] = set()
        self._heirs: set[Key] = set()
        """Pools that may take over the pods of a deleted one, and have not read them yet."""
        self._last_access: dict[Key, TritonAccess] = {}
        self._closed: list[Pool] = []
        self._left_behind: list[LoraAdapter] = []
        self._locks: defaultdict[Key, asyncio.Lock] = defaultdict(asyncio.Lock)

    def in_namespace(self, namespace: str) -> list[Pool]:
        return [pool for key, pool in self._pools.items() if key.namespace == namespace]

    async def unrecord(self, key: Key) -> None:
        for pool in self.in_namespace(key.namespace):
            pool.served.discard(key.name)
            pool.own_pods.pop(key, None)
            await pool.recorder.remove(key.name)

    async def deleted_without_pool(self, adapter: LoraAdapter) -> None:
        """Remembers the adapter, so that the next pool on its store records what it retains."""
        key = Key(TritonPool.kind, adapter.namespace, adapter.status.pool or "")
        if closed := next((each for each in reversed(self._closed) if each.key == key), None):
            await closed.histories.adapter_deleted(adapter)
        if retention_of(adapter):
            self._left_behind.append(adapter)

    def _has_heir(self, gone: Pool) -> bool:
        others = self.in_namespace(gone.key.namespace)
        return any(place_of(each.resource) == place_of(gone.resource) for each in others)

    def last_access(self, adapter: LoraAdapter) -> TritonAccess | None:
        """Returns the keys of the adapter's deleted pool, whose pods may still have to unload
        it."""
        key = Key(TritonPool.kind, adapter.namespace, adapter.status.pool or "")
        return self._last_access.get(key)

    async def get(self, asker: Key, name: str) -> Pool | None:
        key = Key(TritonPool.kind, asker.namespace, name)
        self._queue.depend(asker, on=key)
        if pool := self._pools.get(key):
            pool.own_pods.pop(asker, None)
        is_current = key in self._readable and key not in self._heirs
        return self._pools[key] if is_current else await self.sync(key)

    async def sync(self, key: Key) -> Pool | None:
        async with self._locks[key]:
            found = await self._kube.get(Kind.of(TritonPool), key.namespace, key.name)
            if found is None:
                self._readable.discard(key)
                self._heirs.discard(key)
                if gone := self._pools.pop(key, None):
                    # Before any await, or an adapter would find its renamed pool without pods.
                    self._heirs |= {each.key for each in self.in_namespace(key.namespace)}
                    self._last_access[key] = gone.access.triton
                    await gone.close(has_heir=self._has_heir(gone))
                    self._closed.append(gone)
                    asyncio.get_running_loop().call_later(RESYNC_SECONDS, self._closed.remove, gone)
                    self._left_behind += filter(retention_of, gone.cleaner.unsettled())
                    self._queue.wake_dependents(key)
                return None
            resource = TritonPool.model_validate(found)
            if key not in self._pools:
                self._last_access.pop(key, None)
                self._pools[key] = Pool(
                    resource, self._kube, self._queue, self._writer, self._ownership, self._defaults
                )
            pool, is_heir = self._pools[key], key in self._heirs
            await pool.sync(resource)
            if is_heir or key not in self._readable:
                # Wait for a first read, or its adapters would report every replica lost.
                await asyncio.gather(*(each.first_read() for each in pool.replicas.values()))
            if is_heir:
                self._heirs.discard(key)
            if key not in self._readable:
                await pool.resume(await adapters_of(self._kube, resource))
                self._readable.add(key)
                for adapter in list(self._left_behind):
                    if adapter.status.store == place_of(resource).uri:
                        self._left_behind.remove(adapter)
                        await pool.adapter_deleted(adapter)
                pool.cleaner.start()
            else:
                await pool.keep_record()
            return pool
