"""An adapter's rollouts, and which of their revisions it can still go back to."""

from datetime import datetime

from rich.text import Text

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.model import Model, Time
from triton_lora.api.rollout import RolloutOutcome
from triton_lora.decide.revision.migration import completed
from triton_lora.plugin.text import Cell, columns, plain, public_address, short_digest, span

_COLOURS = {"Succeeded": "green", "Progressing": "cyan", "Failed": "red", "Aborted": "red"}


class Entry(Model):
    revision: str
    source: str
    digest: str
    outcome: RolloutOutcome = "Succeeded"
    rollback: bool = False
    started_at: Time | None = None
    ended_at: Time | None = None
    reason: str | None = None
    message: str | None = None
    serving: bool = False
    restorable: bool = False
    undone: bool = False


def entries_of(adapter: LoraAdapter) -> list[Entry]:
    """Lists the rollouts, newest first, and then kept revisions that the log has dropped."""
    status = completed(adapter.status)
    entries = [Entry(**dict(rollout)) for rollout in status.rollouts]
    logged = {each.revision for each in entries if each.outcome == "Succeeded"}
    entries += [
        Entry(revision=e.id, source=e.source, digest=e.recipe.adapter, ended_at=e.serving_since)
        for e in status.history
        if e.id not in logged
    ]
    kept = {each.id for each in status.history}
    undone = {each.id for each in status.history if each.undone}
    successes = (each for each in entries if each.outcome == "Succeeded")
    current = next((each for each in successes if each.revision == status.serving), None)
    return [
        each.replace(
            source=public_address(each.source),
            serving=each is current,
            restorable=each.revision in kept,
            undone=each.outcome == "Succeeded" and each.revision in undone,
        )
        for each in entries
    ]


def history_lines(entries: list[Entry], now: datetime) -> list[Text]:
    header = ("REVISION", "OUTCOME", "STARTED", "TOOK", "DIGEST", "SOURCE", "NOTE")
    return columns([_row(each, now) for each in entries], *header)


def _row(entry: Entry, now: datetime) -> list[Cell]:
    start = entry.started_at
    notes = (
        "serving" if entry.serving else None,
        "rollback" if entry.rollback else None,
        "undone" if entry.undone else None,
        "no longer kept" if entry.outcome == "Succeeded" and not entry.restorable else None,
        entry.reason if entry.reason != entry.outcome else None,
    )
    return [
        plain(entry.revision, "bold" if entry.serving else ""),
        plain(entry.outcome, _COLOURS.get(entry.outcome, "")),
        f"{start:%Y-%m-%dT%H:%M:%SZ}" if start else None,
        span((entry.ended_at or now) - start) if start else None,
        short_digest(entry.digest),
        entry.source,
        ", ".join(filter(None, notes)),
    ]
