"""Keeps each adapter's and each base's history in the store, and gives it back to a new object."""

import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import TypeVar

from triton_lora.api.adapter import AdapterStatus, LoraAdapter
from triton_lora.api.base_model import BaseModel, BaseModelStatus
from triton_lora.api.resource import Resource
from triton_lora.controller.pools.store_session import StoreSession
from triton_lora.controller.record.writing import Writer
from triton_lora.controller.runtime.shared_reads import SharedReads
from triton_lora.errors import Outage, Refusal, TritonLoraError
from triton_lora.identity import layout
from triton_lora.identity.manifests import Record, Retention
from triton_lora.record import history
from triton_lora.record.format import text_of
from triton_lora.record.history import AdapterHistory, BaseHistory
from triton_lora.store.model_store import ModelStore, in_parallel

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Record)
# So that one write of many, as after an upgrade, ends within the store's time limit.
_BATCH = 64
_LISTING_SECONDS = 10.0
_FORGOTTEN = AdapterHistory(uid="", status=AdapterStatus())


class Histories:
    def __init__(self, namespace: str, store: Callable[[], StoreSession | None]) -> None:
        self._namespace, self._store = namespace, store
        self._installation = ""
        self._listed: StoreSession | None = None
        self._list_again_at = 0.0
        self._listings = SharedReads[None]()
        self._digests: dict[str, str] = {}
        """The ETag of each of our files. Most servers make it the file's MD5."""
        self._elsewhere: dict[str, str] = {}
        """By our key, the newest such file of another cluster, or else a retention record."""
        self._unwritten: dict[str, bytes | None] = {}
        self._compared: dict[str, str] = {}
        """By our key, the uid of the object whose status has been compared with its history."""
        self._writer = Writer(self._write)

    def start(self, installation: str) -> None:
        self._installation = installation

    def close(self) -> None:
        self._writer.close()

    async def check_store(self) -> bool:
        """Returns whether files are gone. The next reconcile of their resources writes them."""
        if not (known := self._digests):
            return False
        await self._list()
        return bool(known.keys() - self._digests.keys())

    def is_written(self, adapter: str) -> bool:
        return self._key(LoraAdapter.plural, adapter) not in self._unwritten

    async def put_adapter(self, adapter: LoraAdapter, status: AdapterStatus) -> None:
        if kept := history.history_of(adapter, status):
            await self._put(adapter, kept)
        elif history.history_of(adapter, adapter.status):
            # A failed first revision was given up, and must not be taken for a lost status.
            await self._change(self._key(adapter.plural, adapter.name), None)

    async def put_base(self, base: BaseModel, status: BaseModelStatus) -> None:
        if status.snapshots:
            await self._put(base, BaseHistory(snapshots=status.snapshots))

    async def adapter_deleted(self, adapter: LoraAdapter) -> None:
        key, policy = self._key(adapter.plural, adapter.name), adapter.spec.deletion_policy
        self._compared.pop(key, None)
        if policy == "Delete":
            await self._change(key, None)
        elif kept := history.history_of(adapter, adapter.status):
            kept = kept.replace(unloaded=policy == "Retain" or None)
            await self._change(key, text_of(kept).encode())

    def has_compared(self, resource: Resource) -> bool:
        return (
            self._compared.get(self._key(resource.plural, resource.name)) == resource.metadata.uid
        )

    async def recover_adapter(
        self, adapter: LoraAdapter, is_loaded: Callable[[], bool]
    ) -> AdapterStatus | None:
        """Returns the status with what it has lost, if anything."""
        key, status = self._key(adapter.plural, adapter.name), adapter.status
        is_blank, is_compared = history.is_blank(status), self.has_compared(adapter)
        if is_compared and not is_blank:
            return None
        is_new = is_blank and not is_compared
        if key not in self._unwritten and not await self._is_listed(is_blank, is_new):
            return None
        own, recovered = history.history_of(adapter, status), None
        is_same = own and self._digests.get(key) == _digest(text_of(own).encode())
        if not is_same and (found := await self._adapter_history(key)) and found.uid:
            is_restored = key not in self._digests and key not in self._unwritten
            is_in_use = is_restored or found.uid == adapter.metadata.uid or is_loaded()
            recovered = history.recovered(adapter, found, is_in_use, datetime.now(UTC))
        if recovered is None or recovered == status:
            self._compared[key] = adapter.metadata.uid
            return None
        return recovered

    async def recovered(self, adapter: LoraAdapter, status: AdapterStatus) -> None:
        """Called once status has what `recover_adapter` returned."""
        self._compared[self._key(adapter.plural, adapter.name)] = adapter.metadata.uid
        await self.put_adapter(adapter, status)

    async def recover_base(self, base: BaseModel) -> BaseModelStatus | None:
        key = self._key(base.plural, base.name)
        if base.status.snapshots or self.has_compared(base):
            return None
        if not await self._is_listed(is_needed=True, is_new=True):
            return None
        if found := await self._read(key, BaseHistory):
            folder = self._key(LoraAdapter.plural, "").removesuffix(".json")
            for other in sorted({*self._digests, *self._elsewhere}):
                kept = await self._adapter_history(other) if other.startswith(folder) else None
                if kept and history.uses(kept, base, found):
                    return base.status.replace(snapshots=history.recovered_snapshots(found))
        self._compared[key] = base.metadata.uid
        return None

    def _key(self, plural: str, name: str) -> str:
        return layout.history_key(self._installation, self._namespace, plural, name)

    def _session(self) -> StoreSession | None:
        store = self._store()
        return store if store and self._installation and not store.problem else None

    async def _ask(self, call: Callable[[ModelStore], R | None]) -> R | None:
        if (store := self._session()) is None:
            raise Outage("StoreUnreachable", "The store went away while a history was read.")
        return await store.ask(call)

    async def _is_listed(self, is_needed: bool, is_new: bool = False) -> bool:
        """While the store is down no Job starts, so a blank status stays blank until it is back."""
        if (store := self._session()) is None:
            return False
        try:
            # A copy of the store, or another cluster, may have brought a new object's history.
            if store is not self._listed or (is_new and time.monotonic() > self._list_again_at):
                await self._list()
        except Outage:
            # If the store is down, this marks it so, and the next reconcile reports that.
            with suppress(TritonLoraError):
                await store.check()
            if is_needed:
                raise
        return store is self._listed

    async def _list(self) -> None:
        async def read() -> None:
            if (store := self._session()) is None:
                return
            retained = f"{layout.RETAINED}{self._namespace}/"
            notes = await store.ask(lambda files: files.objects(retained))
            found = await store.ask(lambda files: files.objects(layout.HISTORIES))
            known = self._digests if store is self._listed else {}
            self._digests, self._elsewhere, self._listed = {}, {}, store
            self._list_again_at = time.monotonic() + _LISTING_SECONDS
            for entry in sorted(notes, key=lambda each: each.written):
                name = entry.key.removeprefix(retained).partition("/")[0]
                self._elsewhere[self._key(LoraAdapter.plural, name)] = entry.key
            for entry in sorted(found, key=lambda each: each.written):
                installation, _, rest = entry.key.removeprefix(layout.HISTORIES).partition("/")
                if rest.startswith(f"{self._namespace}/"):
                    if installation == self._installation:
                        self._digests[entry.key] = known.get(entry.key) or entry.etag.strip('"')
                    else:
                        self._elsewhere[f"{layout.HISTORIES}{self._installation}/{rest}"] = (
                            entry.key
                        )

        await self._listings.read(None, read)

    async def _adapter_history(self, key: str) -> AdapterHistory | None:
        is_own = key in self._digests or key in self._unwritten
        if is_own or not self._elsewhere.get(key, "").startswith(layout.RETAINED):
            return await self._read(key, AdapterHistory)
        retention = await self._read(key, Retention)
        return history.history_in(retention) if retention else None

    async def _read(self, key: str, model: type[R]) -> R | None:
        try:
            if key in self._unwritten:
                data = self._unwritten[key]
                return model.from_bytes(data, key) if data else None
            place = key if key in self._digests else self._elsewhere.get(key)
            return await self._ask(lambda files: files.read(place, model)) if place else None
        except Refusal as refusal:
            log.warning("A history is ignored: %s", refusal)
            return None

    async def _put(self, resource: Resource, kept: Record) -> None:
        key, data = self._key(resource.plural, resource.name), text_of(kept).encode()
        # Not before it is compared, or a status from a backup would replace a newer history.
        if isinstance(resource, BaseModel) or self.has_compared(resource):
            await self._is_listed(is_needed=False)
            is_stored = key not in self._unwritten and self._digests.get(key) == _digest(data)
            if not is_stored and self._unwritten.get(key) != data:
                await self._change(key, data)

    async def _change(self, key: str, data: bytes | None) -> None:
        if self._installation:
            self._unwritten[key] = data
            await self._writer.flush()

    async def _write(self) -> bool:
        if not self._unwritten:
            return True
        if not await self._is_listed(is_needed=True) or (store := self._session()) is None:
            return False
        while batch := dict(islice(self._unwritten.items(), _BATCH)):
            # Another cluster's history stays, so ours has to say that it no longer counts.
            shadowed = {k for k in batch if self._elsewhere.get(k, "").startswith(layout.HISTORIES)}
            stored = {
                key: data or (text_of(_FORGOTTEN).encode() if key in shadowed else None)
                for key, data in batch.items()
            }
            await store.ask(partial(_store_all, stored))
            for key, data in stored.items():
                if data:
                    self._digests[key] = _digest(data)
                else:
                    self._digests.pop(key, None)
                    self._elsewhere.pop(key, None)
                if self._unwritten[key] == batch[key]:
                    del self._unwritten[key]
        return True


def _store_all(files: dict[str, bytes | None], store: ModelStore) -> None:
    def store_one(key: str) -> None:
        if data := files[key]:
            store.write_bytes(key, data)
        else:
            store.delete([key])

    in_parallel(store_one, files)


def _digest(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()
