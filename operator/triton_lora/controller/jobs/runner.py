"""Creates and deletes a resource's Jobs.

Several adapters may want the same export or build. Each joins the Job with a label and an owner
reference, and the last one to leave deletes it.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from triton_lora.api.conditions import Failure
from triton_lora.api.model import API_VERSION, Json
from triton_lora.api.resource import Resource
from triton_lora.controller import metrics
from triton_lora.controller.jobs.manifest import job_manifest
from triton_lora.controller.runtime.queue import Key, key_of
from triton_lora.controller.runtime.shared_reads import SharedReads
from triton_lora.controller.settings import Settings
from triton_lora.controller.status import StatusWriter
from triton_lora.decide.actions import RunJob
from triton_lora.decide.build.job_status import has_lost_result, job_end, read_job
from triton_lora.decide.observation import JobView
from triton_lora.identity.labels import (
    BASE_LABEL,
    JOB_LABEL,
    JOB_UID_LABEL,
    TEMPLATE_ANNOTATION,
    owner_label,
)
from triton_lora.kube.client import JOBS, PODS, ApiError, Conflict, Gone, Kube, NotServed


class _Ended(NamedTuple):
    """An owner's Jobs, once all have ended. From then on, only an event changes what they say."""

    token: object
    label: str
    views: dict[str, JobView]


class Jobs:
    def __init__(self, kube: Kube, settings: Settings, writer: StatusWriter) -> None:
        self._kube = kube
        self._settings = settings
        self._writer = writer
        # Jobs that the API server rejected, by owner. They leave no trace in the cluster.
        self._rejected: dict[Key, dict[str, JobView]] = {}
        self._owners = JobOwners(kube)
        self._ended: dict[Key, _Ended] = {}
        self._on_openshift: bool | None = None

    def invalidate(self, owner: Key) -> None:
        """Makes the owner's next reconcile list its Jobs. Call it for each Job or Job pod event."""
        self._owners.add(owner)
        self._ended.pop(owner, None)

    def forget(self, owner: Key) -> None:
        self._owners.forget(owner)
        self._ended.pop(owner, None)
        self._rejected.pop(owner, None)

    async def observe(self, owner: Resource) -> dict[str, JobView]:
        key, label = key_of(owner), owner_label(owner)
        rejected = dict(self._rejected.get(key, {}))
        token = await self._owners.token_of(key)
        if token is None:
            return rejected
        if (ended := self._ended.get(key)) and (ended.token, ended.label) == (token, label):
            return rejected | ended.views
        jobs = {
            job["metadata"]["uid"]: job
            for job in await self._kube.list(JOBS, owner.namespace, label)
            if not job["metadata"].get("deletionTimestamp")
        }
        if not jobs:
            self._owners.rule_out(key, token)
            return rejected
        pods = await self._kube.list(
            PODS, owner.namespace, f"{JOB_UID_LABEL} in ({','.join(jobs)})"
        )
        views = {}
        for uid, job in jobs.items():
            own = [pod for pod in pods if pod["metadata"]["labels"][JOB_UID_LABEL] == uid]
            # Treated as absent: the store has its output, or else it runs again.
            if has_lost_result(job, own):
                continue
            view = read_job(job, own, job["metadata"]["labels"][label], datetime.now(UTC))
            views[view.name] = view
        if all(map(job_end, jobs.values())):
            self._ended[key] = _Ended(token, label, views)
        return rejected | views

    async def discard(
        self, owner: Resource, seen: Mapping[str, JobView], names: Collection[str]
    ) -> dict[str, JobView]:
        """Deletes the named Jobs, and returns the others."""
        for name in names:
            self.invalidate(key_of(owner))
            job = await self._kube.get(JOBS, owner.namespace, name)
            # Another adapter may have made it anew.
            if job and job["metadata"]["uid"] == seen[name].uid:
                await self._delete(job)
        return {name: job for name, job in seen.items() if name not in names}

    async def apply(
        self,
        owner: Resource,
        attempt: str,
        wanted: Sequence[RunJob],
        seen: Mapping[str, JobView],
        exiting: Collection[str] = (),
    ) -> None:
        names = {run.name for run in wanted}
        metrics.OBJECTS.awaits(key_of(owner), names)
        self._rejected.pop(key_of(owner), None)
        for name, job in seen.items():
            # A Job that runs on after its result is kept alive by a sidecar, and holds a GPU.
            is_unended = job.result is None or job.gave_up or job.running
            if name not in names and name not in exiting and is_unended:
                await self._release(owner, job)
        for run in wanted:
            if run.name in seen and not (seen[run.name].running or seen[run.name].result):
                await self._drop_if_outdated(owner, run)
        await asyncio.gather(
            *(
                self._join(owner, attempt, run)
                for run in wanted
                if run.name not in seen or seen[run.name].attempt != attempt
            )
        )

    async def _join(self, owner: Resource, attempt: str, run: RunJob) -> None:
        self.invalidate(key_of(owner))
        label = {owner_label(owner): attempt}
        job = await self._kube.get(JOBS, owner.namespace, run.name)
        if job is None:
            manifest = await self._manifest(run)
            manifest["metadata"]["labels"] |= label
            manifest["metadata"]["ownerReferences"] = [owner.reference]
            try:
                await self._kube.create(JOBS, owner.namespace, manifest)
            except Conflict:
                raise
            except ApiError as error:
                if error.is_rejection:
                    cause = Failure(reason="JobRejected", message=f"it was rejected: {error}")
                    rejected = self._rejected.setdefault(key_of(owner), {})
                    rejected[run.name] = JobView(run.name, attempt="", waiting=cause)
                raise
            metrics.JOBS_CREATED.labels(run.request.step.name).inc()
        elif job_end(job):
            await self._delete(job)
            raise Conflict(409, "The Job had ended, so the store must be read again.")
        else:
            await self._set_owners(job, label, [*_other_owners(job, owner), owner.reference])

    async def _drop_if_outdated(self, owner: Resource, run: RunJob) -> None:
        """Deletes a pending Job whose settings have changed, since a Job cannot be edited."""
        job = await self._kube.get(JOBS, owner.namespace, run.name)
        # Another base that shares the Job has settings of its own.
        if job is None or job["metadata"]["labels"][BASE_LABEL] != run.base.name:
            return
        wanted = (await self._manifest(run))["metadata"]["annotations"][TEMPLATE_ANNOTATION]
        if job["metadata"].get("annotations", {}).get(TEMPLATE_ANNOTATION) != wanted:
            await self._delete(job)
            self._writer.event(owner, "JobReplaced", f"The settings of Job {run.name} changed.")
            raise Conflict(409, "The Job must be made again.")

    async def _manifest(self, run: RunJob) -> Json:
        # OpenShift matters only for a cache volume. Every account may ask which APIs exist.
        if run.base.spec.build.cache_volume and self._on_openshift is None:
            try:
                await self._kube.call("GET", "/apis/security.openshift.io")
                self._on_openshift = True
            except (Gone, NotServed):
                self._on_openshift = False
        return job_manifest(run, self._settings, on_openshift=bool(self._on_openshift))

    async def _release(self, owner: Resource, seen: JobView) -> None:
        job = await self._kube.get(JOBS, owner.namespace, seen.name)
        if job is None or job_end(job):
            return
        if others := _other_owners(job, owner):
            await self._set_owners(job, {owner_label(owner): None}, others)
        else:
            await self._delete(job)
            if not (seen.result and seen.running):
                self._writer.event(owner, "JobCancelled", f"Job {seen.name} is no longer needed.")

    async def _set_owners(self, job: Json, labels: Json, owners: list[Json]) -> None:
        metadata = job["metadata"]
        change = {
            "resourceVersion": metadata["resourceVersion"],
            "labels": labels,
            "ownerReferences": owners,
        }
        await self._kube.patch(JOBS, metadata["namespace"], metadata["name"], {"metadata": change})

    async def _delete(self, job: Json) -> None:
        metadata = job["metadata"]
        options = {
            "propagationPolicy": "Background",
            # Another adapter may have joined it since it was read.
            "preconditions": {"resourceVersion": metadata["resourceVersion"]},
        }
        try:
            with suppress(Gone):
                await self._kube.delete(JOBS, metadata["namespace"], metadata["name"], options)
        finally:
            # The other owners must not act on its result until the event arrives.
            for owner in owners_of(job):
                self.invalidate(owner)


