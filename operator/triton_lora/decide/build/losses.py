"""What an adapter needs of the store, and what becomes of its status when the store loses that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from triton_lora.api.adapter import AdapterStatus, Build, Loss, Revision
from triton_lora.api.conditions import Failure
from triton_lora.backends.registry import rules_of
from triton_lora.decide.actions import model_name
from triton_lora.decide.base import FILES_LOST, is_lost
from triton_lora.decide.observation import ActionResult, AdapterObservation, JobView, PoolView
from triton_lora.decide.state import State
from triton_lora.identity.keys import export_key
from triton_lora.identity.needs import Need
from triton_lora.identity.parts import engine_part, own_part

_SIGNS_OF_LOSS = ("StoreIncomplete", "StoreCorrupt")


def sources_of(revision: Revision) -> list[Need]:
    """Returns the bundles that came from outside, so that no build can make them again."""
    recipe = revision.recipe
    adapters = [Need("adapters", each) for each in recipe.adapters]
    return [Need("bases", recipe.base), *adapters, *_samples_of(revision)]


def _samples_of(revision: Revision) -> list[Need]:
    return [Need("samples", revision.samples.key)] if revision.samples else []


def _artifacts_of(revision: Revision, build: Build) -> Iterator[Need]:
    if build.model:
        yield Need("artifacts", own_part(revision.recipe, build.target).key, build.upload)
    if build.engine and revision.recipe.mode:
        yield Need("artifacts", engine_part(revision.recipe, build.target).key, build.engine.upload)


def needs_of(status: AdapterStatus) -> list[Need]:
    """Returns what the wanted revisions need. The rest of the history waits for a rollback."""
    candidate = status.candidate if _is_sign(status.failure) else status.under_way
    needs = []
    for revision in filter(None, (candidate, status.current)):
        needs += sources_of(revision)
        needs += [need for build in revision.builds for need in _artifacts_of(revision, build)]
        # Only a build needs the export, and it makes one where there is none.
        is_exported = not rules_of(revision.recipe.engine.backend).generates_text
        if is_exported and any(_is_sign(each.failure) for each in revision.builds):
            needs.append(Need("exports", export_key(revision.recipe)))
    return list(dict.fromkeys(needs))


def suspects_loss(
    status: AdapterStatus, jobs: Mapping[str, JobView], results: Sequence[ActionResult]
) -> bool:
    """Whether something has failed for lack of a stored file."""
    builds = status.current.builds if status.current else []
    failures = [status.failure, *status.faults, *(each.failure for each in builds)]
    failures += [job.result.failure for job in jobs.values() if job.result]
    return any(map(_is_sign, failures)) or any(each.blame == "stale" for each in results)


def _is_sign(failure: Failure | None) -> bool:
    return failure is not None and failure.reason in _SIGNS_OF_LOSS


def missing_paths(seen: AdapterObservation) -> frozenset[str]:
    """While the store cannot be asked, what was missing counts as missing still."""
    return _recorded(seen.adapter.status) if seen.missing is None else seen.missing


def _recorded(status: AdapterStatus) -> frozenset[str]:
    return frozenset(status.lost.paths if status.lost else ())


def lacks_sources(seen: AdapterObservation, revision: Revision) -> bool:
    missing = missing_paths(seen)
    return bool(missing) and any(each.path in missing for each in sources_of(revision))


def lacks_samples(seen: AdapterObservation, revision: Revision) -> bool:
    return any(each.path in missing_paths(seen) for each in _samples_of(revision))


def _is_news(seen: AdapterObservation) -> bool:
    return not (seen.missing or frozenset()) <= _recorded(seen.adapter.status)


def _explains_builds(seen: AdapterObservation) -> bool:
    """Whether a build's failure may be due to the loss. Otherwise it would be retried for ever."""
    if not seen.missing:
        return False
    inputs = (each for each in needs_of(seen.adapter.status) if each.kind != "artifacts")
    return _is_news(seen) or any(each.path in missing_paths(seen) for each in inputs)


