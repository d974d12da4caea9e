"""Tells a store what adapters leave there when they are deleted."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, TypeVar

from triton_lora.api.adapter import LoraAdapter
from triton_lora.errors import TritonLoraError
from triton_lora.identity import layout
from triton_lora.identity.manifests import Retention
from triton_lora.store.gc.collector import Survey
from triton_lora.store.gc.garbage import used_items
from triton_lora.store.gc.keep import Keep, Usage, retention_of
from triton_lora.store.model_store import ModelStore
from triton_lora.tasks import to_the_end

T = TypeVar("T")


class Session(Protocol):
    """A pool's store, as the event loop uses it."""

    uri: str
    files: ModelStore

    async def check(self) -> None: ...

    async def ask(self, call: Callable[[ModelStore], T]) -> T: ...

    def folder_lock(self, model: str) -> asyncio.Lock: ...


class Departures:
    """The adapters that were deleted since the last survey, which may never have seen them."""

    def __init__(self) -> None:
        self._deleted: dict[str, LoraAdapter] = {}
        self._unsettled: set[str] = set()

    async def add(self, adapter: LoraAdapter, session: Session | None) -> bool:
        """False where the store has yet to learn what the adapter leaves."""
        uid, settled = adapter.metadata.uid, False
        if session:
            with suppress(TritonLoraError):
                await session.ask(lambda store: _settle(store, adapter))
                settled = True
        self._deleted[uid] = adapter
        if not settled:
            self._unsettled.add(uid)
        return settled

    def unsettled(self) -> list[LoraAdapter]:
        return [each for uid, each in self._deleted.items() if uid in self._unsettled]

    async def settle(self, store: ModelStore) -> list[LoraAdapter]:
        """Returns all that had been deleted when it began."""
        deleted = list(self._deleted.values())
        for adapter in self.unsettled():
            await to_the_end(_settle, store, adapter)
            self._unsettled.discard(adapter.metadata.uid)
        return deleted

    def forget(self, adapters: Sequence[LoraAdapter]) -> None:
        for adapter in adapters:
            self._deleted.pop(adapter.metadata.uid, None)


def _settle(store: ModelStore, adapter: LoraAdapter) -> None:
    if retention := retention_of(adapter):
        retain(store, retention, {})
    elif adapter.spec.deletion_policy == "Delete":
        release(store, adapter.namespace, adapter.name)


def retain_ahead(
    store: ModelStore, usage: Usage, known: Mapping[str, Retention]
) -> dict[str, Retention]:
    """When the adapter is deleted the store may be out of reach. Returns the records that stand."""
    standing = dict(known)
    for adapter in usage.own_adapters:
        key = layout.retention_key(adapter.namespace, adapter.name, adapter.metadata.uid)
        if retention := retention_of(adapter):
            retain(store, retention, known)
            standing[key] = retention
        elif standing.pop(key, None):
            store.delete([key])
    return standing


def used_lately(survey: Survey, adapters: Sequence[LoraAdapter]) -> Survey:
    """Starts the grace period afresh for what these adapters used."""
    keep = Keep()
    for adapter in adapters:
        keep.add_revisions(adapter.name, adapter.status.revisions)
    used = used_items(survey.inventory, keep)
    return replace(survey, marks={k: v for k, v in survey.marks.items() if k not in used})


def retain(store: ModelStore, retention: Retention, known: Mapping[str, Retention]) -> None:
    """`known` has the records that the store is known to hold."""
    key = layout.retention_key(retention.namespace, retention.adapter, retention.uid)
    if known.get(key) != retention:
        store.write(key, retention)


def release(store: ModelStore, namespace: str, adapter: str) -> None:
    """What every adapter of this name has left."""
    folder = layout.retention_folder(namespace, adapter)
    store.delete([each.key for each in store.objects(folder)])
