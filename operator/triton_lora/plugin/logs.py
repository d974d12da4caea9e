"""The logs of an adapter's Jobs: from their pods while those exist, and then from the store."""

import asyncio
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from triton_lora.api.adapter import LoraAdapter, Revision
from triton_lora.api.addresses import parse_address
from triton_lora.api.base_model import BaseModel
from triton_lora.api.model import Json
from triton_lora.api.pool import TritonPool
from triton_lora.decide.build.job_status import job_end, read_job
from triton_lora.decide.build.jobs import job_name
from triton_lora.errors import Outage, Refusal
from triton_lora.identity.labels import owner_label
from triton_lora.identity.layout import log_uri
from triton_lora.kube.client import PODS, ApiError
from triton_lora.plugin.cluster import Cluster, if_allowed
from triton_lora.plugin.rollback import revision_named
from triton_lora.plugin.rollout_state import rollout_state
from triton_lora.plugin.surroundings import base_and_pool, jobs_of, open_store
from triton_lora.plugin.text import tell

_JOB_NAME_LABEL = "batch.kubernetes.io/job-name"
_POLL_SECONDS = 1.0
_FOLLOW_SECONDS = 24 * 3600.0


@dataclass
class Logs:
    cluster: Cluster
    name: str
    endpoint: str | None = None
    _shown_pods: dict[str, int] = field(default_factory=dict)
    """By uid, how many bytes have been written."""
    _finished_pods: set[str] = field(default_factory=set)
    _told: set[str] = field(default_factory=set)

    async def show(self, revision_name: str | None, follow: bool) -> None:
        adapter = await self.cluster.get(LoraAdapter, self.name)
        if revision_name is not None:
            revision = revision_named(adapter, revision_name, adapter.status.revisions)
            if revision is not adapter.status.candidate:
                return await self._show_builds(adapter, revision)
        running = [job for job in await self._jobs(adapter) if not job_end(job)]
        if follow and (running or _expects_a_job(adapter)):
            adapter = await self._follow()
        else:
            for job in running:
                await self._show_pod_of(job, follow=False)
        if not (self._shown_pods or (running and not follow)):
            await self._show_last(adapter)
        return None

    async def _follow(self) -> LoraAdapter:
        """Follows each Job in turn, until the rollout needs no more."""
        jobs: list[Json] = []
        while True:
            adapter = await self.cluster.get(LoraAdapter, self.name)
            before, jobs = jobs, await self._jobs(adapter)
            # A Job that has left the list may have written more since the last poll.
            for name in [_name(job) for job in before if _name(job) not in map(_name, jobs)]:
                for pod in (await self._pods(name))[-1:]:
                    await self._show_pod(name, pod, follow=False)
            for job in jobs:
                await self._show_pod_of(job, follow=True)
            if all(map(job_end, jobs)) and not _expects_a_job(adapter):
                return adapter
            if not jobs:
                self._tell_once(rollout_state(adapter).message)
            await asyncio.sleep(_POLL_SECONDS)

    async def _jobs(self, adapter: LoraAdapter) -> list[Json]:
        """Returns the Jobs of the current attempt, or the base's while the adapter waits for it."""
        base = None
        if rollout_state(adapter).reason in ("WaitingForBase", "BaseModelStalled"):
            base, _ = await base_and_pool(self.cluster, adapter)
        owner = base or adapter
        jobs = await if_allowed(jobs_of(self.cluster, owner)) or []
        label, attempt = owner_label(owner), owner.status.attempt
        return [job for job in jobs if job["metadata"]["labels"][label] == attempt]

    async def _show_last(self, adapter: LoraAdapter) -> None:
        status = adapter.status
        if revision := status.candidate or (status.current if status.target else None):
            return await self._show_builds(adapter, revision)
        if jobs := await self._jobs(adapter):
            return await self._show_ended(adapter, _name(jobs[-1]))
        if status.failure:
            # Status lacks the Job's name. Only failed inspections leave a log, so take the newest.
            return await self._show_stored(adapter, f"{adapter.name}-inspect-", newest_only=True)
        if rollout_state(adapter).reason == "BaseModelStalled":
            base = await self.cluster.get(BaseModel, adapter.spec.base_model)
            if base.status.failure:
                job = job_name(base.name, "snapshot", base.status.attempt)
                return await self._show_ended(adapter, job)
        raise Refusal("NoLog", f"No Job has run for this spec. {rollout_state(adapter).message}")

    async def _show_builds(self, adapter: LoraAdapter, revision: Revision) -> None:
        folders = dict.fromkeys(build.log for build in revision.builds if build.log)
        if not folders:
            raise Refusal("NoLog", f"No build of revision {revision.id} has left a log so far.")
        for folder in folders:
            await self._show_ended(adapter, parse_address(folder).segments[-1])

    async def _show_ended(self, adapter: LoraAdapter, job: str) -> None:
        pods = await self._pods(job)
        if not (pods and await self._show_pod(job, pods[-1], follow=False)):
            await self._show_stored(adapter, job)

    async def _show_pod_of(self, job: Json, follow: bool) -> None:
        name = _name(job)
        selector = f"{_JOB_NAME_LABEL}={name}"
        pods = _by_age(await self.cluster.kube.list(PODS, self.cluster.namespace, selector))
        if pods and _has_started(pods[-1]):
            if pods[-1]["metadata"]["uid"] not in self._finished_pods:
                await self._show_pod(name, pods[-1], follow, must=True)
        elif not job_end(job):
            waiting = read_job(job, pods, "", datetime.now(UTC)).waiting
            self._tell_once(
                f"Job {name} has not started{f': {waiting.message}' if waiting else '.'}"
            )

    async def _pods(self, job: str) -> list[Json]:
        listing = self.cluster.kube.list(PODS, self.cluster.namespace, f"{_JOB_NAME_LABEL}={job}")
        return _by_age(filter(_has_started, await if_allowed(listing) or []))

    async def _show_pod(self, job: str, pod: Json, follow: bool, must: bool = False) -> bool:
        """Prints a pod's log. Returns False if the log is gone, or the user may not read it."""
        name, uid, received = _name(pod), pod["metadata"]["uid"], 0
        path = PODS.path(self.cluster.namespace, name, "log")
        query = {"container": "job", "follow": str(follow).lower()}
        heading = f"==> Job {job}, pod {name}"
        try:
            async for piece in self.cluster.kube.stream(path, query, _FOLLOW_SECONDS, lines=False):
                self._tell_once(heading)
                # A stream that broke off is opened again, and starts from the beginning.
                shown = self._shown_pods.get(uid, 0)
                _write(piece[max(shown - received, 0) :])
                received += len(piece)
                self._shown_pods[uid] = max(shown, received)
        except ApiError as error:
            if must and error.status != 404 and not (follow and error.status == 0):
                raise
            return False
        self._tell_once(heading)
        self._shown_pods.setdefault(uid, 0)
        if _has_state(pod, "terminated"):
            self._finished_pods.add(uid)
        return True

    async def _show_stored(self, adapter: LoraAdapter, job: str, newest_only: bool = False) -> None:
        """With `newest_only`, `job` is the name up to its fingerprint."""
        pool = await self.cluster.get(TritonPool, adapter.status.pool or "")
        folder = log_uri(pool.spec.store.uri, job).removesuffix("/")
        rest = ("[0-9a-f]{12}" if newest_only else "") + "/[^/]+"
        try:
            store, _ = await open_store(self.cluster, pool, self.endpoint)
            prefix = folder.removeprefix(store.uri(""))
            pattern = re.compile(re.escape(prefix) + rest)
            keys = [each.key for each in store.objects(prefix) if pattern.fullmatch(each.key)]
            # A log is named after the time at which its try began.
            keys.sort(key=lambda key: key.rpartition("/")[2])
            logs = {key: store.read_bytes(key) for key in (keys[-1:] if newest_only else keys)}
        except Outage as error:
            raise Outage(
                error.reason,
                f"The Job's pod is gone or hidden from you, and its log is under {folder}. "
                f"{error.message.rstrip('.')}. Set your AWS keys, or forward the store's port and "
                "pass --endpoint.",
            ) from error
        if not logs:
            raise Refusal("NoLog", f"The Job's pod is gone, and the store has no log at {folder}.")
        for key, data in logs.items():
            tell(f"==> {store.uri(key)}")
            _write(data or b"")

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            tell(message)


def _expects_a_job(adapter: LoraAdapter) -> bool:
    rollout, status = rollout_state(adapter), adapter.status
    if rollout.verdict != "Progressing":
        return rollout.verdict == "Pending"
    between_jobs = rollout.reason in ("Preparing", "Exporting", "Building", "Queued")
    return status.target is None or between_jobs


def _name(found: Json) -> str:
    return str(found["metadata"]["name"])


def _has_started(pod: Json) -> bool:
    return _has_state(pod, "running") or _has_state(pod, "terminated")


def _has_state(pod: Json, state: str) -> bool:
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return any(state in each.get("state", {}) for each in statuses if each["name"] == "job")


def _by_age(pods: Iterable[Json]) -> list[Json]:
    return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
