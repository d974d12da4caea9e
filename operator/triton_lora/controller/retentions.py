"""Tells a store what adapters leave there when they are deleted."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from triton_lora.api.adapter import LoraAdapter
from triton_lora.artifacts import layout
from triton_lora.artifacts.manifests import Retention
from triton_lora.clients.model_store import ModelStore
from triton_lora.clients.store_retention import release, retain
from triton_lora.controller.collector import Survey, to_the_end
from triton_lora.controller.store_session import StoreSession
from triton_lora.decide.garbage import used_items
from triton_lora.decide.needs import Needs, Usage, retention_of
from triton_lora.errors import TritonLoraError


class Departures:
    """The adapters that were deleted since the last survey, which may never have seen them."""

    def __init__(self) -> None:
        self._deleted: dict[str, LoraAdapter] = {}
        self._unsettled: set[str] = set()

    async def add(self, adapter: LoraAdapter, session: StoreSession | None) -> bool:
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
    needs = Needs()
    for adapter in adapters:
        needs.add_revisions(adapter.name, adapter.status.revisions)
    used = used_items(survey.inventory, needs)
    return replace(survey, marks={k: v for k, v in survey.marks.items() if k not in used})
