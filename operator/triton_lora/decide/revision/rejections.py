"""Keeps a revision that was aborted, or failed a step, from coming back under another id.

Almost any edit of the adapter or its base changes the id. So a rejection binds to the adapter's
bytes. Where those bytes are the ones that serve, it binds to the settings that were changed.
"""

import json
from collections.abc import Iterable

from triton_lora.api.adapter import AdapterStatus, Rejection, Revision
from triton_lora.api.conditions import Failure
from triton_lora.api.model import Json
from triton_lora.decide.revision.corrections import is_outdated

REJECTIONS_KEPT = 10
_UNSET = "unset"


def reject(status: AdapterStatus, reason: str, cause: str) -> AdapterStatus:
    candidate = status.candidate
    assert candidate
    rejection = Rejection(
        revision=candidate.id,
        request=candidate.request,
        reason=reason,
        message=f"{cause} Revision {candidate.id} is taken back: retry it, or apply another.",
    )
    rejections = [bound_to(rejection, candidate, status.current), *status.rejections]
    return uphold_rejection(with_rejections(status, rejections))


def bound_to(rejection: Rejection, rejected: Revision, current: Revision | None) -> Rejection:
    changes = None
    if current and current.first_digest == rejected.first_digest:
        old, new = _settings(current), _settings(rejected)
        changes = {
            path: new.get(path, _UNSET) for path in old | new if old.get(path) != new.get(path)
        }
    return rejection.replace(
        adapter_digest=rejected.recipe.adapter,
        rules=rejected.rules,
        adapter_source=rejected.source,
        changes=changes,
    )


def rejections_of_candidate(status: AdapterStatus) -> list[Rejection]:
    candidate = status.candidate
    return [e for e in status.rejections if candidate and _applies(e, candidate, status.current)]


def uphold_rejection(status: AdapterStatus) -> AdapterStatus:
    """Fails a candidate that was rejected. Other failures are forgotten with any edit."""
    rejection, candidate = next(iter(rejections_of_candidate(status)), None), status.candidate
    if rejection is None or candidate is None:
        return status
    message = rejection.message
    if candidate.id != rejection.revision:
        kept = ", ".join(_changes_kept(rejection, candidate))
        shared = f"the same {kept}" if kept else "the same adapter files"
        message += f" What the spec asks for now is held back too, since it has {shared}."
    failure = Failure(reason=rejection.reason, message=message)
    return status.replace(failure=failure)


def lift_rejections(status: AdapterStatus, named: str | None) -> AdapterStatus:
    """Carries out a retry. `named` is the revision that it names, if any."""
    applying = rejections_of_candidate(status)
    lifted = applying + [each for each in status.rejections if each.revision == named]
    if not (named or status.candidate or status.failure):
        # The spec is being inspected, and may lead to the latest of them again.
        lifted = status.rejections[:1]
    if applying:
        status = status.replace(failure=None, progress=None)
    return with_rejections(status, (each for each in status.rejections if each not in lifted))


def forget_rejections(status: AdapterStatus, is_followed: bool) -> AdapterStatus:
    """Drops the rejections once the spec asks for what serves, as only an edit can undo that."""
    if status.candidate or status.failure or not status.rejections:
        return status
    # An outdated revision is about to be corrected, which needs no edit.
    if status.current and is_outdated(status.current):
        return status
    # A followed source can give the rejected bytes again with no edit at all.
    kept = (each for each in status.rejections if is_followed and each.changes is None)
    return with_rejections(status, kept)


def _applies(rejection: Rejection, candidate: Revision, current: Revision | None) -> bool:
    if candidate.id == rejection.revision:
        return True
    is_serving = current is not None and current.id == candidate.id
    digests = (candidate.recipe.adapter, candidate.first_digest)
    if is_serving or rejection.adapter_digest not in digests:
        return False
    return rejection.changes is None or bool(_changes_kept(rejection, candidate))


def _changes_kept(rejection: Rejection, candidate: Revision) -> list[str]:
    """Returns the rejected settings that the candidate still has. Any may be the cause."""
    settings, changes = _settings(candidate), sorted((rejection.changes or {}).items())
    return [f"{path}={value}" for path, value in changes if settings.get(path, _UNSET) == value]


def _settings(revision: Revision) -> dict[str, str]:
    """Returns all settings that the revision's id covers, by path: `engine.precision`."""
    recipe, samples = revision.recipe.to_json(), revision.samples
    options = recipe.pop("options")
    # By digest, so that a rejected entry stays away at any strength and in any place.
    for each in recipe.pop("stack", ()):
        name = "stack." + each["adapter"][-12:]
        recipe |= {name: "included", f"{name}.options": each["options"]}
    settings = _flattened(recipe | options | {"serving": revision.serving.to_json()})
    if samples:
        settings["samples"] = f"{samples.digest} within {samples.tolerance}"
    return settings


def _flattened(values: Json, prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value if isinstance(value, str) else json.dumps(value)
    return flat


def with_rejections(status: AdapterStatus, rejections: Iterable[Rejection]) -> AdapterStatus:
    kept = list(rejections)[:REJECTIONS_KEPT]
    return status.replace(rejection=next(iter(kept), None), earlier_rejections=kept[1:] or None)
