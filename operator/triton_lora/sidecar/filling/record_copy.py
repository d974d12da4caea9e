"""The pod's copy of the pool's record, from which a restarted Triton fills without the store."""

import asyncio
import logging

from triton_lora.errors import Outage, Refusal, TritonLoraError
from triton_lora.identity import layout
from triton_lora.record.filling import newest
from triton_lora.record.format import (
    PoolRecord,
    record_bytes,
    record_in_fallback,
    text_of,
    unsealed,
)
from triton_lora.sidecar.filling.surroundings import Surroundings
from triton_lora.sidecar.filling.warnings import Warnings
from triton_lora.sidecar.protocol import RecordUpdate
from triton_lora.tasks import to_the_end

log = logging.getLogger(__name__)

_NOTE = "record.json"
# A store that hangs must not keep a restarted Triton empty.
_READ_SECONDS = 5.0


class RecordCopy:
    def __init__(self, pod: Surroundings) -> None:
        self.record: PoolRecord | None = None
        self._pod = pod
        self._texts: dict[str, str] = {}
        self._parts: list[RecordUpdate] = []
        self._changing = asyncio.Lock()
        self._report, self._report_fallback = Warnings(log), Warnings(log)
        self._seen: object = None
        try:
            if data := pod.notes.read_note(_NOTE):
                self.record = PoolRecord.from_bytes(data, "The pod's copy of the record")
        except Refusal as refusal:
            log.warning("%s", refusal)

    async def read_store(self) -> None:
        """Takes the store's record, or its fallback, if that is newer than the copy."""
        # The fallback first, because it is emptied once the store has caught up.
        found = self._read_fallback()
        try:
            reading = asyncio.to_thread(self._read_if_changed)
            self._seen, stored = await asyncio.wait_for(reading, _READ_SECONDS)
            found += stored
        except (TritonLoraError, TimeoutError) as error:
            self._report(
                f"Cannot read the pool's record: {str(error) or 'the store does not answer'}"
            )
        async with self._changing:
            if (record := newest(found, self.record, self._pod.uid)) and record is not self.record:
                await self._keep(record, {})

    async def update(self, update: RecordUpdate) -> None:
        """Takes the operator's word, whatever its version. Changes to another one are ignored."""
        async with self._changing:
            parts = [
                *(e for e in self._parts if update.part and e.version == update.version),
                update,
            ]
            self._parts = parts if update.more else []
            before = self.record
            is_whole = not update.more and len(parts) == update.part + 1
            fits = update.since is None or (before and before.version == update.since)
            if not (is_whole and fits) or update.since == update.version:
                return
            kept = before.adapters if before and update.since else {}
            changed = {name: each for part in parts for name, each in part.adapters.items()}
            adapters = {n: e for n, e in kept.items() if n not in update.removed} | changed
            record = PoolRecord(version=update.version, head=update.head, adapters=adapters)
            await self._keep(record, {n: e for n, e in self._texts.items() if n not in changed})

    def _read_fallback(self) -> list[PoolRecord]:
        pod = self._pod
        try:
            data = pod.fallback()
            return [record_in_fallback(data, pod.store_uri, pod.token())] if data else []
        except TritonLoraError as error:
            self._report_fallback(f"{error} It is ignored.")
            return []

    def _read_if_changed(self) -> tuple[object, list[PoolRecord]]:
        store, token, records = self._pod.store(), self._pod.token(), []
        if (seen := (token, entries := store.objects(layout.SERVED))) == self._seen:
            return seen, []
        for entry in entries:
            try:
                if data := store.read_bytes(entry.key):
                    records.append(unsealed(data, self._pod.store_uri, token, store.uri(entry.key)))
            except Refusal as refusal:
                self._report(f"{refusal} It is ignored.")
        return seen, records

    async def _keep(self, record: PoolRecord, known: dict[str, str]) -> None:
        """`known` has the texts of the adapters that have not changed."""
        self.record = record
        self._texts = {n: known.get(n) or text_of(e) for n, e in record.adapters.items()}
        data = record_bytes(record.version, record.head, self._texts)
        try:
            await to_the_end(self._pod.notes.write_note, _NOTE, data)
        except Outage as outage:
            # An outdated copy could bring back what was deleted.
            self._pod.notes.drop_note(_NOTE)
            self._report(f"Cannot keep the pool's record: {outage}")