def _explains_inspections(seen: AdapterObservation) -> bool:
    base, pool = seen.base, seen.pool
    return _is_news(seen) or bool(base and pool and is_lost(base, pool.resource.spec.store))


def jobs_before_loss(seen: AdapterObservation) -> set[str]:
    """Returns the ended Jobs that must run again: their output or their input has been lost."""

    def is_outdated(job: JobView, failure: Failure | None) -> bool:
        builds = job.step in ("export", "build")
        if failure is None:
            return builds and _is_news(seen)
        return _is_sign(failure) and (_explains_builds if builds else _explains_inspections)(seen)

    return {n for n, e in seen.jobs.items() if e.result and is_outdated(e, e.result.failure)}


def without_failures_from_loss(seen: AdapterObservation) -> AdapterStatus:
    """Forgets the failures that a loss explains, so that nobody has to retry them."""
    status = seen.adapter.status
    is_explained = _explains_builds if status.candidate else _explains_inspections
    if _is_sign(status.failure) and is_explained(seen):
        status = status.replace(failure=None)
    if not _explains_builds(seen):
        return status

    def cleared(revision: Revision) -> Revision:
        builds = (each.retried() if _is_sign(each.failure) else each for each in revision.builds)
        return revision.replace(builds=list(filter(None, builds)))

    return status.replace(
        faults=[each for each in status.faults if not _is_sign(each)],
        candidate=status.candidate and cleared(status.candidate),
        history=list(map(cleared, status.history)),
    )


def mark_lost_builds(
    seen: AdapterObservation, pool: PoolView, status: AdapterStatus
) -> AdapterStatus:
    """Marks the builds that cannot be loaded any more, and forgets those that no pod has.

    A model that a pod has stays in status, so that an aborted canary can still go back to it.
    """
    stale = {model_name(each.action) for each in seen.results if each.blame == "stale"}
    missing = seen.missing or frozenset()
    if not (stale or missing or any(b.lost for e in status.revisions for b in e.builds)):
        return status
    loaded = {name for each in seen.loaded_models.values() for name in each.loaded}
    is_unsure = any(each.in_service and not each.controllable for each in pool.replicas)

    def marked(revision: Revision) -> Revision:
        builds = []
        for build in revision.builds:
            needs = (*_artifacts_of(revision, build), *_samples_of(revision))
            is_gone = build.lost or build.model in stale or any(e.path in missing for e in needs)
            if not (build.model and is_gone):
                builds.append(build)
            elif is_unsure or build.model in loaded:
                builds.append(build.replace(lost=True))
        return revision.replace(builds=builds)

    return status.replace(
        candidate=status.candidate and marked(status.candidate),
        history=list(map(marked, status.history)),
    )


def loss_of(seen: AdapterObservation, status: AdapterStatus, wait: State | None) -> Loss | None:
    """Returns what status says of a loss, which lasts while a fetch or a build is awaited."""
    builds = status.current.builds if status.current else []
    failures = (each.failure for each in builds if each.lost and each.failure)
    if wait is None and (failure := next(failures, None)):
        wait = State.stalled_by(failure)
    paths = missing_paths(seen) or _recorded(seen.adapter.status)
    if not (paths and wait):
        return None
    is_stalled = wait.kind == "stalled"
    return Loss(
        reason=wait.reason if is_stalled else FILES_LOST,
        message=f"The store has lost files that new pods need. {wait.message}",
        paths=sorted(paths),
        stalled=is_stalled or None,
    )


def with_loss(state: State, loss: Loss | None) -> State:
    """Puts the loss first, unless the spec is held up by something else."""
    if loss is None:
        return state
    if state.kind == "ready" or loss.message.endswith(state.message):
        return State("stalled" if loss.stalled else "troubled", loss.reason, loss.message)
    return replace(state, message=f"{state.message} {loss.message}")
