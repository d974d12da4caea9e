"""kopf's watches, which only wake keys.

With event handlers alone kopf writes nothing: no annotation, no finalizer, no status.
"""

from typing import Any

import aiohttp
import kopf

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.crds import KINDS
from triton_lora.api.model import GROUP, VERSION, Json
from triton_lora.controller import metrics
from triton_lora.controller.jobs.runner import Jobs, owners_of
from triton_lora.controller.jobs.slots import Slots
from triton_lora.controller.pools.pool import Pools
from triton_lora.controller.reconcilers.services import SERVICES, Services
from triton_lora.controller.runtime.cache import Cache
from triton_lora.controller.runtime.health import Health
from triton_lora.controller.runtime.queue import Key, WorkQueue
from triton_lora.controller.runtime.scope import ScopedKube
from triton_lora.decide.build.job_status import job_end
from triton_lora.decide.rollout.routes import service_name
from triton_lora.identity.labels import ADAPTER_LABEL, BASE_LABEL, JOB_LABEL, JOB_UID_LABEL
from triton_lora.kube.client import SLICES, Kind

_ROUTES = (("", "v1", "services"), ("discovery.k8s.io", "v1", "endpointslices"))
_WATCH_SECONDS = 120
# Every watch is opened anew after that time at the latest. This allows for one attempt that hangs.
_STUCK_SECONDS = 300.0


async def watch(
    kube: ScopedKube,
    health: Health,
    queue: WorkQueue,
    pools: Pools,
    jobs: Jobs,
    slots: Slots,
    services: Services,
    cache: Cache,
) -> None:
    registry = kopf.OperatorRegistry()
    job_owners: dict[str, list[Key]] = {}
    running_jobs: set[str] = set()
    known: set[Key] = set()

    async def on_resource(event: kopf.RawEvent, **_: Any) -> None:
        body = event["object"]
        key = Key(body["kind"], body["metadata"]["namespace"], body["metadata"]["name"])
        if cache.note_event(key, _version(event)):
            queue.wake(key)
        else:
            # Our own status is an input of the next decision.
            queue.nudge(key)
        if event["type"] is None:
            cache.note_listed(key, dict(body))
            # The watches are listing again, and would not report a Service deleted meanwhile.
            if key in known and key.kind == LoraAdapter.kind:
                services.invalidate(key)
        (known.discard if event["type"] == "DELETED" else known.add)(key)
        # A pool wakes its dependents itself, once it has read what changed.
        if key.kind == BaseModel.kind:
            queue.wake_dependents(key)

    async def on_job(event: kopf.RawEvent, **_: Any) -> None:
        metadata: Json = dict(event["object"]["metadata"])
        owners = job_owners[metadata["uid"]] = owners_of(dict(event["object"]))
        if event["type"] == "DELETED":
            del job_owners[metadata["uid"]]
        for key in owners:
            jobs.invalidate(key)
            queue.wake(key)
        end = job_end(dict(event["object"]))
        if end and metadata["uid"] in running_jobs:
            metrics.job_ended(dict(event["object"]), end)
        running_jobs.add(metadata["uid"])
        if event["type"] == "DELETED" or end:
            running_jobs.remove(metadata["uid"])
            labels = metadata["labels"]
            slots.wake_next((metadata["namespace"], labels.get(BASE_LABEL), labels[JOB_LABEL]))

    async def on_pod(event: kopf.RawEvent, **_: Any) -> None:
        pod: Json = dict(event["object"])
        labels = pod["metadata"].get("labels", {})
        if JOB_LABEL in labels:
            keys = job_owners.get(labels.get(JOB_UID_LABEL), [])
        else:
            nearby = pools.in_namespace(pod["metadata"]["namespace"])
            keys = [pool.key for pool in nearby if pool.concerns(pod)]
        for key in keys:
            queue.wake(key)

    async def on_route(kind: Kind, event: kopf.RawEvent) -> None:
        metadata: Json = dict(event["object"]["metadata"])
        adapter = metadata.get("labels", {}).get(ADAPTER_LABEL)
        # A user's copy of ours has the label too.
        if adapter and metadata["name"] == service_name(adapter):
            key = Key(LoraAdapter.kind, metadata["namespace"], adapter)
            if services.cache.note_event((key, kind), _version(event)):
                queue.wake(key)
            if event["type"] is None:
                services.cache.note_listed((key, kind), dict(event["object"]))

    async def on_service(event: kopf.RawEvent, **_: Any) -> None:
        await on_route(SERVICES, event)

    async def on_slice(event: kopf.RawEvent, **_: Any) -> None:
        await on_route(SLICES, event)

    async def log_in(**_: Any) -> kopf.AiohttpSession:
        return kopf.AiohttpSession(
            server=kube.server, aiohttp_session=kube.session(heartbeat(health))
        )

    for routes, handler in zip(_ROUTES, (on_service, on_slice), strict=True):
        kopf.on.event(*routes, registry=registry)(handler)
    for kind in KINDS:
        kopf.on.event(GROUP, VERSION, kind.plural, registry=registry)(on_resource)
    kopf.on.event("batch", "v1", "jobs", registry=registry)(on_job)
    kopf.on.event("", "v1", "pods", registry=registry)(on_pod)
    kopf.on.login(registry=registry)(log_in)
    await kopf.operator(
        registry=registry,
        settings=_settings(),
        standalone=True,
        clusterwide=kube.namespaces is None,
        namespaces=kube.namespaces or (),
    )


def _version(event: kopf.RawEvent) -> str | None:
    metadata: Json = dict(event["object"]["metadata"])
    return None if event["type"] == "DELETED" else str(metadata["resourceVersion"])


def heartbeat(health: Health) -> aiohttp.ClientMiddlewareType:
    """Reports to the watchdog each time a watch is reopened. A refusal counts as alive too."""

    async def note(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if "watch" not in request.url.query:
            return await send(request)
        path = request.url.path
        fault = f"The watch of {path} is stuck."
        if not health.expects(path):
            health.expect(path, _STUCK_SECONDS, fault)
        response = await send(request)
        health.expect(path, _STUCK_SECONDS, fault)
        return response

    return note


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """Saves kopf from copying each event's object for a diff that no handler uses."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.posting.enabled = False
    # The main thread decides how the process ends.
    settings.process.ultimate_exiting_timeout = None
    # Scanning would need the right to list CRDs and namespaces.
    settings.scanning.disabled = True
    # By default a watch whose connection has died stays silent for ever.
    settings.watching.server_timeout = _WATCH_SECONDS
    settings.watching.client_timeout = _WATCH_SECONDS + 15
    settings.watching.connect_timeout = 10
    settings.watching.chunk_size = 500
    settings.networking.request_timeout = 30
    settings.watching.label_selectors["batch", "v1", "jobs"] = JOB_LABEL
    for routes in _ROUTES:
        settings.watching.label_selectors[routes] = ADAPTER_LABEL
    return settings
