"""Points an adapter's spec back at an earlier revision."""

from dataclasses import dataclass

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.model import API_VERSION, Json
from triton_lora.clients.kube import Conflict
from triton_lora.errors import Refusal
from triton_lora.plugin.cluster import Cluster, parsed
from triton_lora.plugin.gitops import Owner, authored_metadata, gitops_owner
from triton_lora.plugin.surroundings import if_allowed
from triton_lora.plugin.way_back import (
    base_differences,
    changes,
    origin_of,
    revision_to_restore,
    way_back,
)

_TRIES = 5


@dataclass(frozen=True)
class Undo:
    revision: str
    is_exact: bool
    """False where the BaseModel has changed too, so that the result is a new revision."""
    changes: list[tuple[str, str, str]]
    notes: list[str]
    owner: Owner | None
    manifest: Json


async def undo(cluster: Cluster, name: str, to: str | None, keep_base: bool, dry_run: bool) -> Undo:
    generation = None
    for _ in range(_TRIES):
        found = await cluster.get_json(LoraAdapter, name)
        adapter = parsed(LoraAdapter, found)
        if generation not in (None, adapter.metadata.generation):
            break
        result, patch = await _prepare(cluster, found, adapter, to, keep_base)
        try:
            if patch and not dry_run:
                await cluster.patch(adapter, {"spec": patch})
            return result
        except Conflict:
            # Mostly the status has moved. The goal must not move with it.
            generation, to = adapter.metadata.generation, result.revision
    raise Refusal("Conflict", f"{name} was changed in the meantime: look at it, and try again.")


async def _prepare(
    cluster: Cluster, found: Json, adapter: LoraAdapter, to: str | None, keep_base: bool
) -> tuple[Undo, Json]:
    revision = revision_to_restore(adapter, to)
    base_name = origin_of(adapter, revision).base_model
    base = await if_allowed(cluster.find(BaseModel, base_name))
    differences = base_differences(revision, base) if base else []
    way = way_back(adapter, revision, bool(differences))
    before, after = adapter.spec.to_json(), way.spec.to_json()
    if differences and (before == after or not keep_base):
        extent = "The difference" if before == after else "Part of the difference"
        other = "" if before == after else " With --keep-base, only the adapter's part goes back."
        raise Refusal(
            "BaseModelDiffers",
            f"{extent} from revision {revision.id} lies in the BaseModel {base_name}: its "
            f"{', '.join(differences)}. Revert that there, which affects all its adapters.{other}",
        )
    notes = list(way.notes)
    if base is None:
        notes.append(
            f"The BaseModel {base_name} is gone or cannot be read. "
            f"Only if it is as it was does this lead to revision {revision.id}."
        )
    manifest = {
        "apiVersion": API_VERSION,
        "kind": adapter.kind,
        "metadata": authored_metadata(found),
        "spec": way.spec.model_dump(mode="json", by_alias=True, exclude_defaults=True),
    }
    owner = gitops_owner(found)
    result = Undo(revision.id, not differences, changes(before, after), notes, owner, manifest)
    return result, _merge_patch(before, after)


def _merge_patch(before: Json, after: Json) -> Json:
    patch = {}
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if old != new:
            both = isinstance(old, dict) and isinstance(new, dict)
            patch[key] = _merge_patch(before[key], after[key]) if both else new
    return patch
