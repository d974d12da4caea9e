"""Runs a pool's clean-up in the background: at the start, after a change, and when it is due."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Protocol, TypeVar

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.conditions import Failure
from triton_lora.api.memory import format_size
from triton_lora.api.model import parse_duration
from triton_lora.api.pool import CleanupStatus, Collected, TritonPool
from triton_lora.api.resource import Resource
from triton_lora.decide.observation import PoolView
from triton_lora.decide.state import failure_of
from triton_lora.errors import TritonLoraError
from triton_lora.identity import layout
from triton_lora.identity.manifests import Owner, Retention
from triton_lora.kube.client import Kube
from triton_lora.store.gc.collector import Collector, Survey, read_usage, write_owner
from triton_lora.store.gc.garbage import marks_of, next_due, used_items
from triton_lora.store.gc.inventory import Item
from triton_lora.store.gc.keep import Keep, Loaded, Usage, retention_of, what_to_keep
from triton_lora.store.model_store import ModelStore
from triton_lora.tasks import spawn, to_the_end

log = logging.getLogger(__name__)

T = TypeVar("T")

# Longer than a quick Job or load, so that a survey does not compete with the rollout that woke it.
_DEBOUNCE_SECONDS = 4.0
# In a large fleet the status writes never pause, so the debounce needs a limit.
_LONGEST_WAIT_SECONDS = 120.0
# Polling, since no event reports the end of a Job without an owner, or a deleted record.
_JOB_WAIT = timedelta(seconds=30)
_LONG_WAIT = timedelta(hours=1)
_FIRST_RETRY = timedelta(seconds=10)


class Session(Protocol):
    """A pool's store, as the event loop uses it."""

    uri: str
    files: ModelStore

    async def check(self) -> None: ...
    async def ask(self, call: Callable[[ModelStore], T]) -> T: ...
    def folder_lock(self, model: str) -> asyncio.Lock: ...


class CleanedPool(Protocol):
    resource: TritonPool

    @property
    def usable_store(self) -> Session | None: ...

    def view(self) -> PoolView: ...


