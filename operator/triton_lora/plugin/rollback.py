"""Works out the spec for a rollback, and which changes of the base a spec cannot revert."""

from dataclasses import dataclass

from triton_lora.api.adapter import (
    AdapterSource,
    AdapterSpec,
    LoraAdapter,
    Origin,
    Revision,
    StackEntry,
)
from triton_lora.api.base_model import BaseModel
from triton_lora.api.recipe import Backend
from triton_lora.api.sources import Source, has_hidden_query, hide_query
from triton_lora.backends.registry import Defaults
from triton_lora.decide.build.targets import engine_settings
from triton_lora.decide.revision.corrections import corrects
from triton_lora.decide.revision.migration import completed
from triton_lora.decide.revision.resolve import pinned_entry
from triton_lora.errors import Refusal
from triton_lora.plugin.rollout_state import unseen_change
from triton_lora.plugin.text import changes, public_address, short_digest


@dataclass(frozen=True)
class RollbackSpec:
    spec: AdapterSpec
    notes: tuple[str, ...] = ()


def revision_named(adapter: LoraAdapter, name: str, among: list[Revision]) -> Revision:
    """Finds a revision by its id, or by the start of its id."""
    found = {each.id: each for each in among if name and each.id.startswith(name)}
    if len(found) == 1:
        return next(iter(found.values()))
    known = ", ".join(dict.fromkeys(each.id for each in among)) or "none"
    problem = "fits several revisions" if found else "is not among the kept revisions"
    raise Refusal("UnknownRevision", f"{name!r} {problem} of {adapter.name}. They are: {known}.")


def revision_to_restore(
    adapter: LoraAdapter, name: str | None, base: BaseModel | None = None
) -> Revision:
    """Returns the named revision, or else what served before the latest change."""
    status = adapter.status
    if not status.history:
        raise Refusal(
            "NoHistory",
            f"No revision of {adapter.name} has served yet, so there is nothing to undo.",
        )
    if name is not None:
        named = revision_named(adapter, name, status.history)
        # If an upgrade has corrected it, the same spec now leads to the corrected revision.
        return next((each for each in status.history if corrects(each, named, base)), named)
    if unseen_change(adapter):
        raise Refusal(
            "StatusBehind",
            f"The operator has not yet seen {unseen_change(adapter)}, so it is unclear what to "
            "undo: name the revision with --to.",
        )
    if status.target != status.history[0].id:
        return status.history[0]
    earlier = [each for each in status.history[1:] if not corrects(status.history[0], each, base)]
    if not earlier:
        raise Refusal("NoHistory", f"{status.target} is the only revision that {adapter.name} has.")
    return earlier[0]


def origin_of(revision: Revision) -> Origin:
    if revision.origin is None:
        message = f"Revision {revision.id} does not record its spec: apply its manifest again."
        raise Refusal("NoOrigin", message)
    return revision.origin


def rollback_spec(
    adapter: LoraAdapter, revision: Revision, base_differs: bool = False
) -> RollbackSpec:
    origin, now, notes = origin_of(revision), adapter.spec, []
    source = AdapterSource(uri=_in_full(origin.source, now.source), digest=origin.source.digest)
    is_followed = now.source.interval is not None and now.source.uri == source.uri
    if has_hidden_query(source.uri):
        source = source.replace(digest=revision.recipe.adapter)
        notes.append(
            f"Status does not keep the query of {public_address(source.uri)}, so source.digest is "
            "pinned and the store's copy is used. That works while the revision is kept. Later, "
            "apply its own manifest. Remove the digest with the next update."
        )
    elif source.digest is None and (is_followed or _is_shadowed(adapter, revision, base_differs)):
        source = source.replace(digest=revision.recipe.adapter)
        notes.append(
            f"source.digest is pinned, because {public_address(source.uri)} "
            f"{'may give' if is_followed else 'has given'} other bytes since. An apply that does "
            "not mention the digest leaves it there, so remove it with the next update."
        )
    if now.source.interval:
        notes.append("source.interval is removed, or the newest bytes would come back.")
    if any(each.undone for each in completed(adapter.status).history if each.id == revision.id):
        notes.append(
            f"Revision {revision.id} was undone before, so this is no rollback: it takes the "
            "rollout's steps. For an earlier revision, give --to."
        )
    if now.suspend:
        notes.append("The adapter is suspended, so nothing moves until it is resumed.")
    samples = origin.samples
    samples = samples and samples.replace(uri=_in_full(samples, now.samples))
    if samples and has_hidden_query(samples.uri):
        raise Refusal(
            "NoOrigin",
            f"Status does not keep the query of {public_address(samples.uri)}, from which revision "
            f"{revision.id} has its samples: apply its manifest again.",
        )
    spec = now.replace(base_model=origin.base_model, source=source, samples=samples)
    spec = spec.replace(mode=revision.recipe.mode or ("Merged" if now.mode else None))
    spec = spec.replace(
        stack=_stack_of(adapter, revision), scale_per_request=revision.recipe.scale_per_request
    )
    return RollbackSpec(spec.replace(**dict(revision.recipe.options)), tuple(notes))


def _stack_of(adapter: LoraAdapter, revision: Revision) -> list[StackEntry] | None:
    """Returns the revision's stack. An address that has given other files since gets a digest."""
    entries, recipe = [], revision.recipe
    for source, stacked in zip(origin_of(revision).stack or (), recipe.stack or (), strict=True):
        now = (each.source for each in adapter.spec.stack or ())
        source = source.replace(
            uri=next((e.uri for e in now if e.recorded().uri == source.uri), source.uri)
        )
        if has_hidden_query(source.uri) or pinned_entry(source, adapter.status) != stacked.adapter:
            source = source.replace(digest=stacked.adapter)
        options = stacked.options
        if options.skip_components == recipe.options.skip_components:
            options = options.replace(skip_components=None)
        entries.append(StackEntry(source=source, **dict(options)))
    return entries or None


def _in_full(recorded: Source, now: Source | None) -> str:
    """Returns the address with its query, which only the spec has."""
    return now.uri if now and hide_query(now.uri) == recorded.uri else recorded.uri


def _is_shadowed(adapter: LoraAdapter, revision: Revision, base_differs: bool) -> bool:
    """Whether the same spec would now resolve to newer files than the revision's."""
    status = adapter.status
    newest = next(
        each
        for each in status.revisions
        if (each.source == revision.source if base_differs else each.request == revision.request)
    )
    return newest.first_digest != revision.first_digest


def base_differences(
    revision: Revision, base: BaseModel, default_backend: Backend | None = None
) -> list[str]:
    """Lists the BaseModel's settings that have changed since the revision was made."""
    recipe, spec, differences = revision.recipe, base.spec, []
    snapshots = base.status.snapshots
    if snapshots and recipe.base not in (snapshots[0].digest, snapshots[0].completed_from):
        earlier = (each.resolved for each in snapshots if each.digest == recipe.base)
        was = next(earlier, short_digest(recipe.base))
        differences.append(f"source was {was} and is {snapshots[0].resolved}")
    defaults = Defaults(default_backend or recipe.engine.backend or Defaults.backend)
    engine = engine_settings(base, recipe.mode is not None, defaults)
    then = {
        "task": recipe.fit.task,
        "engine": recipe.engine.to_json(),
        "serving": revision.serving.to_json(),
    }
    now = {
        "task": spec.task or recipe.fit.task,
        "engine": engine.to_json(),
        "serving": spec.serving.to_json(),
    }
    return differences + [f"{path} was {a} and is {b}" for path, a, b in changes(then, now)]
