"""A collection that a user runs with `triton-lora gc`, outside the operator, and its report."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Literal

import aiohttp

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.addresses import host_port
from triton_lora.api.conditions import Failure
from triton_lora.api.model import RETRY_ANNOTATION, Json, Model, Time, parse_duration
from triton_lora.api.pool import TritonPool
from triton_lora.decide.ownership import holdings_of
from triton_lora.decide.state import failure_of
from triton_lora.errors import Outage, Refusal, StoreError
from triton_lora.identity import layout
from triton_lora.identity.labels import JOB_LABEL
from triton_lora.identity.manifests import Owner
from triton_lora.kube.client import PODS, ApiError, Kind, Kube
from triton_lora.store.credentials import connection_for
from triton_lora.store.gc.collector import Collector, Survey
from triton_lora.store.gc.garbage import Garbage
from triton_lora.store.gc.keep import Loaded
from triton_lora.store.model_store import ModelStore

_STATISTICS = "v2/models/stats"
_ANSWER_SECONDS = 5.0


@dataclass(frozen=True)
class Options:
    dry_run: bool
    grace: str | None
    release: Sequence[str]
    endpoint: str | None


class Line(Model):
    state: Literal["Removed", "Due", "Waiting", "Held"]
    kind: str
    path: str
    size: int
    unused_since: Time | None
    due_at: Time | None
    note: str | None
    held: str | None


class Report(Model):
    pool: str
    store: str
    grace_period: str
    dry_run: bool
    items: list[Line]
    retained: list[str]
    blocked: Failure | None


async def collect(kube: Kube, pool: TritonPool, options: Options) -> Report:
    spec = pool.spec.store.replace(endpoint=options.endpoint or pool.spec.store.endpoint)
    connection = await connection_for(kube, pool.namespace, spec)
    try:
        store = ModelStore(spec.uri, connection)
    except ValueError as error:
        raise Refusal("InvalidEndpoint", f"{error}. Check --endpoint.") from error
    try:
        return await _collect(kube, pool, store, options)
    except StoreError as error:
        if options.endpoint or type(error) is not StoreError:
            raise
        advice = "Outside the cluster, give --endpoint, such as a port that kubectl forwards."
        raise Outage(error.reason, f"{error.message}. {advice}") from error


async def _collect(kube: Kube, pool: TritonPool, store: ModelStore, options: Options) -> Report:
    owner = await asyncio.to_thread(_owner, store, pool)
    collector = Collector(kube, store, owner, partial(_loaded, kube, pool))
    survey = await collector.survey(pool)
    if survey.shared and not options.dry_run:
        raise survey.shared
    released, stored = _released(survey, options.release), survey.inventory.retained
    retained = {k: v for k, v in survey.inventory.retained.items() if k not in released}
    survey = survey.with_retained(retained)

    period, now = options.grace or pool.spec.cleanup.grace_period, datetime.now(UTC)
    grace, removed = parse_duration(period), set[str]()
    if not options.dry_run:
        histories = [
            layout.history_key(owner.installation, each.namespace, LoraAdapter.plural, each.adapter)
            for each in map(stored.__getitem__, released)
            if all(e.name != each.adapter for e in survey.usage.own_adapters)
        ]
        await asyncio.to_thread(store.delete, [*histories, *released])
        removed = {item.id for item in await collector.sweep(survey, grace, now)}
        if released:
            # Makes the operator survey the store, which starts the released files' grace period.
            change = {"metadata": {"annotations": {RETRY_ANNOTATION: now.isoformat()}}}
            await kube.patch(Kind.of(TritonPool), pool.namespace, pool.name, change)
    garbage = survey.garbage(grace, now)
    return Report(
        pool=pool.name,
        store=pool.spec.store.uri,
        grace_period=period,
        dry_run=options.dry_run,
        items=[_line(each, now, options.dry_run, each.item.id in removed) for each in garbage],
        retained=sorted(set(_left_behind(survey).values())),
        blocked=failure_of(survey.shared) if survey.shared else None,
    )


def _owner(store: ModelStore, pool: TritonPool) -> Owner:
    """Returns the pool's owner record, which proves that the endpoint is the pool's own server."""
    if holdings_of(pool).holds_store:
        for entry in store.objects(layout.OWNERS):
            if entry.key.endswith(f"/{pool.namespace}.json"):
                owner = store.read(entry.key, Owner)
                if owner and owner.uid == pool.metadata.uid:
                    return owner
    raise Refusal(
        "StoreNotOwned",
        f"{pool.spec.store.uri} at {store.endpoint} is not held by the TritonPool "
        f"{pool.name}: see that pool's status, and check --endpoint.",
    )


def _left_behind(survey: Survey) -> dict[str, str]:
    """Returns the names of the deleted adapters that retain files, by the key of each record."""
    live = {each.metadata.uid for each in survey.usage.adapters}
    return {
        key: f"{each.namespace}/{each.adapter}".removeprefix(f"{survey.usage.pool.namespace}/")
        for key, each in survey.inventory.retained.items()
        if each.uid not in live
    }


def _released(survey: Survey, names: Sequence[str]) -> list[str]:
    by_key = _left_behind(survey)
    for name in names:
        if name not in by_key.values():
            known = ", ".join(sorted(set(by_key.values()))) or "none"
            raise Refusal(
                "NotRetained", f"No deleted adapter {name!r} has files here. Retained: {known}."
            )
    return [key for key, name in by_key.items() if name in names]


def _line(garbage: Garbage, now: datetime, dry_run: bool, removed: bool) -> Line:
    item, held = garbage.item, garbage.held
    is_due = garbage.is_due(now)
    if is_due and not (dry_run or removed):
        held = "The store came into use during the collection."
    unfinished = item.multipart or (not item.record and (item.upload or item.copy))
    return Line(
        state="Removed" if removed else "Held" if held else "Due" if is_due else "Waiting",
        kind=item.kind,
        path=item.path,
        size=item.size,
        unused_since=garbage.since,
        due_at=garbage.due_at,
        note="An abandoned upload." if unfinished else None,
        held=held,
    )


async def _loaded(kube: Kube, pool: TritonPool) -> Loaded:
    pods = [
        pod
        for pod in await kube.list(PODS, pool.namespace, pool.spec.selector.query())
        if pod.get("status", {}).get("phase") == "Running"
        and JOB_LABEL not in pod["metadata"].get("labels", {})
        and pod["metadata"]["name"] not in holdings_of(pool).lost_pods
    ]
    answers = await asyncio.gather(*(_models_on(kube, pool, pod) for pod in pods))
    return Loaded(
        frozenset(model for answer in answers for model in answer or ()),
        tuple(p["metadata"]["name"] for p, a in zip(pods, answers, strict=True) if a is None),
    )


async def _models_on(kube: Kube, pool: TritonPool, pod: Json) -> list[str] | None:
    """Returns a pod's loaded models, or None if neither the API server nor we can reach it."""
    name, port = pod["metadata"]["name"], pool.spec.http_port

    async def through_the_api_server() -> Json:
        return await kube.call(
            "GET", f"{PODS.path(pool.namespace, name)}:{port}/proxy/{_STATISTICS}"
        )

    async def directly() -> Json:
        url = f"http://{host_port(pod['status']['podIP'], port)}/{_STATISTICS}"
        async with aiohttp.request("GET", url, raise_for_status=True) as response:
            return dict(await response.json())

    for ask in (through_the_api_server, directly):
        try:
            answer = await asyncio.wait_for(ask(), _ANSWER_SECONDS)
            return [model["name"] for model in answer["model_stats"]]
        except (ApiError, aiohttp.ClientError, TimeoutError, KeyError, TypeError, ValueError):
            continue
    return None