@dataclass(eq=False)
class Cleaner:
    kube: Kube
    event: Callable[[Resource, str, str, bool], None]
    owner_record: Callable[[TritonPool], Awaitable[Owner]]
    pool: CleanedPool
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.status = self.pool.resource.status.cleanup
        self._woken = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._collector: Collector | None = None
        self._surveyed: object = None
        """The inputs of the last survey. The store is not listed again until they change."""
        self._due_at: datetime | None = None
        self._deleted: dict[str, LoraAdapter] = {}
        """By uid, the adapters deleted since the last survey, which may never have seen them."""
        self._unsettled: dict[str, LoraAdapter] = {}
        """Those of them whose deletion policy is not yet recorded in the store."""

    def start(self) -> None:
        self._task = spawn(self._run())
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def look_again(self) -> None:
        self._surveyed = None
        self.wake()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
        # Adapters that are deleted after their pool can no longer reach its store.
        if session := self.pool.usable_store:
            pool = self.pool.resource
            try:
                usage = await read_usage(self.kube, pool, [pool.namespace], Loaded())
                await session.ask(lambda store: _write_retentions(store, usage, {}))
            except TritonLoraError as error:
                log.warning("%s: retained files were not noted: %s", session.uri, error)

    async def adapter_deleted(self, adapter: LoraAdapter) -> None:
        """Records its deletion policy in the store, now or at the next collection."""
        uid, settled = adapter.metadata.uid, False
        if session := self.pool.usable_store:
            with suppress(TritonLoraError):
                await session.ask(lambda store: _settle(store, adapter))
                settled = True
        self._deleted[uid] = adapter
        if not settled:
            self._unsettled[uid] = adapter
        self.look_again()

    def unsettled(self) -> list[LoraAdapter]:
        return list(self._unsettled.values())

    async def _run(self) -> None:
        look_at, retry = None, _FIRST_RETRY
        while True:
            await self._wait(look_at)
            if (session := self.pool.usable_store) is None:
                look_at = None  # the end of the problem wakes us
                continue
            try:
                look_at, retry = await self._clean(session), _FIRST_RETRY
                continue
            except TritonLoraError as error:
                # An outage of the store has its own place in the pool's conditions.
                with suppress(TritonLoraError):
                    await session.check()
                if self.pool.usable_store is session:
                    self._report(blocked=failure_of(error))
            except Exception:
                log.exception("%s: the collection failed", session.uri)
            self._surveyed = None
            look_at, retry = datetime.now(UTC) + retry, min(retry * 2, _LONG_WAIT)

    async def _wait(self, until: datetime | None) -> None:
        with suppress(TimeoutError):
            seconds = (until - datetime.now(UTC)).total_seconds() if until else None
            await asyncio.wait_for(self._woken.wait(), seconds)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                while self._woken.is_set():
                    self._woken.clear()
                    await asyncio.sleep(_DEBOUNCE_SECONDS)

    async def _clean(self, session: Session) -> datetime | None:
        """Collects if the usage has changed or an item is due. Returns when to look again."""
        pool = self.pool.resource
        if self._collector is None or self._collector.store is not session.files:
            owner = await self.owner_record(pool)
            self._collector = Collector(
                self.kube, session.files, owner, self._loaded, session.folder_lock
            )
            self._surveyed = None
        collector = self._collector
        usage = await collector.usage(pool)
        is_due = self._due_at is not None and self._due_at <= datetime.now(UTC)
        if is_due or self._surveyed != await to_the_end(_survey_inputs, usage):
            # A change during the collection sets it to None, and so asks for another.
            self._surveyed = started = object()
            usage = await self._collect(collector, pool)
            inputs = await to_the_end(_survey_inputs, usage)
            if self._surveyed is started:
                self._surveyed = inputs
        waits = [_LONG_WAIT if job.ended else _JOB_WAIT for job in usage.jobs]
        times = [self._due_at, *(datetime.now(UTC) + wait for wait in waits)]
        return min(filter(None, times), default=None)

    async def _collect(self, collector: Collector, pool: TritonPool) -> Usage:
        store = collector.store
        # Another cluster's admin may have deleted our owner record as stale.
        await to_the_end(write_owner, store, collector.owner)
        deleted = list(self._deleted.values())
        for adapter in self.unsettled():
            await to_the_end(_settle, store, adapter)
            del self._unsettled[adapter.metadata.uid]
        stored = await collector.survey(pool)
        known = stored.inventory.retained
        retained = await to_the_end(_write_retentions, store, stored.usage, known)
        survey = await to_the_end(_restart_grace, stored.with_retained(retained), deleted)

        grace, now = parse_duration(pool.spec.cleanup.grace_period), datetime.now(UTC)
        garbage = await to_the_end(survey.garbage, grace, now)
        marks = marks_of(garbage)
        await collector.write_marks(stored.marks, marks)
        for adapter in deleted:
            self._deleted.pop(adapter.metadata.uid, None)
        if survey.shared:
            self._due_at = now + _LONG_WAIT
            self._report(blocked=failure_of(survey.shared))
            return survey.usage

        removed = await collector.sweep(survey, grace, now) if pool.spec.cleanup.enabled else []
        gone = {item.id for item in removed}
        await collector.write_marks(marks, {k: v for k, v in marks.items() if k not in gone})
        self._due_at = next_due(garbage, now) if pool.spec.cleanup.enabled else None
        if pool.spec.cleanup.enabled and len(removed) < sum(e.is_due(now) for e in garbage):
            self._due_at = now + _FIRST_RETRY
        self._report(removed=removed)
        return survey.usage

    async def _loaded(self) -> Loaded:
        view = self.pool.view()
        unread = [e for e in view.replicas if e.address and not e.controllable]
        return Loaded(
            frozenset(model for replica in view.replicas for model in replica.serves),
            tuple(each.pod for each in (*unread, *view.terminating)),
        )

    def _report(self, removed: Sequence[Item] = (), blocked: Failure | None = None) -> None:
        pool, before = self.pool.resource, self.status or CleanupStatus()
        last = before.last
        if removed:
            size = sum(item.size for item in removed)
            last = Collected(time=datetime.now(UTC), count=len(removed), size=size)
            message = f"Unused items removed from the store: {len(removed)}, {format_size(size)}."
            self.event(pool, "Collected", message, False)
        if blocked and blocked != before.blocked:
            message = f"Nothing is collected from the store. {blocked.message}"
            self.event(pool, blocked.reason, message, True)
        status = CleanupStatus(last=last, blocked=blocked) if last or blocked else None
        if status != self.status:
            self.status = status
            self.on_change()


def _survey_inputs(usage: Usage) -> object:
    jobs = {(job.name, job.created, job.ended) for job in usage.jobs}
    retentions = list(map(retention_of, usage.own_adapters))
    return usage.pool.spec.cleanup, what_to_keep(usage), jobs, list(filter(None, retentions))


def _settle(store: ModelStore, adapter: LoraAdapter) -> None:
    """Writes a deleted adapter's retention record. Delete removes all records of its name."""
    if retention := retention_of(adapter):
        store.write(_retention_key(adapter), retention)
    elif adapter.spec.deletion_policy == "Delete":
        folder = layout.retention_folder(adapter.namespace, adapter.name)
        store.delete([each.key for each in store.objects(folder)])


def _write_retentions(
    store: ModelStore, usage: Usage, known: Mapping[str, Retention]
) -> dict[str, Retention]:
    """Updates the retention records of live adapters, and returns all that the store now has.

    They are written ahead because the store may be out of reach when an adapter is deleted.
    """
    records = dict(known)
    for adapter in usage.own_adapters:
        key = _retention_key(adapter)
        if retention := retention_of(adapter):
            if known.get(key) != retention:
                store.write(key, retention)
            records[key] = retention
        elif records.pop(key, None):
            store.delete([key])
    return records


def _retention_key(adapter: LoraAdapter) -> str:
    return layout.retention_key(adapter.namespace, adapter.name, adapter.metadata.uid)


def _restart_grace(survey: Survey, adapters: Sequence[LoraAdapter]) -> Survey:
    """Drops the marks of what these adapters used, so that its grace period starts again."""
    keep = Keep()
    for adapter in adapters:
        keep.add_revisions(adapter.name, adapter.status.revisions)
    used = used_items(survey.inventory, keep)
    return replace(survey, marks={k: v for k, v in survey.marks.items() if k not in used})
