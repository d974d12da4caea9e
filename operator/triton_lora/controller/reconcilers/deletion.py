"""Unloads a deleted adapter. This needs neither the store nor the pool."""

import asyncio
from collections.abc import Iterable
from datetime import UTC, datetime

from triton_lora.api.adapter import LoraAdapter
from triton_lora.controller.pools.pool import Pool
from triton_lora.controller.replicas.replica import Replica
from triton_lora.controller.replicas.unloading import unload
from triton_lora.controller.status import StatusWriter
from triton_lora.decide.deletion import (
    decide_deletion,
    models_that_may_be_loading,
    pods_to_unload,
    unloads,
)
from triton_lora.kube.client import PODS, Kube
from triton_lora.store.gc.keep import retention_of
from triton_lora.triton.access import TritonAccess
from triton_lora.triton.client import Triton
from triton_lora.triton.errors import TritonError, WrongControlMode


async def remove(
    kube: Kube,
    writer: StatusWriter,
    adapter: LoraAdapter,
    pool: Pool | None,
    last_access: TritonAccess | None,
) -> bool:
    """Returns False for another try. `last_access` is for the pods of a pool that is gone."""
    for replica in _replicas(pool):
        replica.abandon(adapter.name)
    left = await _unload_everywhere(kube, adapter, pool, last_access) if unloads(adapter) else []
    if (deletion := decide_deletion(adapter, left, datetime.now(UTC))) is None:
        return False
    is_recorded = pool is not None and await pool.adapter_deleted(adapter)
    if pool and (deletion.skipped or (adapter.status.revisions and not is_recorded)):
        abandoned = (m for each in _replicas(pool) for m in each.abandoned.get(adapter.name, ()))
        models = models_that_may_be_loading(adapter, abandoned)
        if not await pool.deletions.add(adapter, deletion.skipped, models, is_recorded):
            return False
    writer.event(adapter, deletion.reason, deletion.message, warning=bool(deletion.skipped))
    if pool:
        pool.reservations.forget(adapter.name)
    for replica in _replicas(pool):
        replica.abandoned.pop(adapter.name, None)
    if retention_of(adapter) and not is_recorded:
        message = (
            "The pool or its store is out of reach. The files that were noted there as retained "
            "stay. Those of a revision from the last moments are noted when it is back."
        )
        writer.event(adapter, "RetentionUnconfirmed", message, warning=True)
    return True


def _replicas(pool: Pool | None) -> list[Replica]:
    return list(pool.replicas.values()) if pool else []


async def _unload_everywhere(
    kube: Kube, adapter: LoraAdapter, pool: Pool | None, last_access: TritonAccess | None
) -> list[str]:
    """Returns the pods that may still hold something."""

    async def unload_from(pod: str, address: str) -> bool:
        # A replica's own connection knows which of the pool's keys its Triton was started with.
        if (known := pool and pool.replicas.get(pod)) and known.triton.address == address:
            return await _unload(known.triton, adapter, known.abandoned.get(adapter.name, ()))
        triton = Triton(address, pool.access.triton if pool else last_access)
        try:
            return await _unload(triton, adapter)
        finally:
            await triton.close()

    names = [each.pod for each in adapter.status.replicas]
    recorded = {name: await kube.get(PODS, adapter.namespace, name) for name in names}
    addresses = pods_to_unload(adapter, recorded, (each.view() for each in _replicas(pool)))
    unloaded = await asyncio.gather(*(unload_from(*each) for each in addresses.items()))
    # Read back, or an adapter that is created again at once would seem to be serving.
    await asyncio.gather(*(each.refresh() for each in _replicas(pool) if each.view().controllable))
    for replica in _replicas(pool):
        replica.engines.wake()
    return [pod for pod, done in zip(addresses, unloaded, strict=True) if not done]


async def _unload(triton: Triton, adapter: LoraAdapter, abandoned: Iterable[str] = ()) -> bool:
    try:
        await unload(triton, adapter.name, models_that_may_be_loading(adapter, abandoned))
    except TritonError as error:
        return isinstance(error, WrongControlMode)
    return True
