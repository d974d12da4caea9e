"""Ends a deleted adapter as its deletionPolicy says. It needs neither the store nor the pool."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from triton_lora.api.adapter import LoraAdapter
from triton_lora.artifacts.names import adapter_of, scratch_front
from triton_lora.clients.kube import PODS, Kube
from triton_lora.clients.triton import Triton, TritonError, WrongControlMode
from triton_lora.clients.triton_access import TritonAccess
from triton_lora.clients.triton_config import front_target
from triton_lora.controller.pods import is_replica
from triton_lora.controller.pools import Pool
from triton_lora.controller.replica import Replica
from triton_lora.controller.status import StatusWriter
from triton_lora.controller.tasks import spawn
from triton_lora.decide.needs import retention_of

_DELETION_SECONDS = 30.0


async def remove(
    kube: Kube,
    writer: StatusWriter,
    adapter: LoraAdapter,
    pool: Pool | None,
    last_access: TritonAccess | None = None,
) -> bool:
    """False where it wants another try. `last_access` is for the pods of a pool that is gone."""
    if adapter.spec.deletion_policy == "Orphan":
        for replica in pool.replicas.values() if pool else ():
            replica.abandon(adapter.name)
        writer.event(adapter, "Orphaned", "The running pods keep the model until they restart.")
    elif left := await _unload_everywhere(kube, adapter, pool, last_access):
        assert adapter.metadata.deletion_timestamp
        waited = datetime.now(UTC) - adapter.metadata.deletion_timestamp
        if waited.total_seconds() < _DELETION_SECONDS:
            return False
        silent = (pool.replicas[pod] for pod in left if pool and pod in pool.replicas)
        await asyncio.gather(*(_owe_removal(each, adapter) for each in silent))
        message = f"Gave up on {', '.join(left)}: the models may stay there until a restart."
        writer.event(adapter, "UnloadSkipped", message, warning=True)
    else:
        writer.event(adapter, "Removed", "No replica holds the adapter any more.")
    if pool:
        pool.ledger.forget(adapter.name)
        for replica in pool.replicas.values():
            replica.cut_off.pop(adapter.name, None)
    settled = pool is not None and await pool.cleaner.adapter_deleted(adapter)
    if retention_of(adapter) and not settled:
        message = (
            "The pool or its store is out of reach. The files that were noted there as retained "
            "stay, but those of a revision from the last moments may be collected."
        )
        writer.event(adapter, "RetentionUnconfirmed", message, warning=True)
    return True


async def _unload_everywhere(
    kube: Kube, adapter: LoraAdapter, pool: Pool | None, last_access: TritonAccess | None
) -> list[str]:
    """Returns the pods that may still hold something."""

    async def remove_from(pod: str, address: str) -> bool:
        # A replica's own connection knows which of the pool's keys its Triton was started with.
        if (known := pool and pool.replicas.get(pod)) and known.triton.address == address:
            return await _remove(known.triton, adapter, known.cut_off.get(adapter.name, ()))
        triton = Triton(address, pool.access.triton if pool else last_access)
        try:
            return await _remove(triton, adapter)
        finally:
            await triton.close()

    addresses = await _recorded_pods(kube, adapter)
    for replica in pool.replicas.values() if pool else ():
        replica.abandon(adapter.name)
        view = replica.view()
        # One that has never answered, and gets no traffic, was never given anything.
        if view.address and (view.controllable or view.serves or view.pod_ready):
            addresses[view.pod] = view.address
    removed = await asyncio.gather(*(remove_from(*each) for each in addresses.items()))
    # Or an adapter that is created again at once would be taken for serving.
    replicas = pool.replicas.values() if pool else ()
    await asyncio.gather(*(each.refresh() for each in replicas if each.view().controllable))
    for replica in replicas:
        replica.housekeeping.wake()
    return [pod for pod, done in zip(addresses, removed, strict=True) if not done]


async def _recorded_pods(kube: Kube, adapter: LoraAdapter) -> dict[str, str]:
    """Only pods that are still the same: an address may have gone to another Triton since."""
    addresses = {}
    for replica in adapter.status.replicas:
        pod = await kube.get(PODS, adapter.namespace, replica.pod)
        same = pod and is_replica(pod) and replica.incarnation.startswith(pod["metadata"]["uid"])
        if same and replica.revision:
            addresses[replica.pod] = replica.address
    return addresses


async def _remove(triton: Triton, adapter: LoraAdapter, cut_off: Iterable[str] = ()) -> bool:
    try:
        unloaded = await _unload_listed(triton, adapter.name)
        await asyncio.gather(*map(triton.unload, sorted(_coming(adapter, cut_off) - unloaded)))
    except TritonError as error:
        return isinstance(error, WrongControlMode)
    return True


async def _owe_removal(replica: Replica, adapter: LoraAdapter) -> None:
    triton, coming = replica.triton, _coming(adapter, replica.cut_off.get(adapter.name, ()))

    async def unload_when_loaded(model: str) -> None:
        # Triton goes on with it after our deadline, and other adapters must not wait for that.
        with suppress(TritonError):
            await triton.unload(model)

    async def pay() -> None:
        for model in sorted(coming - await _unload_listed(triton, adapter.name)):
            spawn(unload_when_loaded(model))

    await replica.owe(adapter.name, pay)


def _coming(adapter: LoraAdapter, cut_off: Iterable[str]) -> set[str]:
    """Statistics leave out a model that is still loading, and an unload waits for that load."""
    revisions = (each for each in (adapter.status.candidate, adapter.status.current) if each)
    return {*cut_off, *(build.model for each in revisions for build in each.builds if build.model)}


async def _unload_listed(triton: Triton, name: str) -> set[str]:
    loaded = await triton.request_counts()
    config = await triton.config(name)
    if config is None or front_target(config):
        await triton.unload(name)
    await triton.unload(scratch_front(name))
    revisions = {each for each in loaded if each != name == adapter_of(each)}
    for model in sorted(revisions):
        await triton.unload(model)
    return revisions
