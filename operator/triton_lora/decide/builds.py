"""From a revision to a model for each target: found in the store, or exported and built."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from triton_lora.api.adapter import AdapterStatus, Build, Revision
from triton_lora.api.conditions import Failure
from triton_lora.api.recipe import Recipe, Target
from triton_lora.artifacts.identity import artifact_key, export_key, fingerprint
from triton_lora.artifacts.jobs import BuildStep, ExportStep, JobRequest
from triton_lora.artifacts.manifests import BundleKind
from triton_lora.artifacts.names import revision_model
from triton_lora.decide.actions import RunJob
from triton_lora.decide.jobs import job_name, job_state
from triton_lora.decide.observation import AdapterObservation, Defaults, PoolView, ReplicaView
from triton_lora.decide.state import State

# Each image upgrade adds a target. One that is forgotten is found in the store again.
_BUILDS_KEPT = 32


@dataclass(frozen=True)
class Building:
    status: AdapterStatus
    pending: State | None = None
    """What the first missing model is waiting for."""
    jobs: tuple[RunJob, ...] = ()


def target_of(replica: ReplicaView, recipe: Recipe, defaults: Defaults) -> Target | None:
    if replica.target and defaults.tensorrt_rtx and recipe.engine.backend == "tensorrt":
        return replica.target.model_copy(update={"runtime": "tensorrt-rtx"})
    return replica.target


def store_questions(
    status: AdapterStatus, pool: PoolView, defaults: Defaults
) -> dict[str, BundleKind]:
    """The keys to look up. There are none once every model is known."""
    questions: dict[str, BundleKind] = {}
    for revision, target in _missing(status, pool, defaults):
        questions[artifact_key(revision.recipe, target)] = "artifacts"
        questions[export_key(revision.recipe)] = "exports"
    return questions


def provide_builds(seen: AdapterObservation, pool: PoolView, status: AdapterStatus) -> Building:
    # How a Job ended under an earlier attempt says nothing about this one.
    current = {
        n: job for n, job in seen.jobs.items() if not job.result or job.claim == status.attempt
    }
    seen = replace(seen, jobs=current)
    pending, jobs = None, {}
    for revision, target in list(_missing(status, pool, seen.defaults)):
        progress = _progress(seen, pool, revision.recipe, target)
        if isinstance(progress, Build):
            status = with_build(status, revision.recipe, target, progress)
            continue
        if isinstance(progress, RunJob):
            jobs[progress.name] = progress
            step = progress.request.step.name
            progress = job_state(progress.name, step, seen.jobs.get(progress.name))
        pending = pending or progress
    return Building(status, pending, tuple(jobs.values()))


def with_build(
    status: AdapterStatus, recipe: Recipe, target: Target, build: Build | None
) -> AdapterStatus:
    """Sets or removes one target's build, in every revision that has this recipe."""

    def changed(revision: Revision) -> Revision:
        if revision.recipe != recipe:
            return revision
        others = [each for each in revision.builds if each.target != target][1 - _BUILDS_KEPT :]
        return revision.model_copy(update={"builds": [*others, build] if build else others})

    return status.model_copy(
        update={
            "candidate": status.candidate and changed(status.candidate),
            "history": [changed(revision) for revision in status.history],
        }
    )


def _missing(
    status: AdapterStatus, pool: PoolView, defaults: Defaults
) -> Iterator[tuple[Revision, Target]]:
    for revision in (None if status.failure else status.candidate, status.current):
        if revision:
            targets = (target_of(each, revision.recipe, defaults) for each in pool.replicas)
            for target in dict.fromkeys(targets):
                if target and not revision.build_for(target):
                    yield revision, target


def _progress(
    seen: AdapterObservation, pool: PoolView, recipe: Recipe, target: Target
) -> Build | RunJob | State:
    artifact, export = artifact_key(recipe, target), export_key(recipe)
    store, uploads = pool.resource.spec.store, seen.uploads
    # Named after their keys, so that all adapters that want the same bytes share one Job.
    build_job = job_name("lora", "build", artifact, store.uri)
    export_job = job_name("base", "export", export, store.uri)

    upload = uploads.get(artifact)
    if isinstance(upload, str):
        model = revision_model(seen.adapter.name, fingerprint(artifact, upload))
        return Build(target=target, model=model, upload=upload)
    for finding in (upload, uploads.get(export)):
        if isinstance(finding, Failure):
            return Build(target=target, failure=finding)

    step: BuildStep | ExportStep
    exported = uploads.get(export) or build_job in seen.jobs
    if exported:
        name, step = build_job, BuildStep(recipe=recipe, target=target)
    else:
        name, step = export_job, ExportStep(recipe=recipe)
    job, looked_up = seen.jobs.get(name), artifact in uploads and export in uploads

    if job and job.result and job.result.failure:
        return Build(target=target, failure=job.result.failure)
    # Jobs are read before the store, so what a finished one wrote must be there.
    if job and job.result and looked_up:
        message = f"What Job {name} wrote is no longer in {store.uri}."
        return Build(target=target, failure=Failure(reason="StoreIncomplete", message=message))
    if seen.base is None:
        return State("troubled", "BaseModelNotFound", "A build needs the BaseModel.")
    if job or looked_up:
        return RunJob(name, JobRequest(store=store, step=step), seen.base)
    if pool.store_problem:
        return State.troubled_by(pool.store_problem)
    return State("progressing", "Preparing", "Looking for this revision in the store.")
