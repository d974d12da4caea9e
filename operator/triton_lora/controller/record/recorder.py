"""Writes a pool's record to the store, and hands its changes to each sidecar.

A change is written before status reports it, so that the operator may die at any moment. It goes
to the sidecars directly too, since a deletion or a rollback does not wait for the store.
"""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from typing import Protocol
from weakref import WeakKeyDictionary

from triton_lora.api.adapter import AdapterStatus, LoraAdapter
from triton_lora.api.pool import TritonPool
from triton_lora.backends.registry import Defaults
from triton_lora.controller.pools.access import Access
from triton_lora.controller.pools.store_session import StoreSession
from triton_lora.controller.record.writing import Writer
from triton_lora.controller.replicas.replica import Replica
from triton_lora.controller.runtime.shared_reads import SharedReads
from triton_lora.decide.observation import PoolView, Reservation
from triton_lora.errors import Refusal, TritonLoraError
from triton_lora.identity import layout
from triton_lora.record.contents import head_of, served_of
from triton_lora.record.filling import load_of
from triton_lora.record.format import Head, Served, record_bytes, sealed, text_of, unsealed
from triton_lora.sidecar.protocol import LARGEST_MESSAGE, RecordUpdate

log = logging.getLogger(__name__)

_PART_BYTES = LARGEST_MESSAGE // 2


