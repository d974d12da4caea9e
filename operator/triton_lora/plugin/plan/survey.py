"""Reads what a prediction needs from the cluster, the stores and the sources. It writes nothing."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.crds import KINDS
from triton_lora.api.pool import TritonPool
from triton_lora.backends.registry import Defaults
from triton_lora.decide.observation import PoolView, Stored
from triton_lora.decide.prediction.namespace import predict, predict_ownership
from triton_lora.decide.state import State, some
from triton_lora.errors import Refusal, TritonLoraError
from triton_lora.identity.manifests import Artifact, Bundle, BundleKind
from triton_lora.kube.client import Kind
from triton_lora.plugin.cluster import Cluster
from triton_lora.plugin.installation import (
    Installation,
    default_backend_shown_by,
    find_operators,
    operator_for,
)
from triton_lora.plugin.plan.manifests import Document
from triton_lora.plugin.plan.proposal import Manifest, Namespace, Proposed, pick_manifests, propose
from triton_lora.plugin.plan.report import Plan, Report
from triton_lora.plugin.plan.sources import SourceCheck
from triton_lora.plugin.surroundings import open_store, read_fleet
from triton_lora.store.model_store import ModelStore
from triton_lora.store.s3 import Connection


async def make_plan(
    cluster: Cluster, documents: Sequence[Document], is_namespace_given: bool, endpoint: str | None
) -> Plan:
    manifests, problems = pick_manifests(documents, cluster.namespace, is_namespace_given)
    if not (manifests or problems):
        raise Refusal(
            "NoManifests",
            "The input has no TritonPool, BaseModel or LoraAdapter: check -f, and add -R for "
            "folders within folders.",
        )
    report = Report(problems=problems)
    # A plan for only the valid files would mislead.
    if not problems:
        operators = await find_operators(cluster)
        for name in sorted({each.namespace for each in manifests}):
            here = [each for each in manifests if each.namespace == name]
            operator = operator_for(operators, name)
            await _survey(replace(cluster, namespace=name), here, operator, endpoint, report)
    return report.plan()


async def _survey(
    cluster: Cluster,
    manifests: Sequence[Manifest],
    operator: Installation | None,
    endpoint: str | None,
    report: Report,
) -> None:
    lists = (cluster.kube.list(Kind.of(kind), cluster.namespace) for kind in KINDS)
    live = dict(zip(KINDS, await asyncio.gather(*lists), strict=True))
    space = Namespace(
        propose(TritonPool, live[TritonPool], manifests),
        propose(BaseModel, live[BaseModel], manifests),
        propose(LoraAdapter, live[LoraAdapter], manifests),
    )
    pools = {each.after.name: each for each in space.affected_pools()}
    views = {n: await _pool_view(cluster, space, e, operator, report) for n, e in pools.items()}
    defaults = operator.defaults if operator else _defaults_shown_by(space, report)
    if operator and not operator.serves(cluster.namespace):
        report.notes.append(
            f"No operator serves the namespace {cluster.namespace}, so none of this will happen "
            "until it is added to the chart's watchNamespaces."
        )

    # The first prediction says what to look up, and the second uses the answers.
    seen, now = space.observation(views, defaults), datetime.now(UTC)
    prediction = predict(seen, now)
    uploads: dict[str, dict[str, Stored | None]] = {name: {} for name in pools}
    connections: dict[str, Connection] = {}
    for name, pool in pools.items():
        questions = prediction.questions.get(name, {})
        try:
            store, connection = await _open_store(cluster, pool, endpoint)
            connections[name] = connection
            _look_up(store, questions, uploads[name])
        except TritonLoraError as error:
            if questions:
                note = f"The store of the TritonPool {name} was not searched. {error.message}"
                report.notes.append(note)
    sources = SourceCheck(space.approved_sources(), connections)
    for read in prediction.reads:
        if read.pool in pools:
            sources.check(read)
    report.notes += [
        f"Could not check that {some(addresses)} exists. {cause}"
        for cause, addresses in sources.unchecked.items()
    ]
    if sources.missing or any(uploads.values()):
        prediction = predict(replace(seen, uploads=uploads, missing=sources.missing), now)
    report.add_prediction(space, prediction)


async def _pool_view(
    cluster: Cluster,
    space: Namespace,
    proposed: Proposed[TritonPool],
    operator: Installation | None,
    report: Report,
) -> PoolView:
    pool = proposed.after
    try:
        fleet = await read_fleet(cluster, pool, operator)
    except Refusal as refusal:
        report.add_problem(pool, State.stalled_by(refusal))
        return PoolView(pool)
    others = [each.after for each in space.pools.values() if each is not proposed]
    labels = {e["metadata"]["name"]: e["metadata"].get("labels", {}) for e in fleet.pods or ()}
    taken, conflict = predict_ownership(pool, labels, others, datetime.now(UTC))
    report.add_problem(pool, conflict if proposed.is_changed else None)
    replicas = [each for each in fleet.view().replicas if each.pod not in taken]
    if fleet.node_labels is None and any(each.budget is None for each in replicas):
        report.notes.append(
            f"The memory budgets of the TritonPool {pool.name} are unknown, so the fit was not "
            "checked. Set its memoryBudgets, or allow this user to list pods and get nodes."
        )
    return PoolView(pool, replicas)


async def _open_store(
    cluster: Cluster, pool: Proposed[TritonPool], endpoint: str | None
) -> tuple[ModelStore, Connection]:
    # A pull request must not be able to send a Secret's keys to a server of its choice.
    if pool.before is None or pool.before.spec.store.uri != pool.after.spec.store.uri:
        raise Refusal("StoreNotOpened", "A plan opens only a store that the cluster already uses.")
    return await open_store(cluster, pool.before, endpoint)


def _look_up(
    store: ModelStore, questions: Mapping[str, BundleKind], uploads: dict[str, Stored | None]
) -> None:
    """Adds each answer to `uploads` at once, so that a later failure loses none."""
    for key, kind in questions.items():
        found = store.find(kind, key, Artifact if kind == "artifacts" else Bundle)
        uploads[key] = Stored.of(found) if found else None


def _defaults_shown_by(space: Namespace, report: Report) -> Defaults:
    """Infers the operator's settings from status, for a user who may not read its Deployment."""
    revisions = (e for each in space.adapters.values() for e in each.after.status.revisions)
    runtimes = {build.target.runtime for revision in revisions for build in revision.builds}
    shown = Defaults(tensorrt_rtx="tensorrt-rtx" in runtimes, llm_stand_in="stand-in" in runtimes)
    for adapter in filter(None, (each.before for each in space.adapters.values())):
        base = space.bases.get(adapter.spec.base_model)
        if base and base.before and (backend := default_backend_shown_by(adapter, base.before)):
            return replace(shown, backend=backend)
    if any(each.after.spec.engine.backend is None for each in space.bases.values()):
        report.notes.append(
            f"The operator's defaultBackend cannot be read, and is taken to be {shown.backend}."
        )
    return shown
