"""After an upgrade that corrects a rule, what serves is inspected again.

If that leads to another recipe, it is rolled out like any update. Otherwise nothing moves.
"""

from triton_lora.api.adapter import AdapterStatus, Rejection, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.identity.definitions import INSPECTION_RULES
from triton_lora.identity.jobs import InspectStep, JobResult


def is_outdated(inspected: Revision | Rejection) -> bool:
    return (inspected.rules or 1) < INSPECTION_RULES


def is_correction_due(status: AdapterStatus) -> bool:
    current = status.current
    return current is not None and is_outdated(current) and not (status.candidate or status.failure)


def corrects(new: Revision, old: Revision, base: BaseModel | None) -> bool:
    """Whether only the operator's rules differ between the two."""

    def asked(revision: Revision) -> tuple[object, ...]:
        recipe = revision.recipe
        adapters = revision.first_digest, recipe.options, recipe.stack, recipe.scale_per_request
        return adapters, recipe.engine, revision.serving

    bases = (old.recipe.base, new.recipe.base)
    completions = [(e.completed_from, e.digest) for e in base.status.snapshots] if base else []
    has_same_base = bases[0] == bases[1] or bases in completions
    is_upgraded = (old.rules or 1) < (new.rules or 1)
    return is_upgraded and has_same_base and old.samples == new.samples and asked(old) == asked(new)


def correction_step(step: InspectStep, current: Revision) -> InspectStep:
    """Restricts the inspection to the revision's stored files, so no new bytes come in."""
    has_samples = current.samples is not None or None
    pairs = zip(step.stack or (), current.recipe.stack or (), strict=True)
    step = step.replace(stack=[e.replace(pinned=known.adapter) for e, known in pairs] or None)
    return step.replace(samples=None, keeps_samples=has_samples, pinned=current.recipe.adapter)


def with_completion(step: InspectStep, status: AdapterStatus) -> InspectStep:
    """Asks the Job to look for files that an earlier release left out of the pinned ones."""
    # More files give a rejected adapter another digest, which must not let it back in.
    rejected = [e.adapter_digest for e in status.rejections if e.adapter_digest and is_outdated(e)]
    step = step.replace(rejected=rejected or None)
    found = [each for each in status.history if each.recipe.adapter == step.pinned]
    if found and found[0] is status.current and is_outdated(found[0]):
        # Keep the task: detecting another one today would take outputs away from clients.
        step = step.replace(task=step.task or found[0].recipe.fit.task)
    if not (found and all(map(is_outdated, found))):
        return step
    source = step.fetch.source.at(found[0].resolved)
    return step.replace(completion=step.fetch.replace(source=source))


def as_inspected(
    revision: Revision, step: InspectStep, result: JobResult, status: AdapterStatus
) -> Revision:
    """Records what this Job, and earlier ones, found out about the revision's files."""
    known = [each for each in status.revisions if each.recipe.adapter == result.digest]
    earlier = (result.completed_from, *(each.completed_from for each in known))
    is_looked_at = step.pinned is None or step.completion
    # Stored files that no Job has compared with their source may be incomplete.
    is_whole = is_looked_at or not all(map(is_outdated, known))
    was_unconfirmed = any(each.unconfirmed for each in known) or None
    return revision.replace(
        rules=INSPECTION_RULES if is_whole else None,
        completed_from=next(filter(None, earlier), None),
        unconfirmed=result.unconfirmed if is_looked_at else was_unconfirmed,
        notes=result.notes,
    )


def check_sources_again(history: list[Revision]) -> list[Revision]:
    """Marks revisions whose source was unreadable, so that a retry or an edit checks again."""
    return [e.replace(rules=None) if e.unconfirmed else e for e in history]
