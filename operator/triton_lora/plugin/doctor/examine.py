"""Reads what the checks need, and runs them."""

from collections.abc import Sequence
from dataclasses import replace

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import STALLED
from triton_lora.api.pool import TritonPool
from triton_lora.api.resource import Resource
from triton_lora.backends.checks import Finding
from triton_lora.backends.registry import Defaults
from triton_lora.errors import Refusal
from triton_lora.plugin.cluster import Cluster
from triton_lora.plugin.doctor.access_checks import check_sources
from triton_lora.plugin.doctor.operator_checks import check_rights, check_running, check_scope
from triton_lora.plugin.doctor.pool_checks import check_pool
from triton_lora.plugin.installation import Installation, deployment_for
from triton_lora.plugin.surroundings import if_allowed, operator_deployments, read_fleet


async def examine(cluster: Cluster, name: str | None, all_namespaces: bool) -> list[Finding]:
    if name:
        pools = [await cluster.get(TritonPool, name)]
    else:
        pools = await cluster.list(TritonPool, all_namespaces)
    deployments = await operator_deployments(cluster)
    namespaces = {pool.namespace for pool in pools}
    serving = [deployment_for(deployments, e) for e in sorted(namespaces) or [cluster.namespace]]
    rights = [
        await check_rights(cluster, deployment, namespaces)
        for index, deployment in enumerate(serving)
        if deployment not in serving[:index]
    ]
    running = check_running(deployments)
    findings = _about("Operator", [running, *rights])
    for pool in pools:
        deployment = deployment_for(deployments, pool.namespace)
        defaults = Installation(deployment).defaults if deployment else Defaults()
        nearby = replace(cluster, namespace=pool.namespace)
        bases = await if_allowed(nearby.list(BaseModel)) or []
        adapters = await if_allowed(nearby.list(LoraAdapter)) or []
        ours = [each for each in bases if each.spec.pool == pool.name]
        stalls = check_stalls("bases", ours)
        stalls += check_stalls("adapters", [e for e in adapters if e.status.pool == pool.name])
        if deployment is None:
            # The default backend is not known.
            bases = [each for each in bases if each.spec.engine.backend]
        scope = check_scope(Installation(deployment), pool) if deployment else []
        is_unattended = any(each.result == "fail" for each in (running, *scope))
        try:
            fleet = await read_fleet(nearby, pool, deployment)
            found = check_pool(fleet, bases, defaults, is_unattended, adapters)
        except Refusal as refusal:
            found = [Finding("pods", "fail", refusal.message)]
        found += check_sources(adapters, pool.name)
        findings += _about(f"TritonPool {pool.namespace}/{pool.name}", scope + found + stalls)
    if not pools:
        place = "the cluster" if all_namespaces else f"the namespace {cluster.namespace}"
        message, fix = f"There is none in {place}.", "Create one, or check -n."
        findings += _about("TritonPool", [Finding("exists", "fail", message, fix)])
    return findings


def check_stalls(check: str, resources: Sequence[Resource]) -> list[Finding]:
    """Names the stalled resources, by reason. It only warns, since the pool itself may be sound."""
    stalled: dict[str, dict[str, str]] = {}
    for each in resources:
        if (condition := each.status.condition(STALLED)) and condition.status == "True":
            stalled.setdefault(condition.reason, {})[each.name] = condition.message
    return [
        Finding(
            check,
            "warning",
            f"Stalled ({reason}): {', '.join(sorted(messages))}.",
            f"{min(messages)}: {messages[min(messages)]}",
        )
        for reason, messages in sorted(stalled.items())
    ]


def _about(subject: str, findings: list[Finding]) -> list[Finding]:
    return [replace(each, subject=subject) for each in findings]
