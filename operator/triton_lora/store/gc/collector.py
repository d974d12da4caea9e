"""One collection of a store, which both the operator and `triton-lora gc` run.

Whoever starts to use an item first says so in the API server, by a Job or a status, and then reads
the item's record. So the collector first deletes the record and then reads the API server again.
Anyone who saw the record shows up there, and the record is put back.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TypeVar

from pydantic import ValidationError

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.model import Json
from triton_lora.api.pool import TritonPool
from triton_lora.api.resource import Resource
from triton_lora.decide.build.job_status import job_end
from triton_lora.errors import Refusal
from triton_lora.identity import layout
from triton_lora.identity.jobs import REQUEST_VARIABLE, JobRequest
from triton_lora.identity.labels import JOB_LABEL, OWNER_PREFIX
from triton_lora.identity.manifests import Bundle, Marks, Owner, Publication, Record, Retention
from triton_lora.kube.client import JOBS, Kind, Kube
from triton_lora.store.gc.garbage import Garbage, find_garbage
from triton_lora.store.gc.inventory import Inventory, Item, inventory_of, record_type
from triton_lora.store.gc.keep import JobUse, Loaded, Usage, what_to_keep
from triton_lora.store.model_store import ModelStore, in_parallel
from triton_lora.store.objects import AccessDenied, StoredObject
from triton_lora.tasks import to_the_end

R = TypeVar("R", bound=Record)
K = TypeVar("K", bound=Resource)

# Each batch costs one listing of the adapters, and its records are hidden for about a second.
_BATCH = 32


@dataclass(frozen=True)
class Survey:
    usage: Usage
    inventory: Inventory
    marks: Mapping[str, datetime]
    shared: Refusal | None
    """Set if another cluster uses the store too."""

    def with_retained(self, retained: Mapping[str, Retention]) -> "Survey":
        return replace(self, inventory=replace(self.inventory, retained=retained))

    def garbage(self, grace: timedelta, now: datetime) -> list[Garbage]:
        # What another cluster uses is unknown, so no grace period runs while it is there.
        if self.shared:
            return []
        keep = what_to_keep(self.usage, self.inventory.retained.values())
        return find_garbage(self.inventory, keep, self.marks, grace, now)


@dataclass
class Collector:
    kube: Kube
    store: ModelStore
    owner: Owner
    loaded: Callable[[], Awaitable[Loaded]]
    folder_lock: Callable[[str], AbstractAsyncContextManager[object]] = nullcontext
    """Keeps this process from publishing a model while its folder is removed."""

    def __post_init__(self) -> None:
        self._records: dict[StoredObject, Record | Refusal | None] = {}
        self._namespaces = {self.owner.namespace}

    async def usage(self, pool: TritonPool) -> Usage:
        """Reads who uses the store, without a request to the store itself."""
        return await read_usage(self.kube, pool, sorted(self._namespaces), await self.loaded())

    async def survey(self, pool: TritonPool) -> Survey:
        shared = await to_the_end(self._read_owners)
        # Before the listing, so that the manifest of a Job that has ended is in it.
        usage = await self.usage(pool)
        inventory = await to_the_end(self._read_inventory)
        return Survey(usage, inventory, await to_the_end(self._read_marks), shared)

    async def sweep(self, survey: Survey, grace: timedelta, now: datetime) -> list[Item]:
        """Removes the items that are due, and returns them."""
        if survey.shared:
            raise survey.shared
        removed: list[Item] = []
        waiting = await to_the_end(_due, survey, grace, now)
        while waiting:
            batch, sweep = waiting[:_BATCH], _Sweep(self.store)
            async with AsyncExitStack() as stack:
                for model in sorted({item.name for item in batch if item.kind == "models"}):
                    await stack.enter_async_context(self.folder_lock(model))
                stack.push_async_callback(to_the_end, sweep.restore)
                await to_the_end(sweep.hide, batch)
                if shared := await to_the_end(self._read_owners):
                    raise shared
                survey = replace(survey, usage=await self.usage(survey.usage.pool))
                due = {item.id for item in await to_the_end(_due, survey, grace, now)}
                await to_the_end(sweep.restore, [item for item in batch if item.id not in due])
                erased = await to_the_end(sweep.erase, [item for item in batch if item.id in due])
            removed += erased
            # An artifact that was spared may refer to anything that is left.
            if erased != batch:
                break
            waiting = [item for item in waiting[_BATCH:] if item.id in due]
        return removed

    async def write_marks(self, old: Mapping[str, datetime], new: dict[str, datetime]) -> None:
        if new != old:
            key = layout.marks_key(self.owner.installation)
            await to_the_end(self.store.write, key, Marks(unused_since=new))

    def _read_inventory(self) -> Inventory:
        objects = self.store.objects()
        wanted = [each for each in objects if record_type(each.key)]
        self._records = dict(zip(wanted, in_parallel(self._read_record, wanted), strict=True))
        records = {each.key: record for each, record in self._records.items() if record}
        open_uploads = []
        # Listing these takes its own permission, and all else can be collected without it.
        with suppress(AccessDenied):
            open_uploads = self.store.open_uploads()
        return inventory_of(objects, records, open_uploads)

    def _read_record(self, entry: StoredObject) -> Record | Refusal | None:
        """Reads a record, unless the last survey read the same version of it."""
        model = record_type(entry.key) or Record
        try:
            return self._records.get(entry) or self.store.read(entry.key, model)
        except Refusal as refusal:
            return refusal

    def _read_owners(self) -> Refusal | None:
        """Notes our namespaces that have used the store. Returns a refusal if others use it."""
        ours = layout.owners_folder(self.owner.installation)
        keys = [e.key for e in self.store.objects(layout.OWNERS) if e.key.endswith(".json")]
        # Adapters may still be waiting in a namespace whose pool was deleted.
        self._namespaces = {self.owner.namespace} | {
            key.removeprefix(ours).removesuffix(".json") for key in keys if key.startswith(ours)
        }
        if others := [key for key in keys if not key.startswith(ours)]:
            return Refusal("StoreShared", self._how_to_take_over(others))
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
        # Without readable marks, every grace period starts again.
        marks = _read_unless_corrupt(self.store, layout.marks_key(self.owner.installation), Marks)
        return marks.unused_since if marks else {}


def _due(survey: Survey, grace: timedelta, now: datetime) -> list[Item]:
    due = (each.item for each in survey.garbage(grace, now) if each.is_due(now))
    # Aborting an upload takes its own permission. It goes last, so that a denial holds up nothing.
    return sorted(due, key=lambda item: bool(item.multipart))


def write_owner(store: ModelStore, owner: Owner) -> None:
    """Writes the record that names the pool as a user of the store, unless it is there."""
    key = layout.owner_key(owner.installation, owner.namespace)
    if _read_unless_corrupt(store, key, Owner) != owner:
        store.write(key, owner)


def _read_unless_corrupt(store: ModelStore, key: str, model: type[R]) -> R | None:
    try:
        return store.read(key, model)
    except Refusal as refusal:
        if refusal.reason != "StoreCorrupt":
            raise
        return None


class _Sweep:
    """Hides items by deleting their records, then restores or erases each. Every method blocks.

    The store is consistent after each step, so a crash does no harm.
    """

    def __init__(self, store: ModelStore) -> None:
        self._store = store
        self._hidden: dict[str, bytes] = {}

    def hide(self, items: Iterable[Item]) -> None:
        for item in items:
            key = item.record
            if key and (data := self._store.read_bytes(key)) and _is_about(data, item):
                self._hidden[key] = data
                self._store.delete([key])

    def erase(self, items: Iterable[Item]) -> list[Item]:
        """Deletes and returns the items, except those that were completed since the survey."""
        return [item for item in items if self._erase(item)]

    def _erase(self, item: Item) -> bool:
        store = self._store
        self._hidden.pop(item.record or "", None)
        if item.multipart:
            store.abort(item.path, item.multipart)
            return True
        if self._is_complete(item):
            return False
        store.delete(item.keys)
        if item.copy:
            if self._is_complete(item):
                # Another process has published it meanwhile, so it must be copied again.
                store.delete([layout.publication_key(item.name)])
            store.delete([layout.copy_key(item.name)])
        return True

    def restore(self, items: Sequence[Item] | None = None) -> None:
        """Puts back the records of these items, or of all that are still hidden."""
        keys = list(self._hidden) if items is None else [item.record for item in items]
        for key in reversed(keys):
            if key in self._hidden:
                self._store.write_once(key, self._hidden[key])
                del self._hidden[key]

    def _is_complete(self, item: Item) -> bool:
        if item.kind == "logs" or item.kind == "timing":
            return False
        try:
            if item.kind == "models":
                return self._store.read(layout.publication_key(item.name), Record) is not None
            bundle = self._store.find(item.kind, item.name, Bundle)
        except Refusal:
            return True
        return bundle is not None and bundle.upload == item.upload


def _is_about(record: bytes, item: Item) -> bool:
    try:
        if item.copy:
            return Publication.from_bytes(record, item.path).upload == item.copy.upload
        return Bundle.from_bytes(record, item.path).upload == item.upload
    except Refusal:
        return False


async def read_usage(
    kube: Kube, pool: TritonPool, namespaces: Iterable[str], loaded: Loaded
) -> Usage:
    """Reads all users or raises, since the files of one that is left out would be removed."""

    async def listed(kind: type[K]) -> list[K]:
        return [
            kind.model_validate(each)
            for name in namespaces
            async for page in kube.pages(Kind.of(kind), name)
            for each in page
        ]

    try:
        # Jobs first: when one ends, the files that it used move to its owner's status.
        jobs = [job for name in namespaces for job in await kube.list(JOBS, name, JOB_LABEL)]
        uses = list(filter(None, map(_job_use, jobs)))
        pools, bases = await listed(TritonPool), await listed(BaseModel)
        return Usage(pool, pools, bases, await listed(LoraAdapter), uses, loaded)
    except ValidationError as error:
        message = (
            f"A {error.title} cannot be read, so the files that it uses are unknown: use the "
            "release that wrote it."
        )
        raise Refusal("UsageUnknown", message) from error


def _job_use(job: Json) -> JobUse | None:
    requests = (
        variable.get("value", "")
        for container in job["spec"]["template"]["spec"]["containers"]
        for variable in container.get("env", [])
        if variable["name"] == REQUEST_VARIABLE
    )
    if not (request := next(requests, None)):
        return None
    metadata, labels = job["metadata"], job["metadata"]["labels"].items()
    return JobUse(
        metadata["name"],
        JobRequest.model_validate_json(request),
        datetime.fromisoformat(metadata["creationTimestamp"]),
        ended=job_end(job) is not None,
        claims={k.removeprefix(OWNER_PREFIX): v for k, v in labels if k.startswith(OWNER_PREFIX)},
    )
