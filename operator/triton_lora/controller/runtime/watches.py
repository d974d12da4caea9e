"""The watches of our resources, Jobs and Services. They wake keys and keep the caches current."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.crds import KINDS
from triton_lora.api.model import Json
from triton_lora.controller import metrics
from triton_lora.controller.jobs.runner import Jobs, owners_of
from triton_lora.controller.jobs.slots import Slots
from triton_lora.controller.reconcilers.services import SERVICES, Services
from triton_lora.controller.runtime.cache import Cache
from triton_lora.controller.runtime.health import Health
from triton_lora.controller.runtime.list_watch import Change, Handler, ListWatch
from triton_lora.controller.runtime.queue import Key, WorkQueue
from triton_lora.controller.runtime.scope import ScopedKube
from triton_lora.decide.build.job_status import job_end
from triton_lora.decide.rollout.routes import service_name
from triton_lora.identity.labels import ADAPTER_LABEL, BASE_LABEL, JOB_LABEL, JOB_UID_LABEL
from triton_lora.kube.client import JOBS, PODS, SLICES, Kind, Selection
from triton_lora.tasks import together

# A listing that is refused or hangs must not keep everything else from being reconciled.
_LISTING_SECONDS = 10.0


@dataclass(eq=False)
class Watches:
    _kube: ScopedKube
    _health: Health
    _queue: WorkQueue
    _jobs: Jobs
    _slots: Slots
    _services: Services
    _cache: Cache

    def __post_init__(self) -> None:
        self._job_owners: dict[str, list[Key]] = {}
        self._running_jobs: set[str] = set()
        handlers: list[tuple[Kind, str, Handler]] = [
            *((Kind.of(each), "", partial(self._on_resource, each.kind)) for each in KINDS),
            *((each, ADAPTER_LABEL, partial(self._on_route, each)) for each in (SERVICES, SLICES)),
            (JOBS, JOB_LABEL, self._on_job),
            (PODS, JOB_LABEL, self._on_job_pod),
        ]
        namespaces: Sequence[str | None] = self._kube.namespaces or (None,)
        self._watches = [
            ListWatch(self._kube, self._health, Selection(kind, namespace, labels), handle)
            for namespace in namespaces
            for kind, labels, handle in handlers
        ]

    async def run(self) -> None:
        await together(each.run() for each in self._watches)

    async def await_listings(self) -> None:
        """Waits for the caches to fill. Before that, a reconcile reads each object by itself."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LISTING_SECONDS):
                for each in self._watches:
                    await each.listed.wait()

    def _on_resource(self, kind: str, change: Change, found: Json) -> None:
        key = Key(kind, found["metadata"]["namespace"], found["metadata"]["name"])
        self._cache.note_event(key, _version(change, found), partial(self._queue.wake, key))
        # Our own status is an input of the next decision. An adapter's reconcile sees to that.
        if kind != LoraAdapter.kind or change == "LISTED":
            self._queue.nudge(key)
        if change == "LISTED":
            self._cache.note_listed(key, found)
        # A pool wakes its dependents itself, once it has read what changed.
        if kind == BaseModel.kind:
            self._queue.wake_dependents(key)

    def _on_route(self, kind: Kind, change: Change, found: Json) -> None:
        metadata = found["metadata"]
        adapter = metadata.get("labels", {}).get(ADAPTER_LABEL)
        # A user's copy of ours has the label too.
        if adapter and metadata["name"] == service_name(adapter):
            key = Key(LoraAdapter.kind, metadata["namespace"], adapter)
            cache, wake = self._services.cache, partial(self._queue.wake, key)
            cache.note_event((key, kind), _version(change, found), wake)
            if change == "LISTED":
                cache.note_listed((key, kind), found)

    def _on_job(self, change: Change, job: Json) -> None:
        metadata, uid = job["metadata"], job["metadata"]["uid"]
        # An owner that has just left the Job must stop seeing it.
        for key in dict.fromkeys([*self._job_owners.pop(uid, []), *owners_of(job)]):
            self._job_changed(key)
        if change != "DELETED":
            self._job_owners[uid] = owners_of(job)
        end = job_end(job)
        if end and uid in self._running_jobs:
            metrics.job_ended(job, end)
        self._running_jobs.add(uid)
        if change == "DELETED" or end:
            self._running_jobs.remove(uid)
            labels = metadata["labels"]
            lane = (metadata["namespace"], labels.get(BASE_LABEL), labels[JOB_LABEL])
            self._slots.wake_next(lane)

    def _on_job_pod(self, _: Change, pod: Json) -> None:
        for key in self._job_owners.get(pod["metadata"]["labels"].get(JOB_UID_LABEL), []):
            self._job_changed(key)

    def _job_changed(self, owner: Key) -> None:
        self._jobs.invalidate(owner)
        self._queue.wake(owner)


def _version(change: Change, found: Json) -> str | None:
    return None if change == "DELETED" else str(found["metadata"]["resourceVersion"])
