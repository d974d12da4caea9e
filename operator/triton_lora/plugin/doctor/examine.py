"""Reads what the checks need, runs them, and prints what they found."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rich.text import Text

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import STALLED
from triton_lora.api.pool import TritonPool
from triton_lora.api.resource import Resource
from triton_lora.backends.checks import Finding, Result
from triton_lora.backends.registry import Defaults
from triton_lora.decide.revision.allowed_sources import NOT_ALLOWED
from triton_lora.decide.state import some
from triton_lora.errors import Refusal
from triton_lora.plugin.cluster import Cluster, if_allowed
from triton_lora.plugin.doctor.operator_checks import check_rights, check_running, check_scope
from triton_lora.plugin.doctor.pool_checks import check_pool
from triton_lora.plugin.installation import find_operators, operator_for
from triton_lora.plugin.surroundings import read_fleet, with_gpu_survey
from triton_lora.plugin.text import columns, plain, section

# Each result's label, its style, and its word in the closing count.
_LABELS: dict[Result, tuple[str, str, str]] = {
    "pass": ("ok", "green", "passed"),
    "warning": ("warning", "yellow", "with a warning"),
    "fail": ("FAILED", "bold red", "failed"),
    "unknown": ("not checked", "cyan", "not checked"),
}


async def examine(cluster: Cluster, name: str | None, all_namespaces: bool) -> list[Finding]:
    if name:
        pools = [await cluster.get(TritonPool, name)]
    else:
        pools = await cluster.list(TritonPool, all_namespaces)
    operators = await find_operators(cluster)
    namespaces = {pool.namespace for pool in pools}
    serving = [operator_for(operators, e) for e in sorted(namespaces) or [cluster.namespace]]
    rights = [
        await check_rights(cluster, operator, namespaces)
        for index, operator in enumerate(serving)
        if operator not in serving[:index]
    ]
    running = check_running(operators)
    findings = _about("Operator", [running, *rights])
    for pool in pools:
        operator = operator_for(operators, pool.namespace)
        defaults = operator.defaults if operator else Defaults()
        nearby = replace(cluster, namespace=pool.namespace)
        bases = await if_allowed(nearby.list(BaseModel)) or []
        adapters = await if_allowed(nearby.list(LoraAdapter)) or []
        ours = [each for each in bases if each.spec.pool == pool.name]
        stalls = check_stalls("bases", ours)
        stalls += check_stalls("adapters", [e for e in adapters if e.status.pool == pool.name])
        if operator is None:
            # The default backend is not known.
            bases = [each for each in bases if each.spec.engine.backend]
        scope = check_scope(operator, pool) if operator else []
        is_unattended = any(each.result == "fail" for each in (running, *scope))
        try:
            fleet = await with_gpu_survey(nearby, await read_fleet(nearby, pool, operator))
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


def check_sources(adapters: Iterable[LoraAdapter], pool: str) -> list[Finding]:
    """Warns of adapters that are Ready, although no Job may read their source any more."""
    unread = {
        each.name: failure.message
        for each in adapters
        if each.status.pool == pool
        and (failure := each.status.source_failure)
        and failure.reason == NOT_ALLOWED
    }
    if not unread:
        return []
    message = f"No update can be read from the source of {some(sorted(unread))}."
    fix = unread[min(unread)]
    return [Finding("allowed sources", "warning", message, fix)]


def report(findings: list[Finding]) -> list[Text]:
    lines = []
    for subject in dict.fromkeys(each.subject for each in findings):
        rows = []
        mine = [each for each in findings if each.subject == subject]
        for each in mine:
            is_split = sum(other.check == each.check for other in mine) > 1
            where = f" ({some(each.pods)})" if each.pods and is_split else ""
            label, style, _ = _LABELS[each.result]
            rows.append([plain(label, style), plain(each.check), plain(each.message + where)])
            if each.fix:
                rows.append([Text(), Text(), plain(f"Fix: {each.fix}", "bold")])
        lines += section(subject, columns(rows))
    counts = Counter(each.result for each in findings)
    summary = ", ".join(f"{counts[e]} {word}" for e, (_, _, word) in _LABELS.items() if counts[e])
    return [*lines[1:], Text(), plain(f"{summary}.")]
