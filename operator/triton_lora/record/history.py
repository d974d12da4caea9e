"""The part of a resource's status that nothing else can tell, and how a new object gets it back.

Without it, the spec would count as a first revision: it would be fetched anew, and go to every
replica at once even if it had been aborted.
"""

from datetime import datetime

from triton_lora.api.adapter import AdapterStatus, LoraAdapter
from triton_lora.api.base_model import BaseModel, Snapshot
from triton_lora.api.sources import hide_query
from triton_lora.decide.revision.rejections import with_rejections
from triton_lora.identity.manifests import Record, Retention


class AdapterHistory(Record):
    uid: str
    status: AdapterStatus
    unloaded: bool | None = None
    """The adapter was deleted under `Retain`, so its name has no clients any more."""


class BaseHistory(Record):
    snapshots: list[Snapshot]


def is_blank(status: AdapterStatus) -> bool:
    return not (status.revisions or status.rejections or status.failure)


def history_of(adapter: LoraAdapter, status: AdapterStatus) -> AdapterHistory | None:
    if not (status.revisions or status.rejections):
        return None
    progress = status.progress
    return AdapterHistory(
        uid=adapter.metadata.uid,
        status=AdapterStatus(
            acknowledged=status.acknowledged,
            failure=status.failure,
            rejection=status.rejection,
            earlier_rejections=status.earlier_rejections,
            candidate=status.candidate,
            # The step begins again, since the time without a status must not pass it or fail it.
            progress=progress and progress.replace(since=None, measurement=None),
            history=status.history,
            rollouts=status.rollouts,
        ),
    )


def history_in(retention: Retention) -> AdapterHistory:
    """Returns the history of an adapter that was deleted before histories were kept."""
    served = [each for each in retention.revisions if each.serving_since]
    served.sort(key=lambda each: each.serving_since or datetime.min, reverse=True)
    return AdapterHistory(uid=retention.uid, status=AdapterStatus(history=served), unloaded=True)


def recovered(
    adapter: LoraAdapter, found: AdapterHistory, is_in_use: bool, now: datetime
) -> AdapterStatus:
    """Returns the adapter's status with what it has lost.

    `is_in_use`: what served last has clients still. If not, it may have been deleted unrecorded.
    """
    status, earlier = adapter.status, found.status
    if not is_blank(status):
        if found.uid == adapter.metadata.uid:
            return status
        # A backup has brought its own status, which knows nothing of a later abort.
        later = (each for each in earlier.rejections if each not in status.rejections)
        return with_rejections(status, [*later, *status.rejections])
    kept = _as_far_as_asked(adapter, earlier) if found.unloaded or not is_in_use else earlier
    if kept is None:
        # With the commands that were acted on, or an old retry would lift the rejections.
        stopped = status.replace(acknowledged=earlier.acknowledged)
        return with_rejections(stopped, earlier.rejections) if earlier.rejections else status
    return kept.replace(conditions=status.conditions, resolved_at=now)


def _as_far_as_asked(adapter: LoraAdapter, earlier: AdapterStatus) -> AdapterStatus | None:
    """Keeps a deleted revision from serving again for a spec that has nothing to do with it."""
    uri, base = hide_query(adapter.spec.source.uri), adapter.spec.base_model
    if any(each.origin and each.origin.base_model != base for each in earlier.revisions[:1]):
        return None
    stopped = [each.adapter_source for each in earlier.rejections]
    if uri in stopped or any(e and e.source == uri for e in (earlier.candidate, earlier.current)):
        return earlier
    for index, revision in enumerate(earlier.history):
        if revision.source == uri:
            history = [revision.replace(undone=False), *earlier.history[index + 1 :]]
            return earlier.replace(history=history, candidate=None, progress=None, failure=None)
    return None


def uses(history: AdapterHistory, base: BaseModel, found: BaseHistory) -> bool:
    """Whether an adapter depends on the base's pins. If none does, a new base starts afresh."""
    digests = {each.digest for each in found.snapshots}
    return any(
        each.recipe.base in digests and (each.origin is None or each.origin.base_model == base.name)
        for each in history.status.revisions
    )


def recovered_snapshots(found: BaseHistory) -> list[Snapshot]:
    """Without their request, they are looked up in the store before they count."""
    return [each.replace(request="") for each in found.snapshots]
