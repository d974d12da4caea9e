"""Prints a plan for a terminal, or as Markdown for a pull request."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from triton_lora.api.memory import format_size
from triton_lora.decide.prediction.namespace import PodMemory
from triton_lora.decide.state import some
from triton_lora.plugin.plan.proposal import subject_of
from triton_lora.plugin.plan.report import Action, Plan, PlannedObject
from triton_lora.plugin.text import columns, counted, escaped, plain, section, target_name

_MARKS: dict[Action, tuple[str, str]] = {
    "create": ("+", "green"),
    "update": ("~", "yellow"),
    "affected": ("~", "yellow"),
    "unchanged": ("=", "dim"),
}
_MEMORY_HEADER = ("POD", "NOW", "AFTER", "PEAK", "BUDGET", "")


def plan_lines(plan: Plan) -> list[Text]:
    lines = []
    for each in plan.objects:
        mark, style = _MARKS[each.action]
        lines.append(plain(f"{mark} {_title(each)}", style))
        lines += [Text("    ") + line for line in columns(_rows(each))]
    for title, rows in _memory(plan):
        lines += section(title, columns(rows, *_MEMORY_HEADER))
    lines += section("Notes", [plain(each) for each in plan.notes])
    lines += section("Problems", [plain(each, "red") for each in _problems(plan)])
    lines += [Text(), plain(_summary(plan), "bold")]
    return lines if plan.objects else lines[1:]


def plan_markdown(plan: Plan) -> str:
    """Puts the verdict and the problems first, which is what a reviewer looks for."""
    blocks = [f"### {_summary(plan)}", *_list("Problems", _problems(plan))]
    for each in plan.objects:
        blocks += [f"**{escaped(_title(each))}**", *_table(("", ""), _rows(each))]
    for title, rows in _memory(plan):
        blocks += [f"**{escaped(title)}**", *_table(_MEMORY_HEADER, rows)]
    return "\n\n".join(blocks + _list("Notes", plan.notes))


def _list(title: str, items: Sequence[str]) -> list[str]:
    return [f"**{title}**", "\n".join(f"- {escaped(each)}" for each in items)] if items else []


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = (header, ["---"] * len(header), *(map(escaped, row) for row in rows))
    return ["\n".join(f"| {' | '.join(cells)} |" for cells in lines)] if rows else []


def _title(planned: PlannedObject) -> str:
    return f"{subject_of(planned.kind, planned.namespace, planned.name)} ({planned.action})"


def _rows(planned: PlannedObject) -> list[tuple[str, str]]:
    rows = [(each.field, f"{each.old} -> {each.new}") for each in planned.changes]
    if planned.revision and planned.action != "unchanged":
        rows.append(("Revision", planned.revision))
    if planned.jobs:
        rows.append(("Jobs", ", ".join(planned.jobs)))
    rows += [("Build", f"{target_name(each.target)}: {each.message}") for each in planned.builds]
    return rows + [("Note", note) for note in planned.notes]


def _memory(plan: Plan) -> Iterator[tuple[str, list[list[str]]]]:
    for pool in dict.fromkeys((each.namespace, each.pool) for each in plan.memory):
        rows = [_pod(each) for each in plan.memory if (each.namespace, each.pool) == pool]
        yield f"Memory of {subject_of('TritonPool', *pool)}", rows


def _pod(pod: PodMemory) -> list[str]:
    remarks = []
    if pod.estimated:
        remarks.append(f"{some(pod.estimated)} estimated from a model of the same base")
    if pod.unknown:
        remarks.append(f"the new size of {some(pod.unknown)} is unknown until built")
    sizes = (format_size(each) if each else "0" for each in (pod.now, pod.after, pod.peak))
    return [pod.pod, *sizes, format_size(pod.budget) if pod.budget else "-", "; ".join(remarks)]


def _problems(plan: Plan) -> list[str]:
    return [f"{each.subject}: {each.reason}: {each.message}" for each in plan.problems]


def _summary(plan: Plan) -> str:
    totals, parts = plan.totals, []
    if plan.objects:
        span = f"{totals.builds} to {totals.builds + totals.unknown_builds} builds"
        parts.append(span if totals.unknown_builds else counted(totals.builds, "build"))
        parts.append(counted(totals.cache_hits, "cache hit"))
    if plan.problems:
        parts.append(counted(len(plan.problems), "problem"))
    return f"Plan: {', '.join(parts)}."
