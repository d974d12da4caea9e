"""Reconciles a LoraAdapter: observe, decide, act, write status."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import Failure
from triton_lora.api.model import Json
from triton_lora.backends.registry import Defaults
from triton_lora.controller.jobs.runner import Jobs
from triton_lora.controller.jobs.slots import Slots
from triton_lora.controller.pools.pool import Pool
from triton_lora.controller.pools.registry import Pools
from triton_lora.controller.reconcilers.deletion import remove
from triton_lora.controller.reconcilers.services import Services
from triton_lora.controller.replicas.actions import Actions
from triton_lora.controller.runtime.queue import (
    BUSY_RESYNC_SECONDS,
    Key,
    WorkQueue,
    jittered,
    key_of,
)
from triton_lora.controller.runtime.shared_reads import SharedReads
from triton_lora.controller.status import StatusWriter
from triton_lora.decide.actions import RunJob
from triton_lora.decide.adapter import AdapterDecision, decide_adapter
from triton_lora.decide.build.builds import store_questions
from triton_lora.decide.build.losses import needs_of, suspects_loss
from triton_lora.decide.observation import AdapterObservation, JobView, Stored
from triton_lora.decide.ownership import place_of
from triton_lora.errors import StoreError
from triton_lora.identity.labels import FINALIZER
from triton_lora.kube.client import Kind, Kube


def _is_new(run: RunJob, seen: AdapterObservation) -> bool:
    job = seen.jobs.get(run.name)
    return job is None or job.result is not None or not job.attempt


@dataclass(eq=False)
class AdapterReconciler:
    _kube: Kube
    _queue: WorkQueue
    _pools: Pools
    _jobs: Jobs
    _slots: Slots
    _services: Services
    _writer: StatusWriter
    _defaults: Defaults

    def __post_init__(self) -> None:
        self._actions = Actions(self._queue, self._writer)
        self._bases = SharedReads[BaseModel | None]()
        self._listings = SharedReads[list[Json]]()

    async def __call__(self, key: Key) -> float | None:
        if (found := self._writer.cache.current(key)) is None:
            self._writer.cache.invalidate(key)
            found = await self._kube.get(Kind.of(LoraAdapter), key.namespace, key.name)
        if found is None:
            self._actions.acknowledge(key)
            self._services.forget(key)
            self._jobs.forget(key)
            # Someone may have taken the finalizer off.
            for each in self._pools.in_namespace(key.namespace):
                each.reservations.forget(key.name)
                each.cleaner.wake()
            await self._pools.unrecord(key)
            self._slots.wait_in(key, [], urgent=False)
            return None
        adapter = LoraAdapter.model_validate(found)
        finalizers = adapter.metadata.finalizers
        if adapter.metadata.deletion_timestamp:
            self._slots.wait_in(key, [], urgent=False)
            return await self._finalize(key, adapter) if FINALIZER in finalizers else None
        if FINALIZER not in finalizers:
            adapter = await self._set_finalizers(adapter, [*finalizers, FINALIZER])

        seen, pool = await self._observe(key, adapter)
        if seen.adapter is not adapter and pool and seen.base and pool.awaits_pins(seen.base):
            # The base is about to recover its pins, without which a canary would be given up.
            return 1.0
        now = datetime.now(UTC)
        decision = decide_adapter(seen, now)
        if not any(_is_new(run, seen) for run in decision.jobs):
            return await self._act(adapter, seen, pool, decision, now)
        base = adapter.spec.base_model
        async with self._slots.turn(key.namespace, base):
            wave = await self._slots.observe(key.namespace, base, decision.jobs, decision.status)
            # While it waited for its turn, another adapter's Job may have done the same work.
            seen, pool = await self._observe(key, adapter)
            seen, now = replace(seen, wave=wave), datetime.now(UTC)
            return await self._act(adapter, seen, pool, decide_adapter(seen, now), now)

    async def _act(
        self,
        stored: LoraAdapter,
        seen: AdapterObservation,
        pool: Pool | None,
        decision: AdapterDecision,
        now: datetime,
    ) -> float:
        """`stored` lacks what `seen.adapter` has recovered from the store."""
        adapter, key = seen.adapter, key_of(stored)
        # No await between observing the replicas and starting the actions, or the view goes stale.
        if pool:
            pool.reservations.record(key.name, decision.reservations)
            if decision.own_pods is not None:
                pool.own_pods[key] = decision.own_pods
            # The name has clients again, so what a deleted namesake left is replaced, not unloaded.
            if decision.status.history:
                pool.deletions.name_returned(key.name)
            for action in decision.actions:
                self._actions.start(adapter, pool.replicas[action.pod], pool.store, action)
        lanes = [(key.namespace, adapter.spec.base_model, step) for step in decision.awaits]
        self._slots.wait_in(key, lanes, urgent=decision.state.kind != "ready")

        # Before the status write, after which the result that outdated these Jobs is dropped.
        jobs = await self._jobs.discard(adapter, seen.jobs, decision.discard)
        if seen.pool:
            await self._services.apply(key, adapter, seen.pool, decision.routes)
        else:
            self._services.forget(key)
        if self._services.problem(key) != seen.service_problem:
            # The decision assumed another outcome for the Service, so decide again.
            return 0.0

        if pool:
            # Before status, so that no replica can come back with less than status has promised.
            await pool.record(adapter, decision.status)
        # Before the Jobs, so that status shows the attempt even if a Job is rejected.
        on_change = pool.adapter_changed if pool else None
        is_written = await self._writer.write(stored, decision.status, decision.state, on_change)
        # Our own status is an input of the next decision.
        if is_written and (seen.results or not decision.is_final_for(stored.status)):
            self._queue.nudge(key)
        if pool and adapter is not stored:
            self._writer.event(adapter, "Recovered", "Its history is taken from the store.")
            await pool.histories.recovered(adapter, decision.status)
        for objection in decision.ignored:
            self._writer.event(adapter, "CommandIgnored", objection, warning=True)
        self._actions.acknowledge(key, len(seen.results))
        attempt = decision.status.attempt or ""
        await self._jobs.apply(adapter, attempt, decision.jobs, jobs, decision.exiting)

        is_busy = decision.held or decision.jobs or seen.service_problem
        resync = jittered(BUSY_RESYNC_SECONDS if is_busy else self._queue.resync_seconds)
        return min((decision.wake_at - now).total_seconds(), resync) if decision.wake_at else resync

    async def _observe(
        self, key: Key, adapter: LoraAdapter
    ) -> tuple[AdapterObservation, Pool | None]:
        base, jobs = await asyncio.gather(self._base_of(key, adapter), self._jobs.observe(adapter))
        status, pool = adapter.status, None
        names = [] if base else await self._base_names(key.namespace)
        if status.pool and (status.current or status.candidate):
            pool = await self._pools.get(key, status.pool)
        if pool is None and base:
            pool = await self._pools.get(key, base.spec.pool)
        if pool is None:
            return AdapterObservation(adapter, base, None, jobs=jobs, base_names=names), None
        if recovered := await pool.histories.recover_adapter(
            adapter, partial(pool.has_loaded, key.name)
        ):
            place = place_of(pool.resource).uri
            adapter = adapter.replace(status=recovered.replace(pool=pool.key.name, store=place))
        secrets = await pool.secret_versions(base) if base else None
        uploads = await self._look_up(adapter, pool)
        missing = await self._missing(adapter, pool, jobs)
        return AdapterObservation(
            adapter,
            base,
            pool.view(),
            {
                pod: e.loaded_models(key.name)
                for pod, e in pool.replicas.items()
                if e.knows(key.name)
            },
            jobs,
            uploads,
            self._actions.results(key),
            self._defaults,
            others=pool.reservations.others(key.name),
            service_problem=self._services.problem(key),
            base_names=names,
            secrets=secrets,
            missing=missing,
        ), pool

    async def _base_of(self, key: Key, adapter: LoraAdapter) -> BaseModel | None:
        base = Key(BaseModel.kind, key.namespace, adapter.spec.base_model)

        async def read() -> BaseModel | None:
            found = await self._kube.get(Kind.of(BaseModel), base.namespace, base.name)
            return BaseModel.model_validate(found) if found else None

        self._queue.depend(key, on=base)
        return await self._bases.read(base, read)

    async def _base_names(self, namespace: str) -> list[str]:
        listing = partial(self._kube.list, Kind.of(BaseModel), namespace)
        return [each["metadata"]["name"] for each in await self._listings.read(namespace, listing)]

    async def _look_up(
        self, adapter: LoraAdapter, pool: Pool
    ) -> dict[str, Stored | Failure | None]:
        view, uploads = pool.view(), {}
        if store := pool.usable_store:
            # The pool's view reports the outage.
            with suppress(StoreError):
                for key, kind in store_questions(adapter.status, view, self._defaults).items():
                    uploads[key] = await store.find_upload(kind, key)
        return uploads

    async def _missing(
        self, adapter: LoraAdapter, pool: Pool, jobs: dict[str, JobView]
    ) -> frozenset[str] | None:
        if (store := pool.usable_store) is None:
            return None
        results = self._actions.results(key_of(adapter))
        if is_suspect := suspects_loss(adapter.status, jobs, results):
            store.contents.suspect()
        afresh = is_suspect or adapter.status.lost is not None
        return await store.missing(needs_of(adapter.status), afresh)

    async def _finalize(self, key: Key, adapter: LoraAdapter) -> float | None:
        pool = await self._pools.get(key, adapter.status.pool) if adapter.status.pool else None
        await self._pools.unrecord(key)
        last_access = self._pools.last_access(adapter)
        if not await remove(self._kube, self._writer, adapter, pool, last_access):
            return 1.0
        if pool is None:
            await self._pools.deleted_without_pool(adapter)
        others = [each for each in adapter.metadata.finalizers if each != FINALIZER]
        await self._set_finalizers(adapter, others)
        return None

    async def _set_finalizers(self, adapter: LoraAdapter, finalizers: list[str]) -> LoraAdapter:
        change = {"resourceVersion": adapter.metadata.resource_version, "finalizers": finalizers}
        self._writer.cache.invalidate(key_of(adapter))
        patched = await self._kube.patch(
            Kind.of(LoraAdapter), adapter.namespace, adapter.name, {"metadata": change}
        )
        return LoraAdapter.model_validate(patched)
