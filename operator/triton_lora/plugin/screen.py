"""Prints summaries: one adapter on one screen, many in a table, or one line for each change."""

from collections.abc import Sequence
from datetime import datetime

from rich.text import Text

from triton_lora.api.memory import format_size
from triton_lora.plugin.rollout_state import Verdict
from triton_lora.plugin.summary import AnalysisSummary, Figures, RevisionSummary, StepState, Summary
from triton_lora.plugin.text import Cell, columns, plain, section, short_digest, span, target_name

_COLOURS: dict[Verdict, str] = {
    "RolledOut": "green",
    "Progressing": "cyan",
    "Paused": "yellow",
    "Stalled": "red",
    "Pending": "yellow",
    "Deleting": "red",
}
_STEP_COLOURS: dict[StepState, str] = {
    "Passed": "green",
    "Current": "bold cyan",
    "Failed": "bold red",
    "Waiting": "dim",
}


def screen(summary: Summary, now: datetime, program: str, flags: str) -> list[Text]:
    """Shows one adapter. Suggested commands get `flags`, so that they go to the same cluster."""
    jobs = [(each.name, span(now - each.since)) for each in summary.jobs]
    builds = [(e.revision, target_name(e.target), e.state, _size(e.size)) for e in summary.builds]
    commands = [(f"{program} {each.command}{flags}", f"# {each.effect}") for each in summary.next]
    return [
        *_staleness([summary]),
        *columns(_facts(summary, now)),
        *section("Steps", columns(_steps(summary, now))),
        *(analysis_lines(summary.analysis) if summary.analysis else []),
        *section("Triton's metrics have each revision under this label", _metrics(summary)),
        *section("Jobs", columns(jobs, "NAME", "AGE")),
        *section("Builds", columns(builds, "REVISION", "TARGET", "STATE", "SIZE")),
        *section("Shared engines", _shared_engines(summary)),
        *section("Replicas", _replicas(summary)),
        *section("Notes", [plain(each) for each in summary.notes]),
        *section("Next", columns(commands)),
    ]


def listing(summaries: Sequence[Summary], with_namespace: bool) -> list[Text]:
    header = ("NAME", "BASE", "STATUS", "REASON", "STEP", "SERVING", "CANDIDATE", "PODS")
    rows: list[list[Cell]] = [
        [
            *(each.namespace, each.name, each.base_model),
            plain(each.state, _COLOURS[each.state]),
            *(each.reason, _step(each)),
            *(revision.id if revision else None for revision in (each.serving, each.candidate)),
            each.pods,
        ]
        for each in summaries
    ]
    if with_namespace:
        return [*columns(rows, "NAMESPACE", *header), *_staleness(summaries)]
    return [*columns([row[1:] for row in rows], *header), *_staleness(summaries)]


def headline(summary: Summary) -> str:
    parts = [f"step {step}"] if (step := _step(summary)) else []
    if summary.candidate and summary.replicas:
        switched = sum(each.revision == summary.candidate.id for each in summary.replicas)
        parts.append(f"{switched}/{len(summary.replicas)} replicas on {summary.candidate.id}")
    progress = f" [{', '.join(parts)}]" if parts else ""
    stale = f" Stale: {summary.stale}" if summary.stale else ""
    return f"{_state(summary)}{progress}: {summary.message}{stale}"


def _available(summary: Summary) -> Cell:
    if summary.stale:
        return plain("unknown", "red")
    return "yes" if summary.available else plain("no", "red")


def _staleness(summaries: Sequence[Summary]) -> list[Text]:
    causes = dict.fromkeys(each.stale for each in summaries if each.stale)
    return [plain(f"Stale: {each}", "bold red") for each in causes]


def _state(summary: Summary) -> str:
    return (
        summary.state if summary.reason == summary.state else f"{summary.state} ({summary.reason})"
    )


