"""Reconciles a BaseModel."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from triton_lora.api.base_model import BaseModel
from triton_lora.controller.jobs.runner import Jobs
from triton_lora.controller.pools.pool import Pool
from triton_lora.controller.pools.registry import Pools
from triton_lora.controller.runtime.queue import BUSY_RESYNC_SECONDS, RESYNC_SECONDS, Key, jittered
from triton_lora.controller.status import StatusWriter
from triton_lora.decide.base import base_needs, decide_base, digest_to_confirm, is_lost
from triton_lora.decide.observation import BaseObservation, Stored
from triton_lora.errors import StoreError
from triton_lora.kube.client import Kind, Kube


async def _look_up(base: BaseModel, pool: Pool) -> frozenset[str]:
    digest = digest_to_confirm(base, pool.resource.spec.store)
    if digest and (store := pool.usable_store):
        # The pool's view reports the outage.
        with suppress(StoreError):
            if isinstance(await store.find_upload("bases", digest), Stored):
                return frozenset({digest})
    return frozenset()


async def _missing(base: BaseModel, pool: Pool) -> frozenset[str] | None:
    if (store := pool.usable_store) is None:
        return None
    spec = pool.resource.spec.store
    return await store.missing(base_needs(base, spec), afresh=is_lost(base, spec))


@dataclass(eq=False)
class BaseReconciler:
    _kube: Kube
    _pools: Pools
    _jobs: Jobs
    _writer: StatusWriter

    async def __call__(self, key: Key) -> float | None:
        found = await self._kube.get(Kind.of(BaseModel), key.namespace, key.name)
        if found is None or found["metadata"].get("deletionTimestamp"):
            self._jobs.forget(key)
            self._wake_cleaners(key)
            return None
        base = BaseModel.model_validate(found)
        pool = await self._pools.get(key, base.spec.pool)
        jobs, as_read = await self._jobs.observe(base), base
        if pool and (recovered := await pool.histories.recover_base(base)):
            base = base.replace(status=recovered)
        stored = await _look_up(base, pool) if pool else frozenset[str]()
        secrets = await pool.secret_versions(base) if pool else None
        missing = await _missing(base, pool) if pool else None
        seen = BaseObservation(base, pool.view() if pool else None, jobs, stored, secrets, missing)
        decision = decide_base(seen, datetime.now(UTC))
        jobs = await self._jobs.discard(base, jobs, decision.discard)
        if pool:
            await pool.histories.put_base(base, decision.status)
        await self._writer.write(
            as_read, decision.status, decision.state, lambda: self._wake_cleaners(key)
        )
        await self._jobs.apply(base, decision.status.attempt or "", decision.jobs, jobs)
        return jittered(BUSY_RESYNC_SECONDS if decision.jobs else RESYNC_SECONDS)

    def _wake_cleaners(self, key: Key) -> None:
        """Wakes the clean-up of every pool, since the base may have named another one before."""
        for pool in self._pools.in_namespace(key.namespace):
            pool.cleaner.wake()
