"""The revisions that have served, and the log of rollouts. Both are bounded."""

from collections.abc import Sequence, Set
from datetime import datetime
from typing import NamedTuple, Self

from triton_lora.api.adapter import AdapterStatus, Revision
from triton_lora.api.recipe import MergeOptions, Stacked
from triton_lora.api.rollout import Rollout

HISTORY_KEPT = 10
ROLLOUTS_KEPT = 20
_MESSAGE_KEPT = 300


class Served(NamedTuple):
    id: str
    adapter: tuple[str, MergeOptions, list[Stacked] | None]
    """What stays the same when only the base is edited."""

    @classmethod
    def of(cls, revision: Revision) -> Self:
        recipe = revision.recipe
        return cls(revision.id, (revision.first_digest, recipe.options, recipe.stack))


def undone_after(new: Served, served: Sequence[Served], undone: Set[str]) -> set[str]:
    """Returns the ids that are undone once `new` has taken over. `served` has the newest first.

    Going back undoes all that has served since. That holds even if an edit of the base has given
    the earlier adapter a new id.
    """
    standing = [each for each in served if each.id not in undone]
    alike = (each for each in standing if each.adapter == new.adapter)
    earlier = new if new in standing else next(alike, None)
    since = standing[: standing.index(earlier)] if earlier else []
    return {*undone, *(each.id for each in since)} - {new.id}


def make_current(status: AdapterStatus, now: datetime) -> AdapterStatus:
    candidate, current = status.candidate, status.current
    assert candidate
    since = current.serving_since if current and current.id == candidate.id else now
    older = (e for e in status.history if (e.id, e.request) != (candidate.id, candidate.request))
    history = [candidate.replace(serving_since=since), *older][:HISTORY_KEPT]
    undone = undone_after(
        Served.of(candidate),
        [Served.of(each) for each in status.history],
        {each.id for each in status.history if each.undone},
    )
    history = [each.replace(undone=each.id in undone) for each in history]
    return status.replace(candidate=None, progress=None, history=history)


def log_rollouts(status: AdapterStatus, now: datetime) -> AdapterStatus:
    """Closes the entry of a rollout that has ended, and opens one for a rollout that has begun."""
    log, candidate, progress = list(status.rollouts), status.under_way, status.progress
    if log and log[0].outcome == "Progressing":
        if candidate and candidate.id == log[0].revision:
            return status
        log[0] = _ended(log[0], status, now)
    if candidate:
        entry = Rollout(
            revision=candidate.id,
            source=candidate.source,
            digest=candidate.recipe.adapter,
            rollback=status.is_going_back and candidate.id != status.serving,
            started_at=now,
        )
        log.insert(0, entry)
    # A failed rollout keeps its progress, to show the step that it failed at.
    progress = progress if status.candidate and not candidate else None
    return status.replace(rollouts=log[:ROLLOUTS_KEPT], progress=progress)


def _ended(entry: Rollout, status: AdapterStatus, now: datetime) -> Rollout:
    if (failure := status.failure) and status.candidate and status.candidate.id == entry.revision:
        return entry.replace(
            ended_at=now,
            outcome="Aborted" if failure.reason == "Aborted" else "Failed",
            reason=failure.reason,
            message=failure.message[:_MESSAGE_KEPT],
        )
    has_taken_over = status.current and status.current.id == entry.revision
    return entry.replace(ended_at=now, outcome="Succeeded" if has_taken_over else "Superseded")
