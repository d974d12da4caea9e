"""Which items of a store are unused, since when, and which may go now."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import get_args

from triton_lora.identity.keys import fingerprint, model_digest
from triton_lora.identity.layout import upload_of
from triton_lora.identity.names import adapter_of, revision_model
from triton_lora.store.gc.inventory import Inventory, Item, ItemKind
from triton_lora.store.gc.keep import Keep

_ORDER = get_args(ItemKind)


@dataclass(frozen=True)
class Garbage:
    item: Item
    since: datetime | None
    """When it was first seen unused. None if it has been on hold all along."""
    due_at: datetime | None
    held: str | None = None
    """Why it stays even after its grace period."""

    def is_due(self, now: datetime) -> bool:
        return not self.held and self.due_at is not None and self.due_at <= now


def find_garbage(
    inventory: Inventory, keep: Keep, marks: Mapping[str, datetime], grace: timedelta, now: datetime
) -> list[Garbage]:
    """Returns the unused items in the order of removal. `marks` says since when each is unused."""
    used, holds = used_items(inventory, keep), dict(keep.holds)
    if inventory.has_newer_artifacts:
        holds["exports"] = "An artifact of a later release may refer to it."

    def judged(item: Item) -> Garbage:
        hold, mark = holds.get(item.kind), marks.get(item.id)
        # A hold keeps an existing mark, or the Jobs of a followed source would reset it for ever.
        if mark is None and hold:
            return Garbage(item, None, None, hold)
        # A mark that is older than the item belongs to an earlier item at the same path.
        since = max(mark, min(item.written, now).replace(microsecond=0)) if mark else now
        return Garbage(item, since, since + grace, hold)

    found = [judged(item) for item in inventory.items if item.id not in used]
    # An artifact that stays can be used again, so the files that it refers to stay too.
    staying = _referred_to(each.item for each in found if not each.is_due(now))
    held = "An artifact that is still in its grace period refers to it."
    found = [replace(e, held=e.held or held) if e.item.id in staying else e for e in found]
    return sorted(found, key=lambda each: (_ORDER.index(each.item.kind), each.item.id))


def marks_of(garbage: Iterable[Garbage]) -> dict[str, datetime]:
    return {each.item.id: each.since for each in garbage if each.since}


def next_due(garbage: Iterable[Garbage], now: datetime) -> datetime | None:
    return min((e.due_at for e in garbage if e.due_at and e.due_at > now), default=None)


def used_items(inventory: Inventory, keep: Keep) -> set[str]:
    complete = {(item.kind, item.name): item for item in inventory.items if item.record}

    def is_used(item: Item) -> bool:
        name = (item.kind, item.name)
        if item.kind == "models":
            # Once the folder is complete, no copy into it is under way.
            leftover = item.multipart and name in complete
            return not leftover and (name in keep.names or _is_being_loaded(item, keep, complete))
        if item.artifact:
            return fingerprint(item.artifact.recipe) in keep.recipes
        is_loose = (item.upload or item.multipart) and not item.record
        return name in (keep.writing if is_loose else keep.names)

    used = [item for item in inventory.items if is_used(item)]
    return {item.id for item in used} | _referred_to(used)


def _is_being_loaded(
    model: Item, keep: Keep, complete: Mapping[tuple[ItemKind, str], Item]
) -> bool:
    """Returns whether a kept revision would use this model. A load starts before status says so."""
    copy, adapter = model.copy, adapter_of(model.name)
    artifact = complete.get(("artifacts", copy.artifact)) if copy else None
    if copy is None or artifact is None or artifact.upload != copy.upload:
        return False
    if artifact.artifact and artifact.artifact.recipe.takes_factors:
        return fingerprint(artifact.artifact.recipe) in keep.recipes
    return any(
        revision_model(adapter, model_digest(id, copy.artifact, copy.upload)) == model.name
        for id in keep.revisions.get(adapter, ())
    )


def _referred_to(items: Iterable[Item]) -> set[str]:
    """Returns the other uploads that hold files of these items."""
    folders = set()
    for item in items:
        files = item.artifact.files.values() if item.artifact else ()
        folders |= {upload_of(file.key) for file in files} - {item.id}
    return folders
