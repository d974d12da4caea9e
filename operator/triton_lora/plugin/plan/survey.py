"""Reads what a plan needs from the cluster and the stores, with GET requests alone."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.crds import KINDS
from triton_lora.api.model import Json
from triton_lora.api.pool import TritonPool
from triton_lora.backends.registry import Defaults
from triton_lora.decide.observation import PoolView
from triton_lora.decide.state import State
from triton_lora.errors import Refusal, TritonLoraError
from triton_lora.kube.client import Kind
from triton_lora.plugin.cluster import Cluster
from triton_lora.plugin.installation import Installation, deployment_for
from triton_lora.plugin.plan.builds import Stock
from triton_lora.plugin.plan.manifests import Document
from triton_lora.plugin.plan.ownership import among_pools
from triton_lora.plugin.plan.planner import Findings, Namespace, plan_namespace
from triton_lora.plugin.plan.proposal import Manifest, Proposed, pick_manifests, propose
from triton_lora.plugin.plan.result import Plan, Totals
from triton_lora.plugin.surroundings import (
    default_backend_shown_by,
    defaults_in,
    open_store,
    operator_deployments,
    read_fleet,
)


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
    findings = Findings(problems=problems)
    # A plan for some of the files would mislead.
    if not problems:
        deployments = await operator_deployments(cluster)
        for name in sorted({each.namespace for each in manifests}):
            here = [each for each in manifests if each.namespace == name]
            await _survey(replace(cluster, namespace=name), here, deployments, endpoint, findings)
    return plan_from(findings)


def plan_from(findings: Findings) -> Plan:
    needs = [build.need for each in findings.objects for build in each.builds]
    return Plan(
        ok=not findings.problems,
        totals=Totals(
            builds=needs.count("build"),
            cache_hits=needs.count("history") + needs.count("store"),
            unknown_builds=needs.count("unknown"),
        ),
        objects=findings.objects,
        memory=findings.memory,
        problems=findings.problems,
        notes=findings.notes,
    )


async def _survey(
    cluster: Cluster,
    manifests: Sequence[Manifest],
    deployments: list[Json] | None,
    endpoint: str | None,
    findings: Findings,
) -> None:
    lists = (cluster.kube.list(Kind.of(kind), cluster.namespace) for kind in KINDS)
    live = dict(zip(KINDS, await asyncio.gather(*lists), strict=True))
    space = Namespace(
        propose(TritonPool, live[TritonPool], manifests),
        propose(BaseModel, live[BaseModel], manifests),
        propose(LoraAdapter, live[LoraAdapter], manifests),
    )
    pools = {pool.after.name: pool for pool in space.touched_pools()}
    deployment = deployment_for(deployments, cluster.namespace)
    fleets = {
        name: await _fleet(cluster, space, pool.after, deployment, findings)
        for name, pool in pools.items()
    }
    stocks = {name: await _stock(cluster, space, pool, endpoint) for name, pool in pools.items()}
    defaults = defaults_in(deployment) if deployment else _defaults_shown_by(space, findings)
    if deployment and not Installation(deployment).serves(cluster.namespace):
        findings.notes.append(
            f"No operator serves the namespace {cluster.namespace}, so none of this will happen "
            "until it is added to the chart's watchNamespaces."
        )
    plan_namespace(space, fleets, stocks, defaults, findings)
    findings.notes += [
        f"The store of the TritonPool {name} was not searched. {stock.problem}"
        for name, stock in stocks.items()
        if stock.was_missed
    ]


async def _fleet(
    cluster: Cluster, space: Namespace, pool: TritonPool, operator: Json | None, findings: Findings
) -> PoolView:
    try:
        fleet = await read_fleet(cluster, pool, operator, with_gpus=False)
    except Refusal as refusal:
        findings.fault(pool, State.stalled_by(refusal))
        return PoolView(pool)
    others = [each.after for each in space.pools.values() if each.after.name != pool.name]
    fleet, conflict = among_pools(fleet, others)
    if space.pools[pool.name].is_changed:
        findings.fault(pool, conflict)
    view = fleet.view()
    if fleet.node_labels is None and any(each.budget is None for each in view.replicas):
        findings.notes.append(
            f"The memory budgets of the TritonPool {pool.name} are unknown, so the fit was not "
            "checked. Set its memoryBudgets, or allow this user to list pods and get nodes."
        )
    return view


async def _stock(
    cluster: Cluster, space: Namespace, pool: Proposed[TritonPool], endpoint: str | None
) -> Stock:
    before, after = pool.before, pool.after
    is_same_place = before is not None and before.spec.store.uri == after.spec.store.uri
    history = space.revisions(after.name) if is_same_place else []
    # A pull request must not be able to send a Secret's keys to a server of its choice.
    if before is None or not is_same_place:
        return Stock(history, None, "Only a store that the cluster already uses is asked.")
    try:
        return Stock(history, await open_store(cluster, before, endpoint))
    except TritonLoraError as error:
        return Stock(history, None, error.message)


def _defaults_shown_by(space: Namespace, findings: Findings) -> Defaults:
    """For a user who may not read the operator's Deployment."""
    builds = (build for revision in space.revisions() for build in revision.builds)
    runtimes = {build.target.runtime for build in builds}
    shown = Defaults(tensorrt_rtx="tensorrt-rtx" in runtimes, llm_stand_in="stand-in" in runtimes)
    for adapter in filter(None, (each.before for each in space.adapters.values())):
        base = space.bases.get(adapter.spec.base_model)
        if base and base.before and (backend := default_backend_shown_by(adapter, base.before)):
            return replace(shown, backend=backend)
    if any(each.after.spec.engine.backend is None for each in space.bases.values()):
        findings.notes.append(
            "The operator's defaultBackend cannot be read, and is taken to be tensorrt."
        )
    return shown
