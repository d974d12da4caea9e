"""Which items of a store are unused, since when, and which may go now."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from triton_lora.identity.keys import fingerprint, model_digest
from triton_lora.identity.layout import upload_of
from triton_lora.identity.names import adapter_of, revision_model
from triton_lora.store.gc.inventory import Inventory, Item, ItemKind
from triton_lora.store.gc.keep import Keep

# What refers to something goes before it, so that no crash leaves a record without its files.
_ORDER: tuple[ItemKind, ...] = (
    "models",
    "artifacts",
    "exports",
    "samples",
    "adapters",
    "bases",
    "timing",
    "logs",
)


@dataclass(frozen=True)
class Garbage:
    item: Item
    since: datetime | None
    """When it was first seen unused. None while that is in doubt."""
    due_at: datetime | None
    held: str | None = None
    """Why it stays even when its time has come."""

    def is_due(self, now: datetime) -> bool:
        return not self.held and self.due_at is not None and self.due_at <= now


def find_garbage(
    inventory: Inventory,
    keep: Keep,
    marks: Mapping[str, datetime],
    grace: timedelta,
    now: datetime,
) -> list[Garbage]:
    """In the order of removal. `marks` says since when items were known to be unused."""
    used, doubts = used_items(inventory, keep), dict(keep.doubts)
    if inventory.has_newer_artifacts:
        doubts["exports"] = "An artifact of a later release may refer to it."

    def judged(item: Item) -> Garbage:
        doubt, mark = doubts.get(item.kind), marks.get(item.id)
        # A doubt leaves a mark standing, or a source that is followed would renew it for ever.
        if mark is None and doubt:
            return Garbage(item, None, None, doubt)
        # A mark from before the item was written is that of an earlier one in its place.
        since = max(mark, min(item.written, now).replace(microsecond=0)) if mark else now
        return Garbage(item, since, since + grace, doubt)

    found = [judged(item) for item in inventory.items if item.id not in used]
    # An artifact that stays can be taken up again, and must then be whole.
    staying = _referred_to(each.item for each in found if not each.is_due(now))
    held = "An artifact that is still in its grace period refers to it."
    found = [replace(e, held=e.held or held) if e.item.id in staying else e for e in found]
    return sorted(found, key=lambda each: (_ORDER.index(each.item.kind), each.item.id))


def marks_of(garbage: Iterable[Garbage]) -> dict[str, datetime]:
    return {each.item.id: each.since for each in garbage if each.since}


def next_due(garbage: Iterable[Garbage], now: datetime) -> datetime | None:
    return min((e.due_at for e in garbage if e.due_at and e.due_at > now), default=None)


def used_items(inventory: Inventory, keep: Keep) -> set[str]:
    whole = {(item.kind, item.name): item for item in inventory.items if item.record}

    def is_used(item: Item) -> bool:
        name = (item.kind, item.name)
        if item.kind == "models":
            # Once the folder is whole, no copy into it is under way.
            leftover = item.multipart and name in whole
            return not leftover and (name in keep.names or _is_coming(item, keep, whole))
        if item.artifact:
            return fingerprint(item.artifact.recipe) in keep.recipes
        is_loose = (item.upload or item.multipart) and not item.record
        return name in (keep.writing if is_loose else keep.names)

    used = [item for item in inventory.items if is_used(item)]
    return {item.id for item in used} | _referred_to(used)


def _is_coming(model: Item, keep: Keep, whole: Mapping[tuple[ItemKind, str], Item]) -> bool:
    """A load starts before status names the model."""
    copy, adapter = model.copy, adapter_of(model.name)
    artifact = whole.get(("artifacts", copy.artifact)) if copy else None
    if copy is None or artifact is None or artifact.upload != copy.upload:
        return False
    return any(
        revision_model(adapter, model_digest(id, copy.artifact, copy.upload)) == model.name
        for id in keep.revisions.get(adapter, ())
    )


def _referred_to(items: Iterable[Item]) -> set[str]:
    """The uploads of others in which these items' files lie."""
    folders = set()
    for item in items:
        files = item.artifact.files.values() if item.artifact else ()
        folders |= {upload_of(file.key) for file in files} - {item.id}
    return folders
