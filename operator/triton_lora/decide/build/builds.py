"""From a revision to a model for each target: found in the store, or exported and built."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from triton_lora.api.adapter import AdapterStatus, Build, Revision
from triton_lora.api.conditions import Failure
from triton_lora.api.recipe import ANY_TARGET, Target
from triton_lora.backends.registry import Defaults, rules_of
from triton_lora.decide.actions import RunJob
from triton_lora.decide.build.jobs import job_state
from triton_lora.decide.build.losses import lacks_samples
from triton_lora.decide.build.targets import (
    awaits_label,
    build_node,
    coming_targets,
    engine_target,
    needs_own_builder,
    present_targets,
    urgent_targets,
)
from triton_lora.decide.build.tasks import build_from, build_tasks
from triton_lora.decide.build.waves import is_rebuild
from triton_lora.decide.observation import AdapterObservation, PoolView, Stored
from triton_lora.decide.state import State
from triton_lora.identity.jobs import BuildStep, JobRequest, Step
from triton_lora.identity.layout import log_uri
from triton_lora.identity.manifests import BundleKind
from triton_lora.identity.parts import engine_part, is_packing, own_part

# Each image upgrade adds a target. A build that is dropped here is found in the store again.
_BUILDS_KEPT = 32


@dataclass(frozen=True)
class Building:
    status: AdapterStatus
    pending: tuple[State, ...] = ()
    """What each model that a rollout needs is waiting for."""
    background: tuple[State, ...] = ()
    """What each model for a new pod or a coming image is waiting for."""
    jobs: tuple[RunJob, ...] = ()


def wanted_revisions(status: AdapterStatus) -> list[Revision]:
    return [e for e in (status.under_way, status.current) if e]


def store_questions(
    status: AdapterStatus, pool: PoolView, defaults: Defaults
) -> dict[str, BundleKind]:
    """Returns the store keys to look up. There are none once every model is known."""
    questions: dict[str, BundleKind] = {}
    for revision, target, _ in _missing(status, pool, defaults):
        questions |= {task.key: task.kind for task in build_tasks(revision.recipe, target)}
        questions |= dict.fromkeys(_former_places(revision, target, status, pool), "artifacts")
    return questions


def _former_places(
    revision: Revision, wanted: Target, status: AdapterStatus, pool: PoolView
) -> dict[str, Target]:
    """Returns, by key, the targets under which 0.2 may have stored a model that suits all."""
    if wanted != ANY_TARGET or revision.recipe.mode:
        return {}
    alike = (each for each in status.revisions if each.recipe == revision.recipe)
    targets = [*(build.target for each in alike for build in each.builds), *present_targets(pool)]
    return {own_part(revision.recipe, each).key: each for each in targets}


def provide_builds(
    seen: AdapterObservation,
    pool: PoolView,
    status: AdapterStatus,
    refetches: Mapping[str, State] | None = None,
) -> Building:
    """`refetches` has what each revision waits for whose own files the store has lost."""
    # How a Job ended under an earlier attempt says nothing about this one.
    current = {
        n: job for n, job in seen.jobs.items() if not job.result or job.attempt == status.attempt
    }
    seen = replace(seen, jobs=current)
    pending, others, jobs = list[State](), list[State](), dict[str, RunJob]()
    for revision, wanted, background in list(_missing(status, pool, seen.defaults)):
        is_current = status.current and status.current.id == revision.id
        if seen.adapter.spec.suspend and not (is_current or _lost_build(revision, wanted)):
            continue
        places = _former_places(revision, wanted, status, pool)
        stored = (e for key, e in places.items() if isinstance(seen.uploads.get(key), Stored))
        target = next(stored, wanted)
        progress = _progress(seen, pool, revision, target)
        is_usable = isinstance(progress, Build) and progress.model
        if (wait := (refetches or {}).get(revision.id)) and (
            lacks_samples(seen, revision) or not is_usable
        ):
            progress = wait
        if isinstance(progress, Build):
            if lost := _lost_build(revision, wanted):
                status = with_build(status, revision.id, lost.target, None)
                if progress.failure:
                    progress = lost.replace(failure=progress.failure, log=progress.log)
            status = with_build(
                status, revision.id, progress.target, with_serving_model(progress, revision, status)
            )
            continue
        if isinstance(progress, RunJob):
            rebuilds = (revision.recipe, target) if is_rebuild(status, revision.recipe) else None
            jobs.setdefault(
                progress.name, replace(progress, background=background, rebuilds=rebuilds)
            )
            doing = _doing(progress.request.step)
            progress = job_state(progress.name, doing, seen.jobs.get(progress.name))
        (others if background else pending).append(progress)
    return Building(status, tuple(pending), tuple(others), tuple(jobs.values()))


def _lost_build(revision: Revision, target: Target) -> Build | None:
    """Returns the build that is to be replaced, unless that has failed already."""
    build = revision.build_for(target)
    return build if build and build.lost and not build.failure else None


def with_serving_model(build: Build, revision: Revision, status: AdapterStatus) -> Build:
    """A revision that differs only in its samples is checked on the model that already serves."""
    current = status.current
    if not current or (current.recipe, current.serving) != (revision.recipe, revision.serving):
        return build
    loaded = current.build_for(build.target)
    is_same = loaded and (loaded.upload, loaded.engine) == (build.upload, build.engine)
    return build.replace(model=loaded.model) if loaded and build.model and is_same else build


def exiting_jobs(seen: AdapterObservation, pool: PoolView, status: AdapterStatus) -> frozenset[str]:
    """Returns Jobs that have stored their output. Cancelling them would lose their logs."""
    # A pending pod is a retry, and would take a GPU only to find nothing left to do.
    live = {name for name, job in seen.jobs.items() if not (job.result or job.waiting)}
    if not live:
        return frozenset()
    stored = {key for key, found in seen.uploads.items() if isinstance(found, Stored)}
    done = [
        task
        for revision, target, _ in _missing(status, pool, seen.defaults)
        for task in build_tasks(revision.recipe, target)
        if task.key in stored
    ] + [
        task
        for revision in status.revisions
        for build in revision.builds
        if build.model
        for task in build_tasks(revision.recipe, build.target)
    ]
    return frozenset(live & {task.job(pool.resource.spec.store.uri) for task in done})


def _doing(step: Step) -> str:
    if isinstance(step, BuildStep) and step.recipe.mode:
        return "pack" if is_packing(step.recipe) else "engine"
    return step.name


def with_build(
    status: AdapterStatus, revision_id: str, target: Target, build: Build | None
) -> AdapterStatus:
    """Sets or removes one target's build, wherever status has this revision."""

    def changed(revision: Revision) -> Revision:
        if revision.id != revision_id:
            return revision
        others = [each for each in revision.builds if each.target != target][1 - _BUILDS_KEPT :]
        return revision.replace(builds=[*others, build] if build else others)

    return status.replace(
        candidate=changed(status.candidate) if status.candidate else None,
        history=[changed(revision) for revision in status.history],
    )