def _other_owners(job: Json, owner: Resource) -> list[Json]:
    owners = job["metadata"].get("ownerReferences", [])
    return [each for each in owners if each["uid"] != owner.metadata.uid]


def owners_of(job: Json) -> list[Key]:
    metadata = job["metadata"]
    return [
        Key(owner["kind"], metadata["namespace"], owner["name"])
        for owner in metadata.get("ownerReferences", [])
        if owner["apiVersion"] == API_VERSION
    ]


class JobOwners:
    """Tracks which resources may have Jobs, since listing one's Jobs scans its whole namespace.

    It lists each namespace once. After that, `add` must be called for every event of a Job.
    """

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._tokens: dict[Key, object] = {}
        self._listed: set[str] = set()
        self._listings = SharedReads[None]()

    def add(self, owner: Key) -> None:
        self._tokens[owner] = object()

    async def token_of(self, owner: Key) -> object | None:
        """Returns a token for `rule_out`, or None if the owner has no Job."""
        if owner.namespace not in self._listed:
            await self._listings.read(owner.namespace, lambda: self._list(owner.namespace))
        return self._tokens.get(owner)

    def rule_out(self, owner: Key, token: object) -> None:
        """Records that a listing found no Job, unless one was added since the token was taken."""
        if self._tokens.get(owner) is token:
            del self._tokens[owner]

    def forget(self, owner: Key) -> None:
        self._tokens.pop(owner, None)

    async def _list(self, namespace: str) -> None:
        if namespace not in self._listed:
            async for page in self._kube.pages(JOBS, namespace, JOB_LABEL):
                for owner in (each for job in page for each in owners_of(job)):
                    self.add(owner)
            self._listed.add(namespace)
