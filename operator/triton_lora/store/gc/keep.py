"""What the clean-up must keep: all that is served, in a history, or being built."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from triton_lora.api.adapter import LoraAdapter, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.pool import TritonPool
from triton_lora.api.recipe import ANY_TARGET, Recipe
from triton_lora.decide.base import is_being_completed, snapshot_of
from triton_lora.decide.ownership import place_of
from triton_lora.decide.revision.resolve import next_inspect_job
from triton_lora.decide.state import some
from triton_lora.identity.jobs import BuildStep, ExportStep, InspectStep, JobRequest
from triton_lora.identity.keys import artifact_key, export_key, fingerprint, timing_cache_key
from triton_lora.identity.layout import job_of_log
from triton_lora.identity.manifests import Retention
from triton_lora.identity.parts import engine_part, own_part
from triton_lora.store.gc.inventory import ItemKind


@dataclass(frozen=True)
class JobUse:
    name: str
    request: JobRequest
    created: datetime
    ended: bool = False
    claims: Mapping[str, str] = field(default_factory=dict)
    """The attempt of each owner that asked for it, by the owner's uid."""


@dataclass(frozen=True)
class Loaded:
    models: frozenset[str] = frozenset()
    unread_pods: tuple[str, ...] = ()
    """Pods that could not be asked, and so may have any model loaded."""


@dataclass(frozen=True)
class Usage:
    """All resources of the namespaces whose pools have used the store."""

    pool: TritonPool
    pools: Sequence[TritonPool] = ()
    bases: Sequence[BaseModel] = ()
    adapters: Sequence[LoraAdapter] = ()
    jobs: Sequence[JobUse] = ()
    loaded: Loaded = Loaded()

    def is_elsewhere(self, namespace: str, pool: str | None) -> bool:
        """Returns whether the pool exists and has another store. A missing one may get this one."""
        # Our own pool may have been given another store since this collection began.
        return (namespace, pool) != (self.pool.namespace, self.pool.name) and any(
            (each.namespace, each.name) == (namespace, pool)
            and place_of(each).uri != place_of(self.pool).uri
            for each in self.pools
        )

    @property
    def own_adapters(self) -> list[LoraAdapter]:
        here = (self.pool.namespace, self.pool.name)
        return [each for each in self.adapters if (each.namespace, each.status.pool) == here]


@dataclass
class Keep:
    names: set[tuple[ItemKind, str]] = field(default_factory=set)
    recipes: set[str] = field(default_factory=set)
    """Their artifacts are kept for every target, since status lists a new one a moment late."""
    revisions: dict[str, set[str]] = field(default_factory=dict)
    """Revision ids by adapter. Their model folders are kept even before status names them."""
    writing: set[tuple[ItemKind, str]] = field(default_factory=set)
    """Bundles that a Job may be uploading."""
    holds: dict[ItemKind, str] = field(default_factory=dict)
    """The kinds of which nothing may be removed for now, each with the reason."""

    def add_revisions(self, adapter: str, revisions: Iterable[Revision]) -> None:
        for revision in revisions:
            self.revisions.setdefault(adapter, set()).add(revision.id)
            self.add_recipe(revision.recipe)
            if revision.samples:
                self.add("samples", revision.samples.key)
            for build in revision.builds:
                self.add("models", build.model)
                self.add("timing", timing_cache_key(revision.recipe, build.target))
                self.add("logs", build.log and job_of_log(build.log))

    def add_recipe(self, recipe: Recipe) -> None:
        parts = (own_part(recipe, ANY_TARGET), engine_part(recipe, ANY_TARGET))
        self.recipes.update(fingerprint(part.recipe) for part in parts)
        self.add("bases", recipe.base)
        for each in recipe.adapters:
            self.add("adapters", each)
        self.add("exports", export_key(recipe))

    def add(self, kind: ItemKind, name: str | None) -> None:
        if name:
            self.names.add((kind, name.removeprefix("sha256:")))


def retention_of(adapter: LoraAdapter) -> Retention | None:
    """Returns the record of what must outlast the adapter, if anything must."""
    revisions = adapter.status.revisions
    if adapter.spec.deletion_policy == "Delete" or not revisions:
        return None
    return Retention(
        namespace=adapter.namespace,
        adapter=adapter.name,
        uid=adapter.metadata.uid,
        revisions=revisions,
    )


def what_to_keep(usage: Usage, retained: Iterable[Retention] = ()) -> Keep:
    keep = Keep()
    for retention in retained:
        keep.add_revisions(retention.adapter, retention.revisions)
    for adapter in usage.adapters:
        if not usage.is_elsewhere(adapter.namespace, adapter.status.pool):
            keep.add_revisions(adapter.name, adapter.status.revisions)
    # Even for a base that now names another pool: if it returns, it reuses these snapshots.
    for base in usage.bases:
        for snapshot in base.status.snapshots:
            keep.add("bases", snapshot.digest)
    for job in usage.jobs:
        if job.request.store.uri.rstrip("/") == place_of(usage.pool).uri:
            _add_job(keep, job, usage)
    for model in usage.loaded.models:
        keep.add("models", model)
    if pods := usage.loaded.unread_pods:
        keep.holds["models"] = f"Pod {some(pods)} cannot be asked what it has loaded."
    return keep


def _add_job(keep: Keep, job: JobUse, usage: Usage) -> None:
    step = job.request.step
    resources: list[LoraAdapter | BaseModel] = [*usage.adapters, *usage.bases]
    owners = [each for each in resources if each.metadata.uid in job.claims]
    if owners or not job.ended:
        keep.add("logs", job.name)
    if job.ended and not any(_awaits_result(each, job) for each in owners):
        return
    # Inspect and snapshot Jobs learn their digest from the source, and reuse any stored match.
    if isinstance(step, InspectStep):
        keep.add("bases", step.base)
        keep.add("adapters", step.pinned)
        keep.holds["adapters"] = f"Job {job.name} may be about to use it."
        if step.samples:
            keep.holds["samples"] = keep.holds["adapters"]
        if step.packs:
            keep.holds["artifacts"] = keep.holds["exports"] = keep.holds["adapters"]
    elif not isinstance(step, ExportStep | BuildStep):
        keep.holds["bases"] = f"Job {job.name} may be about to use it."
    elif isinstance(step, ExportStep):
        keep.add_recipe(step.recipe)
        keep.writing.add(("exports", export_key(step.recipe)))
    else:
        keep.add_recipe(step.recipe)
        keep.add("timing", timing_cache_key(step.recipe, step.target))
        keep.writing.add(("artifacts", artifact_key(step.recipe, step.target)))


def _awaits_result(owner: LoraAdapter | BaseModel, job: JobUse) -> bool:
    """Returns whether the digest that an ended Job found is not in its owner's status yet."""
    if job.claims[owner.metadata.uid] != owner.status.attempt:
        return False
    if isinstance(owner, BaseModel):
        store = job.request.store
        is_taken = owner.status.failure or snapshot_of(owner, store)
        return not is_taken or is_being_completed(owner, store)
    # Not by their times, which come from two clocks and have whole seconds.
    return job.name == next_inspect_job(owner.name, owner.status)