def _step(summary: Summary) -> str | None:
    """Returns the step as `2/3`. The final switch of all replicas is not counted."""
    states = [each.state for each in summary.steps[:-1]]
    at = next((i for i, each in enumerate(states) if each in ("Current", "Failed")), None)
    return None if at is None else f"{at + 1}/{len(states)}"


def _facts(summary: Summary, now: datetime) -> list[tuple[str, Cell]]:
    state = _state(summary) + (", suspended" if summary.suspended else "")
    facts: dict[str, Cell] = {
        "Name:": summary.name,
        "Namespace:": summary.namespace,
        "Status:": plain(state, f"bold {_COLOURS[summary.state]}"),
        "Message:": summary.message,
        "Available:": _available(summary),
        "Base:": summary.base_model + (f", on the pool {summary.pool}" if summary.pool else ""),
        "Mode:": None if summary.mode == "Merged" else summary.mode,
        "Source:": summary.source,
        "Stack:": ", ".join(summary.stack),
        "Serving:": _revision(summary.serving, now) or "nothing",
        "Candidate:": _revision(summary.candidate, None),
        "Service:": summary.service,
    }
    return [(label, value) for label, value in facts.items() if value]


def _revision(revision: RevisionSummary | None, now: datetime | None) -> str | None:
    if revision is None:
        return None
    age = f", for {span(now - revision.since)}" if now and revision.since else ""
    return f"{revision.id} from {revision.source} ({short_digest(revision.digest)}){age}"


def _steps(summary: Summary, now: datetime) -> list[list[Cell]]:
    return [
        [
            str(number) if number < len(summary.steps) else "",
            plain(step.state, _STEP_COLOURS[step.state]),
            step.description,
            span(now - step.since) if step.since else "",
        ]
        for number, step in enumerate(summary.steps, 1)
    ]


def analysis_lines(analysis: AnalysisSummary) -> list[Text]:
    def row(label: str, figures: Figures) -> list[Cell]:
        rate = f"{figures.error_rate:.2%}" if figures.requests else None
        has_answers = figures.requests > figures.failed
        latency = f"{figures.mean_milliseconds:.1f}ms" if has_answers else None
        return [label, str(figures.requests), rate, latency]

    limits = analysis.limits
    allowed: list[Cell] = [
        "limit",
        f">= {limits.min_requests}",
        f"<= old + {limits.max_error_rate_increase:.2%}",
        f"<= old x {limits.max_latency_ratio:g}",
    ]
    rows = [row("new", analysis.new), row("old", analysis.old), allowed]
    table = columns(rows, "", "REQUESTS", "ERRORS", "MEAN LATENCY")
    return section(f"Analysis of step {analysis.step}", table)


def _metrics(summary: Summary) -> list[Text]:
    revisions = {"serving": summary.serving, "candidate": summary.candidate}
    return columns(
        (role, f'model="{model}"')
        for role, revision in revisions.items()
        for model in (revision.models if revision else ())
    )


def _shared_engines(summary: Summary) -> list[Text]:
    """Lists the engines, whose memory counts in each pod's total and in no adapter's own."""
    rows = [
        (
            each.revision,
            each.engine.model,
            _size(each.engine.memory),
            str(each.task_id or ""),
        )
        for each in summary.builds
        if each.engine and each.is_shared
    ]
    return columns(rows, "REVISION", "ENGINE", "MEMORY", "TASK ID")


def _replicas(summary: Summary) -> list[Text]:
    rows = [
        [
            each.pod,
            each.state,
            each.revision and each.revision + (" (canary)" if each.canary else ""),
            "yes" if each.routed else "no",
            *map(_size, (each.memory, each.peak_memory, each.pod_memory, each.budget)),
        ]
        for each in summary.replicas
    ]
    return columns(
        rows, "POD", "STATE", "REVISION", "ROUTED", "MEMORY", "PEAK", "POD TOTAL", "BUDGET"
    )


def _size(size: int | None) -> str | None:
    return format_size(size) if size else None