class RecordedPool(Protocol):
    replicas: dict[str, Replica]
    access: Access
    resource: TritonPool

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
    def __init__(self, pool: RecordedPool, defaults: Defaults) -> None:
        self._pool, self._defaults = pool, defaults
        self._head: Head | None = None
        """None unless the pool owns its store."""
        self._served: dict[str, Served] = {}
        self._texts: dict[str, str] = {}
        self._first = self._version = _next_version(0)
        self._changed: dict[str, int] = {}
        """The version in which each adapter last changed."""
        self._needed: dict[str | None, int] = {}
        """The last version that concerns each pod, and under None all pods."""
        self._copies: WeakKeyDictionary[Replica, _Copy] = WeakKeyDictionary()
        self._written: object = None
        self._stored_version = 0
        self._base: tuple[int, int, set[str]] | None = None
        """An earlier process's version, one of ours, and the adapters in which the two differ."""
        self._is_checked = False
        self._writer = Writer(self._write)

    @property
    def is_started(self) -> bool:
        return self._head is not None

    def is_written(self, name: str) -> bool:
        """Whether the store has the last change of this adapter."""
        has_record = self._head and self._pool.access.sidecar
        return not has_record or self._changed.get(name, self._first) <= self._stored_version

    def start(self, installation: str, adapters: Iterable[LoraAdapter]) -> None:
        for each in adapters:
            # A reconcile knows better than a listing that began before it.
            if each.name not in self._changed:
                self._set(
                    each.name, served_of(each, each.status, None, len(self._pool.view().replicas))
                )
        self._head = head_of(self._pool.view(), installation, self._defaults, None)
        self._bump(None)
        self.follow_pool()

    def stop(self) -> None:
        self._head, self._served, self._texts, self._changed = None, {}, {}, {}
        self._first, self._stored_version, self._base = self._bump(None), 0, None

    async def withdraw(self) -> None:
        if self._head:
            self._head = self._head.replace(withdrawn=True)
            self._bump(None)
            await self._publish()

    def close(self) -> None:
        self._writer.close()

    def follow_pool(self) -> None:
        """Takes up changes to the pool's spec, pods, token and store."""
        if before := self._head:
            self._head = head_of(self._pool.view(), before.installation, self._defaults, before)
            if self._head != before:
                self._bump(None)
            self._writer.wake()

    def check_store(self) -> None:
        """Writes the record again if the store does not have it as it was written."""
        self._is_checked = False
        self._writer.wake()

    async def put(self, adapter: LoraAdapter, status: AdapterStatus) -> None:
        before, pods = self._served.get(adapter.name), len(self._head.pods) if self._head else 0
        if self._set(adapter.name, served_of(adapter, status, before, pods)):
            await self._publish()

    async def remove(self, name: str) -> None:
        if self._set(name, None):
            await self._publish()
        self._changed.setdefault(name, self._first)

    def loaded_on(self, replica: Replica) -> Iterator[tuple[str, Reservation]]:
        """Yields the memory of each adapter that the pod's sidecar may have loaded."""
        head, view = self._head, replica.view()
        for pod in (e for e in head.pods if e.name == view.pod and e.budget) if head else ():
            for name in view.serves & self._served.keys():
                if head and (load := load_of(self._served[name], head, pod)):
                    yield name, load.reservation

    def _set(self, name: str, served: Served | None) -> bool:
        if (before := self._served.get(name)) == served:
            return False
        places = [each.placement for each in (before, served) if each]
        pods = [None] if None in places else [pod for each in places for pod in each or ()]
        self._changed[name] = self._bump(*pods)
        if served:
            self._served[name], self._texts[name] = served, text_of(served)
        else:
            del self._served[name], self._texts[name]
        return True

    def _bump(self, *pods: str | None) -> int:
        self._version = _next_version(self._version)
        self._needed = ({} if None in pods else self._needed) | dict.fromkeys(pods, self._version)
        return self._version

    async def _publish(self) -> None:
        """Waits a moment for the store and for the sidecars, but not for those that fail."""
        if self._head and self._pool.access.sidecar:
            pushes = (self._push(e) for e in self._behind() if not self._copies[e].is_failing)
            await self._writer.flush(*pushes)

    def _state(self) -> tuple[object, ...]:
        link = self._pool.access.sidecar
        return (self._pool.store, link.tokens, self._version) if link else (self._pool.store,)

    async def _write(self) -> bool:
        """Returns whether the store and all sidecars are up to date."""
        store, link = self._pool.store, self._pool.access.sidecar
        is_due = self._head and not (self._is_checked and self._written == self._state())
        is_usable = store and not store.problem and (link is None or link.tokens)
        found = None
        try:
            if store and is_due and is_usable and not (self._is_checked and link):
                found = await store.ask(methodcaller("read_bytes", self._key()))
                self._is_checked = True
                if found and link:
                    self._learn(found, store.uri, link.tokens[0])
        finally:
            for replica in self._behind():
                self._writer.beside(replica, partial(self._push, replica))
        if store and is_due and is_usable and self._head:
            state, version, key, data = self._state(), self._version, self._key(), None
            # A pool that drops its sidecars loses the record, which nobody would keep current.
            if link:
                data = sealed(
                    record_bytes(version, self._head, self._texts), store.uri, link.tokens
                )
            if data != found:
                self._written = None
                await store.ask(lambda e: e.write_bytes(key, data) if data else e.delete([key]))
            self._written, self._stored_version = state, version
        return not (self._behind() or (store and is_due and not is_usable))

    def _key(self) -> str:
        assert self._head
        return layout.record_key(self._head.installation, self._pool.resource.namespace)

    def _learn(self, found: bytes, store: str, token: bytes) -> None:
        """Goes on from an earlier process's record, so that sidecars get only what differs."""
        with suppress(Refusal):
            if self._stored_version or self._head is None:
                return
            earlier = unsealed(found, store, token, store)
            self._head = self._head.replace(pods=self._head.pods or earlier.head.pods)
            # Its clock may have run ahead of ours.
            if earlier.version > self._version:
                self._version = earlier.version
                self._first = self._bump(None)
            names = {*self._served, *earlier.adapters}
            same = {e for e in names if self._served.get(e) == earlier.adapters.get(e)}
            self._base = earlier.version, self._version, names - same

    def _behind(self) -> list[Replica]:
        def is_behind(replica: Replica) -> bool:
            needed = max(self._needed.get(each, 0) for each in (None, replica.name))
            return (
                not needed
                <= (self._copies.setdefault(replica, _Copy()).version or 0)
                <= self._version
            )

        replicas = self._pool.replicas.values() if self._head else ()
        return [each for each in replicas if each.sidecar and is_behind(each)]

    async def _push(self, replica: Replica) -> None:
        copy = self._copies[replica]

        async def push() -> None:
            # The sidecar may have taken another version from the store, and then says which.
            for _ in range(2):
                if (sidecar := replica.sidecar) and replica in self._behind():
                    for update in list(self._updates(copy.version)):
                        version = await sidecar.update_record(update)
                    copy.version = version or 0

        try:
            await copy.pushes.read(None, push)
            copy.is_failing = False
        except TritonLoraError as error:
            if not copy.is_failing:
                log.info("Pod %s does not have the pool's record yet: %s", replica.name, error)
            copy.is_failing = True

    def _updates(self, theirs: int | None) -> Iterator[RecordUpdate]:
        """Yields what a sidecar lacks. If its version is unknown, the one update only asks."""
        assert self._head
        since = self._version if theirs is None else theirs
        ours, differing = since, set[str]()
        if self._base and since == self._base[0]:
            _, ours, differing = self._base
        is_ours = self._first <= ours <= self._version
        names = sorted(differing.union(n for n, e in self._changed.items() if e > ours))
        names = names if is_ours else list(self._served)
        parts = list(_in_parts({n: len(self._texts[n]) for n in names if n in self._texts}))
        for number, part in enumerate(parts):
            yield RecordUpdate(
                since=since if is_ours else None,
                version=self._version,
                head=self._head,
                adapters={name: self._served[name] for name in part},
                removed=[name for name in names if name not in self._served],
                part=number,
                more=number < len(parts) - 1,
            )


def _in_parts(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    part, total = list[str](), 0
    for name, size in sizes.items():
        if part and total + size > _PART_BYTES:
            yield part
            part, total = [], 0
        part.append(name)
        total += size
    yield part


def _next_version(version: int) -> int:
    """Microseconds, so that a new process goes on above the last one even without the store."""
    return max(version + 1, int(time.time() * 1e6))