def _missing(
    status: AdapterStatus, pool: PoolView, defaults: Defaults
) -> Iterator[tuple[Revision, Target, bool]]:
    """Yields each missing build, and whether only a new or coming pod needs it. Those are last."""
    urgent, known = urgent_targets(pool), present_targets(pool) + coming_targets(pool)
    others = [each for each in dict.fromkeys(known) if each not in urgent]
    listed = set[tuple[str, Target]]()
    for servers in (urgent, others):
        for revision in wanted_revisions(status):
            for server in servers:
                target = engine_target(server, revision.recipe, pool.resource.spec, defaults)
                if (
                    target
                    and (revision.id, target) not in listed
                    and (not revision.build_for(target) or _lost_build(revision, target))
                ):
                    listed.add((revision.id, target))
                    yield revision, target, servers is others


def _progress(
    seen: AdapterObservation, pool: PoolView, revision: Revision, target: Target
) -> Build | RunJob | State:
    recipe, store, uploads = revision.recipe, pool.resource.spec.store, seen.uploads
    rules = rules_of(recipe.engine.backend)
    if failure := rules.unbuildable(recipe, target):
        return Build(target=target, failure=failure)
    tasks = build_tasks(recipe, target)
    stored = uploads.get(own_part(recipe, target).key)
    # A shared engine is needed to serve, and an export only to build.
    computing = uploads.get(engine_part(recipe, target).key)
    if isinstance(stored, Stored) and isinstance(computing, Stored):
        return build_from(seen.adapter.name, revision, target, stored, computing, store.uri)
    for each in reversed(tasks):
        if isinstance(finding := uploads.get(each.key), Failure):
            return Build(target=target, failure=finding)

    task, *later = (each for each in tasks if not uploads.get(each.key))
    # A Job that has begun shows that its export was there. It says nothing of another artifact,
    # since a packed adapter is for all targets.
    if task.kind == "exports" or task.key not in uploads:
        task = next((e for e in reversed(later) if e.job(store.uri) in seen.jobs), task)
    name, step = task.job(store.uri), task.step
    job, looked_up = seen.jobs.get(name), all(each.key in uploads for each in tasks)

    if job and job.result and job.result.failure:
        return Build(target=target, failure=job.result.failure, log=log_uri(store.uri, name))
    # Jobs are read before the store, so what a finished one wrote must be there.
    if job and job.result and looked_up:
        message = f"What Job {name} wrote is no longer in {store.uri}."
        return Build(target=target, failure=Failure(reason="StoreIncomplete", message=message))
    if seen.base is None:
        return State("troubled", "BaseModelNotFound", "A build needs the BaseModel.")
    if rules.needs_gpu and awaits_label(target, pool):
        label = pool.resource.spec.targets.gpu_label
        return State("troubled", "GpuUnknown", f"A pod's node does not have the label {label} yet.")
    if job or looked_up:
        node = build_node(target, pool, recipe.engine.backend) if needs_own_builder(step) else None
        return RunJob(name, JobRequest(store=store, step=step), seen.base, node)
    if pool.store_problem:
        return State.troubled_by(pool.store_problem)
    return State("progressing", "Preparing", "Looking for this revision in the store.")
