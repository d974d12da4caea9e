"""A plan, for people."""

from collections.abc import Iterator

from rich.text import Text

from triton_lora.api.memory import format_size
from triton_lora.decide.state import some
from triton_lora.plugin.plan.proposal import subject_of
from triton_lora.plugin.plan.result import Action, Plan, PlannedObject, PodMemory
from triton_lora.plugin.text import columns, counted, plain, section, target_name

_MARKS: dict[Action, tuple[str, str]] = {
    "create": ("+", "green"),
    "update": ("~", "yellow"),
    "affected": ("~", "yellow"),
    "unchanged": ("=", "dim"),
}


def plan_lines(plan: Plan) -> list[Text]:
    lines = [line for each in plan.objects for line in _object(each)]
    for pool in dict.fromkeys((each.namespace, each.pool) for each in plan.memory):
        rows = [_pod(each) for each in plan.memory if (each.namespace, each.pool) == pool]
        table = columns(rows, ("POD", "NOW", "AFTER", "PEAK", "BUDGET", ""))
        lines += section(f"Memory of {subject_of('TritonPool', *pool)}", table)
    lines += section("Notes", [plain(each) for each in plan.notes])
    problems = [plain(f"{e.subject}: {e.reason}: {e.message}", "red") for e in plan.problems]
    lines += [*section("Problems", problems), Text(), plain(_summary(plan), "bold")]
    return lines if plan.objects else lines[1:]


def _object(planned: PlannedObject) -> Iterator[Text]:
    mark, style = _MARKS[planned.action]
    subject = subject_of(planned.kind, planned.namespace, planned.name)
    yield plain(f"{mark} {subject} ({planned.action})", style)
    if planned.action == "unchanged":
        yield from (plain(f"    {note}") for note in planned.notes)
        return
    rows = [(each.field, f"{each.old} -> {each.new}") for each in planned.changes]
    if planned.revision:
        rows.append(("Revision", planned.revision))
    if planned.jobs:
        rows.append(("Jobs", ", ".join(planned.jobs)))
    rows += [("Build", f"{target_name(each.target)}: {each.message}") for each in planned.builds]
    rows += [("Note", note) for note in planned.notes]
    yield from (Text("    ") + line for line in columns(rows))


def _pod(pod: PodMemory) -> list[str | None]:
    remarks = []
    if pod.estimated:
        remarks.append(f"{some(pod.estimated)} estimated from a model of the same base")
    if pod.unknown:
        remarks.append(f"without {some(pod.unknown)}: unknown until built")
    sizes = (format_size(each) if each else "0" for each in (pod.now, pod.after, pod.peak))
    budget = format_size(pod.budget) if pod.budget else None
    return [pod.pod, *sizes, budget, "; ".join(remarks)]


def _summary(plan: Plan) -> str:
    totals, parts = plan.totals, []
    if plan.objects:
        span = f"{totals.builds} to {totals.builds + totals.unknown_builds} builds"
        parts.append(span if totals.unknown_builds else counted(totals.builds, "build"))
        parts.append(counted(totals.cache_hits, "cache hit"))
    if plan.problems:
        parts.append(counted(len(plan.problems), "problem"))
    return f"Plan: {', '.join(parts)}."
