"""One collection of a store, as both the operator and `triton-lora gc` make it.

Whoever takes something up says so in the API server, by a Job or a status, before it reads that
thing's record. So the collector takes the record away first and then reads the API server again:
anyone who saw the record shows up there, and the record is put back.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TypeVar

from triton_lora.api.pool import TritonPool
from triton_lora.errors import Refusal
from triton_lora.identity import layout
from triton_lora.identity.layout import owner_key
from triton_lora.identity.manifests import Marks, Owner
from triton_lora.kube.client import Kube
from triton_lora.store.gc.garbage import Garbage, find_garbage
from triton_lora.store.gc.inventory import Inventory, Item
from triton_lora.store.gc.keep import Loaded, Usage, what_to_keep
from triton_lora.store.gc.survey import Surveyor
from triton_lora.store.gc.sweep import Sweep
from triton_lora.store.gc.usage import read_usage
from triton_lora.store.model_store import ModelStore
from triton_lora.tasks import to_the_end

T = TypeVar("T")

STORE_SHARED = "StoreShared"
# Each batch costs one listing of the adapters, and its records are hidden for about a second.
_BATCH = 32


@dataclass(frozen=True)
class Survey:
    usage: Usage
    inventory: Inventory
    marks: Mapping[str, datetime]
    shared: Refusal | None
    """Set where another cluster uses the store too."""

    def garbage(self, grace: timedelta, now: datetime) -> list[Garbage]:
        keep = what_to_keep(self.usage, self.inventory.retained.values())
        return find_garbage(self.inventory, keep, self.marks, grace, now)


class Collector:
    def __init__(
        self,
        kube: Kube,
        store: ModelStore,
        owner: Owner,
        loaded: Callable[[], Awaitable[Loaded]],
        folder_lock: Callable[[str], asyncio.Lock] | None = None,
    ) -> None:
        self.store = store
        self.owner = owner
        self._kube = kube
        self._loaded = loaded
        self._folder_lock = folder_lock or defaultdict[str, asyncio.Lock](asyncio.Lock).__getitem__
        self._surveyor = Surveyor(store)
        self._namespaces = {owner.namespace}

    async def usage(self, pool: TritonPool) -> Usage:
        """Sends nothing to the store."""
        return await read_usage(self._kube, pool, sorted(self._namespaces), await self._loaded())

    async def survey(self, pool: TritonPool) -> Survey:
        shared = await to_the_end(self._read_owners)
        # Before the listing, so that the manifest of a Job that has ended is in it.
        usage = await self.usage(pool)
        inventory = await to_the_end(self._surveyor.survey)
        return Survey(usage, inventory, await to_the_end(self._read_marks), shared)

    async def sweep(self, survey: Survey, grace: timedelta, now: datetime) -> list[Item]:
        """Returns what it has removed."""
        if survey.shared:
            raise survey.shared
        removed: list[Item] = []
        waiting = await to_the_end(_due, survey, grace, now)
        while waiting:
            batch, sweep = waiting[:_BATCH], Sweep(self.store)
            async with AsyncExitStack() as stack:
                for model in sorted({item.name for item in batch if item.kind == "models"}):
                    await stack.enter_async_context(self._folder_lock(model))
                stack.push_async_callback(to_the_end, sweep.restore)
                await to_the_end(_each, sweep.hide, batch)
                if shared := await to_the_end(self._read_owners):
                    raise shared
                survey = replace(survey, usage=await self.usage(survey.usage.pool))
                due = {item.id for item in await to_the_end(_due, survey, grace, now)}
                erasable = [item for item in batch if item.id in due]
                await to_the_end(sweep.restore, [item for item in batch if item.id not in due])
                erased = await to_the_end(_each, sweep.erase, erasable)
            removed += [item for item, done in zip(erasable, erased, strict=True) if done]
            # An artifact that was spared may refer to anything that is left.
            if len(batch) != sum(erased):
                break
            waiting = [item for item in waiting[_BATCH:] if item.id in due]
        return removed

    def _read_owners(self) -> Refusal | None:
        ours = layout.owners_folder(self.owner.installation)
        keys = [e.key for e in self.store.objects(layout.OWNERS) if e.key.endswith(".json")]
        # Adapters may still be waiting in a namespace whose pool was deleted.
        self._namespaces = {self.owner.namespace} | {
            key.removeprefix(ours).removesuffix(".json") for key in keys if key.startswith(ours)
        }
        if others := [key for key in keys if not key.startswith(ours)]:
            return Refusal(STORE_SHARED, self._how_to_take_over(others))
        return None

    def _how_to_take_over(self, keys: Sequence[str]) -> str:
        try:
            other = self.store.read(keys[0], Owner)
        except Refusal:
            other = None
        who = f"The TritonPool {other.namespace}/{other.pool} of another" if other else "Another"
        return (
            f"{who} cluster has used this store too. If it no longer does, delete "
            f"{' and '.join(map(self.store.uri, keys))}, and then give this pool a new value of "
            "the annotation triton-lora.dev/retry."
        )

    def _read_marks(self) -> Mapping[str, datetime]:
        try:
            marks = self.store.read(layout.marks_key(self.owner.installation), Marks)
        except Refusal as refusal:
            if refusal.reason != "StoreCorrupt":
                raise
            return {}  # every grace period starts again
        return marks.unused_since if marks else {}


def _due(survey: Survey, grace: timedelta, now: datetime) -> list[Item]:
    due = (each.item for each in survey.garbage(grace, now) if each.is_due(now))
    # Aborting an upload takes a right of its own, whose lack must hold up nothing else.
    return sorted(due, key=lambda item: bool(item.multipart))


def _each(call: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    return [call(item) for item in items]


def sign(store: ModelStore, owner: Owner) -> None:
    key = owner_key(owner.installation, owner.namespace)
    try:
        if store.read(key, Owner) == owner:
            return
    except Refusal as refusal:
        if refusal.reason != "StoreCorrupt":
            raise
    store.write(key, owner)
