"""Writes a pool's record to the store, and hands its changes to each sidecar.

A change is written before status reports it, so that the operator may die at any moment. It goes
to the sidecars directly too, since a deletion or a rollback does not wait for the store. What the
store has not taken by then goes to the fallback.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

from triton_lora.api.adapter import AdapterStatus, LoraAdapter
from triton_lora.api.pool import TritonPool
from triton_lora.backends.registry import Defaults
from triton_lora.controller.pools.access import Access
from triton_lora.controller.pools.store_session import StoreSession
from triton_lora.controller.record.fallback import Fallback
from triton_lora.controller.record.versions import Versions
from triton_lora.controller.record.writing import Writer
from triton_lora.controller.replicas.replica import Replica
from triton_lora.controller.runtime.shared_reads import SharedReads
from triton_lora.decide.observation import PoolView, Reservation
from triton_lora.errors import Refusal, TritonLoraError
from triton_lora.identity import layout
from triton_lora.kube.client import ApiError
from triton_lora.record.contents import head_of, served_of
from triton_lora.record.filling import load_of
from triton_lora.record.format import Served, fallback_bytes, fallback_key, sealed, unsealed

log = logging.getLogger(__name__)


class RecordedPool(Protocol):
    replicas: dict[str, Replica]
    access: Access
    resource: TritonPool
    has_rival: bool

    @property
    def store(self) -> StoreSession | None: ...
    def view(self) -> PoolView: ...


@dataclass
class _Copy:
    """What a sidecar has."""

    version: int | None = None
    is_failing: bool = False
    pushes: SharedReads[None] = field(default_factory=SharedReads)


class Recorder:
    def __init__(self, pool: RecordedPool, defaults: Defaults, fallback: Fallback) -> None:
        self._pool, self._defaults, self._fallback = pool, defaults, fallback
        self._record = Versions()
        """It has no head unless the pool owns its store."""
        self._copies: WeakKeyDictionary[Replica, _Copy] = WeakKeyDictionary()
        self._written: object = None
        self._stored_version = 0
        self._is_checked = False
        self._writer = Writer(self._catch_up)
        self._unpublished: set[str] = set()
        """The adapters whose change is to be published again, because that failed."""
        self._promised = 0
        """The last version that status may have reported."""
        self._fallback_writes = SharedReads[None]()

    @property
    def is_started(self) -> bool:
        return self._record.head is not None

    def is_written(self, name: str) -> bool:
        """Whether the store has the last change of this adapter."""
        has_record = self.is_started and self._pool.access.sidecar
        return not has_record or self._record.changed_in(name) <= self._stored_version

    def start(self, installation: str, adapters: Iterable[LoraAdapter]) -> None:
        record, view = self._record, self._pool.view()
        for each in adapters:
            # A reconcile knows better than a listing that began before it.
            if not record.has_seen(each.name):
                record.put(each.name, served_of(each, each.status, None, len(view.replicas)))
        record.set_head(head_of(view, installation, self._defaults, None))

    def stop(self) -> None:
        self._record, self._stored_version, self._promised = Versions(), 0, 0

    async def withdraw(self) -> None:
        if head := self._record.head:
            self._record.set_head(head.replace(withdrawn=True))
            with suppress(ApiError):
                await self._publish()

    def close(self) -> None:
        self._writer.close()

    def follow_pool(self) -> None:
        """Takes up changes to the pool's spec, pods, token and store."""
        if head := self._record.head:
            self._record.set_head(
                head_of(self._pool.view(), head.installation, self._defaults, head)
            )
            self._writer.wake()

    def check_store(self) -> None:
        """Writes the record again if the store does not have it as it was written."""
        self._is_checked = False
        self._writer.wake()

    async def put(self, adapter: LoraAdapter, status: AdapterStatus) -> None:
        record = self._record
        before, pods = record.served.get(adapter.name), len(record.head.pods) if record.head else 0
        await self._change(adapter.name, served_of(adapter, status, before, pods))

    async def remove(self, name: str) -> None:
        # After a start, the store may have an adapter that this process has never recorded.
        if not self.is_written(name):
            self._unpublished.add(name)
        await self._change(name, None)

    def loaded_on(self, replica: Replica) -> Iterator[tuple[str, Reservation]]:
        """Yields the memory of each adapter that the pod's sidecar may have loaded."""
        head, served, view = self._record.head, self._record.served, replica.view()
        if (
            head
            and view.budget
            and (pod := next((e for e in head.pods if e.uid == view.uid), None))
        ):
            for name in view.serves & served.keys():
                if load := load_of(served[name], head, pod):
                    yield name, load.reservation

    async def _change(self, name: str, served: Served | None) -> None:
        if self._record.put(name, served) or name in self._unpublished:
            self._unpublished.add(name)
            await self._publish()
            self._unpublished.discard(name)

    async def _publish(self) -> None:
        """Waits a moment for the store and for the sidecars, but not for those that fail."""
        if self.is_started and self._pool.access.sidecar:
            pushes = (self._push(e) for e in self._behind() if not self._copies[e].is_failing)
            version = self._record.latest
            await self._writer.flush(*pushes)
            if self._stored_version < min(version, self._record.latest):
                self._promised = max(self._promised, version)
                await self._fallback_writes.read(None, self._update_fallback)

    async def _update_fallback(self) -> None:
        pool, link, record = self._pool, self._pool.access.sidecar, self._record
        if pool.has_rival or not (link and link.tokens and record.head):
            return
        store = pool.resource.spec.store
        key, is_down = fallback_key(store.uri, store.endpoint), pool.view().store_problem
        if is_down and not self._stored_version and await self._fallback.is_used(key):
            # An earlier process, or a deleted pool, has left one.
            self._promised = record.latest
        # A new process can go back to the stored record's version, if nothing has changed.
        if self._stored_version < min(self._promised, record.latest):
            if not self._fallback.has(key, record.latest):
                data = fallback_bytes(record.to_bytes(), store.uri, link.tokens)
                await self._fallback.put(key, record.latest, data)
        elif self._stored_version:
            await self._fallback.clear(key)

    async def _catch_up(self) -> bool:
        is_done = await self._write()
        await self._fallback_writes.read(None, self._update_fallback)
        return is_done

    def _state(self) -> tuple[object, ...]:
        link = self._pool.access.sidecar
        return (self._pool.store, link.tokens, self._record.latest) if link else (self._pool.store,)

    async def _write(self) -> bool:
        """Returns whether the store and all sidecars are up to date."""
        store, link, record = self._pool.store, self._pool.access.sidecar, self._record
        if not (store and record.head) or (self._is_checked and self._written == self._state()):
            return not self._push_beside()
        if store.problem or (link and not link.tokens):
            self._push_beside()
            return False
        key, found = (
            layout.record_key(record.head.installation, self._pool.resource.namespace),
            None,
        )
        try:
            if not (self._is_checked and link):
                found = await store.ask(lambda files: files.read_bytes(key))
                self._is_checked = True
            if found and link and not self._stored_version:
                with suppress(Refusal):
                    record.go_on_from(unsealed(found, store.uri, link.tokens[0], key))
        finally:
            self._push_beside()
        state, version = self._state(), record.latest
        # A pool that drops its sidecars loses the record, which nobody would keep current.
        data = sealed(record.to_bytes(), store.uri, link.tokens) if link else None
        if data != found:
            self._written = None
            await store.ask(lambda e: e.write_bytes(key, data) if data else e.delete([key]))
        self._written, self._stored_version = state, version
        return not self._behind()

    def _behind(self) -> list[Replica]:
        def has_enough(replica: Replica) -> bool:
            theirs = self._copies.setdefault(replica, _Copy()).version
            return self._record.is_enough(theirs or 0, replica.name)

        replicas = self._pool.replicas.values() if self.is_started else ()
        return [each for each in replicas if each.sidecar and not has_enough(each)]

    def _push_beside(self) -> bool:
        """Starts a push to each sidecar that is behind. Returns whether there is one."""
        for replica in (behind := self._behind()):
            self._writer.beside(replica, partial(self._push, replica))
        return bool(behind)

    async def _push(self, replica: Replica) -> None:
        copy = self._copies[replica]

        async def push() -> None:
            # The sidecar may have taken another version from the store, and then says which.
            for _ in range(2):
                if (sidecar := replica.sidecar) and replica in self._behind():
                    for update in list(self._record.updates(copy.version)):
                        version = await sidecar.update_record(update)
                    copy.version = version or 0

        try:
            await copy.pushes.read(None, push)
            copy.is_failing = False
        except TritonLoraError as error:
            if not copy.is_failing:
                log.info("Pod %s does not have the pool's record yet: %s", replica.name, error)
            copy.is_failing = True
