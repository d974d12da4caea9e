"""Stories, for people: one adapter on one screen, many in a table, or one line for each change."""

from collections.abc import Sequence
from datetime import datetime

from rich.text import Text

from triton_lora.api.memory import format_size
from triton_lora.plugin.standing import Verdict
from triton_lora.plugin.story import AnalysisSummary, Figures, RevisionSummary, StepState, Story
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


def screen(story: Story, now: datetime, program: str, flags: str) -> list[Text]:
    """A suggested command gets `flags`, so that it goes to the same cluster."""
    jobs = [(each.name, span(now - each.since)) for each in story.jobs]
    builds = [(e.revision, target_name(e.target), e.state, _size(e.size)) for e in story.builds]
    commands = [(f"{program} {each.command}{flags}", f"# {each.effect}") for each in story.next]
    return [
        *columns(_facts(story, now)),
        *section("Steps", columns(_steps(story, now))),
        *section("Analysis", _analysis(story.analysis) if story.analysis else []),
        *section("Jobs", _table(jobs, "NAME", "AGE")),
        *section("Builds", _table(builds, "REVISION", "TARGET", "STATE", "SIZE")),
        *section("Shared engines", _shared_engines(story)),
        *section("Replicas", _replicas(story)),
        *section("Notes", [plain(each) for each in story.notes]),
        *section("Next", columns(commands)),
    ]


def listing(stories: Sequence[Story], with_namespace: bool) -> list[Text]:
    header = (
        "NAMESPACE",
        "NAME",
        "BASE",
        "STATUS",
        "REASON",
        "STEP",
        "SERVING",
        "CANDIDATE",
        "PODS",
    )
    rows: list[list[Cell]] = [
        [
            *(each.namespace, each.name, each.base_model),
            plain(each.state, _COLOURS[each.state]),
            *(each.reason, _step(each)),
            *(revision.id if revision else None for revision in (each.serving, each.candidate)),
            each.pods,
        ]
        for each in stories
    ]
    start = 0 if with_namespace else 1
    return columns([row[start:] for row in rows], header[start:])


def headline(story: Story) -> str:
    parts = [f"step {step}"] if (step := _step(story)) else []
    if story.candidate and story.replicas:
        switched = sum(each.revision == story.candidate.id for each in story.replicas)
        parts.append(f"{switched}/{len(story.replicas)} replicas on {story.candidate.id}")
    progress = f" [{', '.join(parts)}]" if parts else ""
    return f"{_state(story)}{progress}: {story.message}"


def _state(story: Story) -> str:
    return story.state if story.reason == story.state else f"{story.state} ({story.reason})"


def _step(story: Story) -> str | None:
    """The switch of all replicas at the end is none of the spec's steps."""
    states = [each.state for each in story.steps[:-1]]
    at = next((i for i, each in enumerate(states) if each in ("Current", "Failed")), None)
    return None if at is None else f"{at + 1}/{len(states)}"


def _facts(story: Story, now: datetime) -> list[tuple[str, Cell]]:
    state = _state(story) + (", suspended" if story.suspended else "")
    facts: dict[str, Cell] = {
        "Name:": story.name,
        "Namespace:": story.namespace,
        "Status:": plain(state, f"bold {_COLOURS[story.state]}"),
        "Message:": story.message,
        "Available:": "yes" if story.available else plain("no", "red"),
        "Base:": story.base_model + (f", on the pool {story.pool}" if story.pool else ""),
        "Mode:": None if story.mode == "Merged" else story.mode,
        "Source:": story.source,
        "Serving:": _revision(story.serving, now) or "nothing",
        "Candidate:": _revision(story.candidate, None),
        "Service:": story.service,
    }
    return [(label, value) for label, value in facts.items() if value]


def _revision(revision: RevisionSummary | None, now: datetime | None) -> str | None:
    if revision is None:
        return None
    age = f", for {span(now - revision.since)}" if now and revision.since else ""
    return f"{revision.id} from {revision.source} ({short_digest(revision.digest)}){age}"


def _steps(story: Story, now: datetime) -> list[list[Cell]]:
    return [
        [
            str(number) if number < len(story.steps) else "",
            plain(step.state, _STEP_COLOURS[step.state]),
            step.description,
            span(now - step.since) if step.since else "",
        ]
        for number, step in enumerate(story.steps, 1)
    ]


def _analysis(analysis: AnalysisSummary) -> list[Text]:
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
    return _table(rows, "", "REQUESTS", "ERRORS", "MEAN LATENCY")


def _shared_engines(story: Story) -> list[Text]:
    """Their memory is in each pod's total, and in no adapter's own."""
    rows = [
        (each.revision, each.engine.model, _size(each.engine.memory), str(each.task_id))
        for each in story.builds
        if each.engine and each.task_id is not None
    ]
    return _table(rows, "REVISION", "ENGINE", "MEMORY", "TASK ID")


def _replicas(story: Story) -> list[Text]:
    rows = [
        [
            each.pod,
            each.state,
            each.revision and each.revision + (" (canary)" if each.canary else ""),
            "yes" if each.routed else "no",
            *map(_size, (each.memory, each.peak_memory, each.pod_memory, each.budget)),
        ]
        for each in story.replicas
    ]
    return _table(
        rows, "POD", "STATE", "REVISION", "ROUTED", "MEMORY", "PEAK", "POD TOTAL", "BUDGET"
    )


def _table(rows: Sequence[Sequence[Cell]], *header: str) -> list[Text]:
    return columns(rows, header) if rows else []


def _size(size: int | None) -> str | None:
    return format_size(size) if size else None
