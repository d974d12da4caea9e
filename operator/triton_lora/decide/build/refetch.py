"""The Jobs that fetch a revision's lost files again, from the sources that it is pinned to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from triton_lora.api.adapter import AdapterStatus, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import Failure
from triton_lora.api.sources import Source, has_hidden_query, hide_query
from triton_lora.decide.actions import RunJob
from triton_lora.decide.base import earlier_snapshot_step, snapshot_of
from triton_lora.decide.build.jobs import job_name, job_state
from triton_lora.decide.build.losses import lacks_samples, lacks_sources, missing_paths
from triton_lora.decide.observation import AdapterObservation, PoolView
from triton_lora.decide.revision.allowed_sources import fetch_of
from triton_lora.decide.state import State, failure_of
from triton_lora.errors import Refusal
from triton_lora.identity.jobs import Fetch, InspectStep, JobRequest, SnapshotStep, StackedFetch
from triton_lora.identity.needs import Need

_REFETCH = "refetch"
_UNKNOWN_SOURCE = "SourceUnknown"


@dataclass(frozen=True)
class Refetching:
    waits: Mapping[str, State] = field(default_factory=dict)
    """What each revision that lacks files is waiting for, by its id."""
    jobs: tuple[RunJob, ...] = ()


def refetch(seen: AdapterObservation, pool: PoolView, status: AdapterStatus) -> Refetching:
    waits, jobs = {}, dict[str, RunJob]()
    for revision in filter(None, (status.under_way, status.current)):
        if lacks_sources(seen, revision):
            waits[revision.id], run = _progress(seen, pool, status, revision)
            jobs |= {run.name: run} if run else {}
    return Refetching(waits, tuple(jobs.values()))


def finished_refetches(seen: AdapterObservation) -> set[str]:
    """Returns the Jobs that have done their work. The next loss needs their names."""
    prefix = f"{seen.adapter.name}-{_REFETCH}-"
    keys = {None, *(each.samples.key for each in seen.adapter.status.revisions if each.samples)}
    return {
        name
        for name, job in seen.jobs.items()
        if name.startswith(prefix) and job.result and job.result.digest
        if seen.missing is not None and job.result.samples_key in keys
    }


def _progress(
    seen: AdapterObservation, pool: PoolView, status: AdapterStatus, revision: Revision
) -> tuple[State, RunJob | None]:
    base, store = seen.base, pool.resource.spec.store
    if base is None:
        return State("stalled", "BaseModelNotFound", "Create the BaseModel again."), None
    step: InspectStep | SnapshotStep
    try:
        if Need("bases", revision.recipe.base).path not in missing_paths(seen):
            step = _inspect_step(seen, base, pool, revision)
        elif (own := snapshot_of(base, store)) and own.digest == revision.recipe.base:
            return _base_state(base), None
        else:
            step = _snapshot_step(base, revision)
    except Refusal as refusal:
        return _stalled(revision, failure_of(refusal)), None

    # Not only the attempt: a suspended adapter keeps its own, and a retry must still help.
    tries = (status.attempt, status.acknowledged.edits, base.retry_token, seen.secrets)
    name = job_name(seen.adapter.name, _REFETCH, step, *tries)
    job = seen.jobs.get(name)
    if job and job.result:
        message = f"Job {name} did not store the files that the revision was made from."
        failure = job.result.failure or Failure(reason="StoreIncomplete", message=message)
        return _stalled(revision, failure), None
    if pool.store_problem and job is None:
        return State.troubled_by(pool.store_problem), None
    return job_state(name, step.name, job), RunJob(name, JobRequest(store=store, step=step), base)


def _base_state(base: BaseModel) -> State:
    if failure := base.status.failure:
        return State("stalled", "BaseModelStalled", f"BaseModel {base.name}: {failure.message}")
    message = f"Waiting for the BaseModel {base.name} to be fetched again."
    return State("progressing", "WaitingForBase", message)


def _stalled(revision: Revision, cause: Failure) -> State:
    message = (
        f"Those of revision {revision.id} cannot be fetched again: {cause.message} Put the same "
        "files back at the source and retry, or apply another source or source.digest."
    )
    return State("stalled", cause.reason, message)


def _snapshot_step(base: BaseModel, revision: Revision) -> SnapshotStep:
    """For a revision that still serves on files which its BaseModel has moved on from."""
    if step := earlier_snapshot_step(base, revision.recipe.base):
        return step
    message = f"The BaseModel {base.name} does not record where {revision.recipe.base} came from."
    raise Refusal(_UNKNOWN_SOURCE, message)


def _inspect_step(
    seen: AdapterObservation, base: BaseModel, pool: PoolView, revision: Revision
) -> InspectStep:
    """Returns the revision's inspection again, with every source held to its digest."""
    recipe, origin, spec = revision.recipe, revision.origin, seen.adapter.spec
    # Status hides the query of an address, so only the spec can supply it.
    full = {hide_query(each.uri): each.uri for each in spec.sources}

    def pinned(uri: str, digest: str) -> Fetch:
        fetch = fetch_of(Source(uri=full.get(uri, uri)), base, pool.resource)
        is_needed = digest not in stored
        if is_needed and has_hidden_query(fetch.source.uri):
            message = f"The spec no longer has the query of {uri}, and status does not keep it."
            raise Refusal(_UNKNOWN_SOURCE, message)
        return fetch.replace(source=revision.pin(fetch.source, digest))

    stored = {
        each for each in recipe.adapters if Need("adapters", each).path not in missing_paths(seen)
    }
    samples, asked = None, origin.samples if origin else spec.samples
    if revision.samples and asked and lacks_samples(seen, revision):
        samples = pinned(asked.uri, revision.samples.digest)
    elif lacks_samples(seen, revision):
        raise Refusal(_UNKNOWN_SOURCE, "Status does not record where the samples came from.")
    stack = [
        StackedFetch(fetch=pinned(source.uri, e.adapter), pinned=e.adapter, options=e.options)
        for source, e in zip((origin and origin.stack) or (), recipe.stack or (), strict=True)
    ]
    return InspectStep(
        fetch=pinned(revision.source, recipe.adapter),
        pinned=recipe.adapter,
        samples=samples,
        keeps_samples=bool(revision.samples and not samples) or None,
        base=recipe.base,
        options=recipe.options,
        task=recipe.fit.task,
        engine=recipe.engine,
        mode=recipe.mode,
        stack=stack or None,
        scale_per_request=recipe.scale_per_request,
    )
