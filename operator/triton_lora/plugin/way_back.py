"""The spec that leads back to a revision, and what a spec cannot take back."""

import json
from dataclasses import dataclass

from triton_lora.api.adapter import AdapterSource, AdapterSpec, LoraAdapter, Origin, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.model import Json
from triton_lora.api.recipe import Backend
from triton_lora.api.sources import Source, has_hidden_query, hide_query
from triton_lora.backends.registry import Defaults
from triton_lora.decide.build.targets import engine_settings
from triton_lora.decide.revision.corrections import corrects
from triton_lora.decide.revision.migration import completed
from triton_lora.errors import Refusal
from triton_lora.plugin.standing import unseen_change
from triton_lora.plugin.text import public_address, short_digest


@dataclass(frozen=True)
class WayBack:
    spec: AdapterSpec
    notes: tuple[str, ...] = ()


def revision_named(adapter: LoraAdapter, name: str, among: list[Revision]) -> Revision:
    """By its id, or by the start of it."""
    found = {each.id: each for each in among if name and each.id.startswith(name)}
    if len(found) == 1:
        return next(iter(found.values()))
    known = ", ".join(dict.fromkeys(each.id for each in among)) or "none"
    problem = "fits several revisions" if found else "is not among the kept revisions"
    raise Refusal("UnknownRevision", f"{name!r} {problem} of {adapter.name}. They are: {known}.")


def revision_to_restore(
    adapter: LoraAdapter, name: str | None, base: BaseModel | None = None
) -> Revision:
    """By default what serves, if the spec asks for something else, and else what served before."""
    status = adapter.status
    if not status.history:
        raise Refusal(
            "NoHistory", f"No revision of {adapter.name} has served yet, so there is no way back."
        )
    if name is not None:
        named = revision_named(adapter, name, status.history)
        # The same spec leads to the correction.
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


def origin_of(adapter: LoraAdapter, revision: Revision) -> Origin:
    if revision.origin:
        return revision.origin
    if revision.samples:
        raise Refusal(
            "NoOrigin",
            f"Revision {revision.id} does not record where its samples came from: "
            "apply its manifest again.",
        )
    source = Source(uri=revision.source, digest=revision.recipe.adapter)
    return Origin(base_model=adapter.spec.base_model, source=source)


def way_back(adapter: LoraAdapter, revision: Revision, base_differs: bool = False) -> WayBack:
    origin, now, notes = origin_of(adapter, revision), adapter.spec, []
    source = AdapterSource(uri=_in_full(origin.source, now.source), digest=origin.source.digest)
    is_followed = now.source.interval is not None and now.source.uri == source.uri
    if has_hidden_query(source.uri):
        source = source.replace(digest=revision.recipe.adapter)
        notes.append(
            f"Status does not keep the query of {public_address(source.uri)}, so source.digest is "
            "pinned and the store's copy is used. That holds while the revision is kept: for good, "
            "apply its own manifest, and remove the digest with the next update."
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
    update = {"base_model": origin.base_model, "source": source, "samples": samples}
    options = dict(revision.recipe.options, mode=revision.recipe.mode or (now.mode and "Merged"))
    return WayBack(now.model_copy(update=update | options), tuple(notes))


def _in_full(recorded: Source, now: Source | None) -> str:
    """Only the spec has a query."""
    return now.uri if now and hide_query(now.uri) == recorded.uri else recorded.uri


def _is_shadowed(adapter: LoraAdapter, revision: Revision, base_differs: bool) -> bool:
    """The operator takes the newest bytes for a request, and for a new one the address's newest."""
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
    """What the revision was made with, where the BaseModel now says otherwise."""
    recipe, spec, differences = revision.recipe, base.spec, []
    snapshots = base.status.snapshots
    if snapshots and recipe.base not in (snapshots[0].digest, snapshots[0].completed_from):
        earlier = (each.resolved for each in snapshots if each.digest == recipe.base)
        was = next(earlier, short_digest(recipe.base))
        differences.append(f"source was {was} and is {snapshots[0].resolved}")
    defaults = Defaults(default_backend or recipe.engine.backend or "tensorrt")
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


def changes(before: Json, after: Json, prefix: str = "") -> list[tuple[str, str, str]]:
    """(path, old, new) for each field that differs."""
    found = []
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if old == new:
            continue
        if isinstance(old, dict | None) and isinstance(new, dict | None) and (old or new):
            found += changes(old or {}, new or {}, f"{prefix}{key}.")
        else:
            found.append((prefix + key, _shown(old), _shown(new)))
    return found


def _shown(value: object) -> str:
    if isinstance(value, str):
        return public_address(value)
    return "unset" if value is None else json.dumps(value)
