"""What is left to do for deleted adapters. It is in the pool's status, to survive a restart."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Protocol

from triton_lora.api.adapter import AdapterSource, AdapterSpec, AdapterStatus, LoraAdapter
from triton_lora.api.model import Metadata
from triton_lora.api.pool import PendingDeletion
from triton_lora.controller.replicas.replica import Replica
from triton_lora.controller.replicas.unloading import unload_without_waiting
from triton_lora.decide.observation import PoolView
from triton_lora.record.format import text_of
from triton_lora.record.history import history_of

# etcd takes 1.5 MB for one object. Beyond this, a deletion waits for the store.
_LARGEST_NOTES = 500_000
_STATUS_SECONDS = 10.0


class PoolWithPods(Protocol):
    replicas: dict[str, Replica]

    def view(self) -> PoolView: ...


class Deletions:
    def __init__(self, pool: PoolWithPods, wake: Callable[[], None]) -> None:
        self._pool, self._wake = pool, wake
        self._notes: dict[str, PendingDeletion] = {}
        self._stored: dict[str, asyncio.Event] = {}
        self._returned: set[str] = set()
        """The uids of those whose name has clients again."""

    def restore(self, notes: Iterable[PendingDeletion], served: Collection[str]) -> None:
        """`served` has the names that have clients again."""
        for note in notes:
            self._notes[note.uid] = note
        for name in {each.adapter for each in self._notes.values()}.intersection(served):
            self.name_returned(name)
        self.remind(self._pool.replicas.values())

    async def add(
        self, adapter: LoraAdapter, pods: Collection[str], models: Iterable[str], is_recorded: bool
    ) -> bool:
        """Returns whether status has the note, so that the adapter may go."""
        keeps = not is_recorded and adapter.spec.deletion_policy != "Delete"
        kept = history_of(adapter, adapter.status) if keeps else None
        note = PendingDeletion(
            adapter=adapter.name,
            uid=adapter.metadata.uid,
            deletion_policy=adapter.spec.deletion_policy,
            pods=sorted(pods),
            models=sorted(models) if pods else [],
            unrecorded=not is_recorded or None,
            retained=kept.status.replace(rollouts=[]).to_json() if kept else None,
        )
        if sum(len(text_of(e)) for e in (self._notes | {note.uid: note}).values()) > _LARGEST_NOTES:
            return False
        self._notes[note.uid], self._stored[note.uid] = note, (stored := asyncio.Event())
        skipped = [each for each in self._pool.replicas.values() if each.name in pods]
        self.remind(skipped)
        await asyncio.gather(*(each.refresh() for each in skipped))
        self._wake()
        with suppress(TimeoutError):
            await asyncio.wait_for(stored.wait(), _STATUS_SECONDS)
        del self._stored[note.uid]
        return stored.is_set()

    def remind(self, replicas: Iterable[Replica]) -> None:
        """Has new replicas unload too: a sidecar may have followed an outdated record."""
        for replica in replicas:
            for note in self._notes.values():
                is_outdated = note.unrecorded and note.deletion_policy != "Orphan"
                if note.uid not in self._returned and (replica.name in note.pods or is_outdated):
                    replica.unload_later(note.adapter, partial(self._unload, replica, note))

    def name_returned(self, name: str) -> None:
        """What a deleted namesake has left on the pods is now replaced, and not unloaded."""
        for note in [each for each in self._notes.values() if each.adapter == name]:
            self._returned.add(note.uid)
            self._notes[note.uid] = note.replace(pods=[], models=[])
        for replica in self._pool.replicas.values():
            replica.cancel_unloads(name)

    def pending(self, is_recorded: Callable[[PendingDeletion], bool]) -> list[PendingDeletion]:
        notes, self._notes = self._notes.values(), {}
        pods = {each.pod for each in self._pool.view().replicas}
        for note in notes:
            note = note.replace(pods=[each for each in note.pods if each in pods])
            if is_recorded(note):
                note = note.replace(unrecorded=None, retained=None)
            if note.pods or note.unrecorded:
                self._notes[note.uid] = note
            elif stored := self._stored.get(note.uid):
                stored.set()
        self._returned &= self._notes.keys()
        return list(self._notes.values())

    def were_stored(self, notes: Iterable[PendingDeletion]) -> None:
        for note in notes:
            if stored := self._stored.get(note.uid):
                stored.set()

    async def _unload(self, replica: Replica, note: PendingDeletion) -> None:
        await unload_without_waiting(replica.triton, note.adapter, note.models)
        if (latest := self._notes.get(note.uid)) and replica.name in latest.pods:
            self._notes[note.uid] = latest.replace(
                pods=[e for e in latest.pods if e != replica.name]
            )
            self._wake()


def adapter_in(note: PendingDeletion, namespace: str) -> LoraAdapter:
    """Returns as much of the deleted adapter as the store has to be told."""
    spec = AdapterSpec(
        base_model="unknown",
        source=AdapterSource(uri="hf://unknown/unknown"),
        deletion_policy=note.deletion_policy,
    )
    return LoraAdapter(
        metadata=Metadata(name=note.adapter, namespace=namespace, uid=note.uid),
        spec=spec,
        status=AdapterStatus.model_validate(note.retained or {}),
    )
