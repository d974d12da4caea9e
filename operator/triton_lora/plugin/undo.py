"""Points an adapter's spec back at an earlier revision."""

from dataclasses import dataclass

from triton_lora.api.adapter import LoraAdapter, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.model import API_VERSION, Json
from triton_lora.decide.revision.corrections import corrects, is_outdated
from triton_lora.errors import Refusal
from triton_lora.kube.client import Conflict
from triton_lora.plugin.cluster import Cluster, if_allowed, parsed
from triton_lora.plugin.gitops import applied_fields, authored_metadata, gitops_owner
from triton_lora.plugin.installation import default_backend_shown_by, find_operators, operator_for
from triton_lora.plugin.rollback import (
    base_differences,
    origin_of,
    revision_to_restore,
    rollback_spec,
)
from triton_lora.plugin.rollout_state import rollout_state
from triton_lora.plugin.surroundings import base_and_pool
from triton_lora.plugin.text import changes

_TRIES = 5


@dataclass(frozen=True)
class Undo:
    revision: str
    is_exact: bool
    """False where the BaseModel has changed too, so that the result is a new revision."""
    changes: list[tuple[str, str, str]]
    notes: list[str]
    owner: str | None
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
            # Usually only the status has changed. The next try keeps the same revision.
            generation, to = adapter.metadata.generation, result.revision
    raise Refusal(
        "Conflict", f"{name} was changed in the meantime: check its status, and try again."
    )


async def _prepare(
    cluster: Cluster, found: Json, adapter: LoraAdapter, to: str | None, keep_base: bool
) -> tuple[Undo, Json]:
    named_base = await if_allowed(cluster.find(BaseModel, adapter.spec.base_model))
    revision = revision_to_restore(adapter, to, named_base)
    base_name = origin_of(revision).base_model
    base = await if_allowed(cluster.find(BaseModel, base_name))
    differences = []
    if base:
        operator = operator_for(await find_operators(cluster), cluster.namespace)
        backend = operator.defaults.backend if operator else default_backend_shown_by(adapter, base)
        differences = base_differences(revision, base, backend)
    way = rollback_spec(adapter, revision, bool(differences))
    before, after = adapter.spec.to_json(), way.spec.to_json()
    if differences and (before == after or not keep_base):
        extent = "The difference" if before == after else "Part of the difference"
        other = "" if before == after else " With --keep-base, only the adapter's part goes back."
        raise Refusal(
            "BaseModelDiffers",
            f"{extent} from revision {revision.id} lies in the BaseModel {base_name}: its "
            f"{', '.join(differences)}. Revert that there, which affects all its adapters.{other}",
        )
    if before == after:
        await _require_target(cluster, adapter, revision)
    notes = list(way.notes)
    if base is None:
        notes.append(
            f"The BaseModel {base_name} is gone or cannot be read. "
            f"This leads to revision {revision.id} only if the BaseModel is unchanged."
        )
    spec = way.spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    # A manual suspension must not get into Git, or each sync would bring it back.
    if applied_fields(found).get("suspend", False) is False:
        spec.pop("suspend", None)
    manifest = {
        "apiVersion": API_VERSION,
        "kind": adapter.kind,
        "metadata": authored_metadata(found),
        "spec": spec,
    }
    owner = gitops_owner(found)
    if is_outdated(revision):
        notes.append(f"An earlier release built revision {revision.id}, so it may be built again.")
    result = Undo(revision.id, not differences, changes(before, after), notes, owner, manifest)
    return result, _merge_patch(before, after)


async def _require_target(cluster: Cluster, adapter: LoraAdapter, revision: Revision) -> None:
    """Refuses if the unchanged spec leads to another revision, as when a task was removed."""
    target = adapter.status.target
    # A suspended adapter keeps its target, whatever the spec asks for.
    if target in (None, revision.id) or adapter.spec.suspend:
        return
    base, pool = await base_and_pool(cluster, adapter)
    if (candidate := adapter.status.candidate) and corrects(candidate, revision, base):
        raise Refusal(
            "NoHistory",
            f"Revision {target} comes from an upgrade of the operator, which corrects how "
            f"{revision.id} answers, and from no change of the spec. Abort it to keep "
            f"{revision.id} serving, or retry it.",
        )
    if rollout_state(adapter, base, pool).verdict != "Pending":
        raise Refusal(
            "BaseModelDiffers",
            f"The spec is as it was for revision {revision.id}, and now leads to revision "
            f"{target}. Look for a change in the BaseModel {adapter.spec.base_model}, such as its "
            "task, in the samples, or in the operator's defaultBackend, and revert it there.",
        )


def _merge_patch(before: Json, after: Json) -> Json:
    patch = {}
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if old != new:
            both = isinstance(old, dict) and isinstance(new, dict)
            patch[key] = _merge_patch(before[key], after[key]) if both else new
    return patch
