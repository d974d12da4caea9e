"""Applies promote, abort and retry annotations. Status records each, so it acts once."""

from dataclasses import dataclass
from typing import Literal

from triton_lora.api.adapter import AdapterStatus, LoraAdapter
from triton_lora.api.commands import (
    COMMANDS,
    Acknowledged,
    Command,
    annotation_of,
    is_full_promotion,
    revision_named_by,
)
from triton_lora.decide.revision.migration import completed
from triton_lora.decide.revision.rejections import lift_rejections, reject
from triton_lora.identity.keys import short_fingerprint

Promotion = Literal["step", "full"]

VALUE_KEPT = 200


@dataclass(frozen=True)
class Commands:
    status: AdapterStatus
    promotion: Promotion | None
    ignored: tuple[str, ...]
    """A message for each command that does not apply."""


def apply_commands(adapter: LoraAdapter) -> Commands:
    status, before, annotations = (
        completed(adapter.status),
        adapter.status.acknowledged,
        adapter.metadata.annotations,
    )
    values = {each: annotations.get(annotation_of(each), "")[:VALUE_KEPT] for each in COMMANDS}
    given, ignored = dict[Command, str](), []
    for command, value in values.items():
        if not value or value == getattr(before, command):
            continue
        if objection := objection_to(adapter, command, value):
            ignored.append(f"{command}={value} does nothing: {objection}.")
        else:
            given[command] = value

    # An autoscaler or a GitOps sync changes these, and neither may bring a failed revision back.
    edited = adapter.spec.replace(replicas=None, suspend=None, deletion_policy="Delete")
    spec = short_fingerprint(edited)
    acknowledged = Acknowledged(
        promote=values["promote"] or None,
        abort=values["abort"] or None,
        retry=values["retry"] or None,
        spec=spec,
        edits=before.edits + (spec != before.spec or "retry" in given),
    )
    status = status.replace(acknowledged=acknowledged)
    if "retry" in given:
        status = lift_rejections(status, revision_named_by(given["retry"]))
    if "abort" in given:
        status = reject(status, "Aborted", "The rollout was aborted.")
    promotion: Promotion | None = None
    if "promote" in given:
        promotion = "full" if is_full_promotion(given["promote"]) else "step"
    return Commands(status, promotion, tuple(ignored))


def objection_to(adapter: LoraAdapter, command: Command, value: str) -> str | None:
    status, named = adapter.status, revision_named_by(value)
    if command == "retry":
        # A source that was refused has no revision to name.
        wanted = status.candidate or (None if status.failure else status.current)
        is_rejected = any(each.revision == named for each in status.rejections)
        is_meant = named is None or is_rejected or (wanted and wanted.id == named)
        return None if is_meant else f"the spec does not ask for revision {named}"
    if status.under_way is None:
        return "no rollout is under way"
    if named != status.under_way.id:
        return f"the revision under way is {status.under_way.id}"
    if command == "abort":
        return None
    if adapter.spec.suspend:
        return "the adapter is suspended"
    step = status.progress and status.progress.step
    is_waiting = step and step.replicas is None
    return None if is_waiting or is_full_promotion(value) else "no pause or analysis is under way"
