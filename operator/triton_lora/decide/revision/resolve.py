"""From a spec to a revision: found in the history, or worked out by an inspect Job."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from triton_lora.api.adapter import AdapterStatus, Origin, PinnedSamples, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import STALLED
from triton_lora.api.model import parse_duration
from triton_lora.api.serving import ServingSettings
from triton_lora.api.sources import Source, hide_query
from triton_lora.backends.registry import rules_of
from triton_lora.decide.actions import RunJob
from triton_lora.decide.base import is_being_completed, is_lost, snapshot_of
from triton_lora.decide.build.jobs import job_name, job_state
from triton_lora.decide.build.targets import engine_settings
from triton_lora.decide.credentials import has_new_credentials
from triton_lora.decide.observation import AdapterObservation, PoolView
from triton_lora.decide.ownership import STORE_TAKEN, place_of
from triton_lora.decide.revision.allowed_sources import (
    CredentialsWithheld,
    fetch_of,
    permitted_fetch,
)
from triton_lora.decide.revision.corrections import (
    as_inspected,
    check_sources_again,
    correction_step,
    is_correction_due,
    with_completion,
)
from triton_lora.decide.revision.rejections import rejections_of_candidate
from triton_lora.decide.state import State, did_you_mean, failure_of, pool_missing
from triton_lora.errors import Refusal
from triton_lora.identity.definitions import INSPECTION_RULES
from triton_lora.identity.jobs import HubModel, InspectStep, JobRequest, JobResult, StackedFetch
from triton_lora.identity.keys import revision_id, short_fingerprint


@dataclass(frozen=True)
class Resolution:
    status: AdapterStatus
    pending: State | None = None
    """Why it is not yet known what the spec asks for."""
    jobs: tuple[RunJob, ...] = ()
    wake_at: datetime | None = None


@dataclass(frozen=True)
class DesiredRevision:
    """What the specs of the adapter and its base ask for."""

    request: str
    serving: ServingSettings
    origin: Origin

    def is_met_by(self, revision: Revision | None) -> bool:
        return revision is not None and (revision.request, revision.serving) == (
            self.request,
            self.serving,
        )

    def find_among(self, revisions: Sequence[Revision]) -> Revision | None:
        """Returns the newest revision for this request, with the desired serving settings."""
        found = next((each for each in revisions if each.request == self.request), None)
        if found is None or self.is_met_by(found):
            return found
        id = revision_id(found.recipe, self.serving, found.samples)
        builds = next((each.builds for each in revisions if each.id == id), [])
        return found.replace(id=id, serving=self.serving, builds=builds, serving_since=None)


def resolve(seen: AdapterObservation, now: datetime) -> Resolution:
    adapter, base, pool = seen.adapter, seen.base, seen.pool
    if base is None:
        name = adapter.spec.base_model
        hint = did_you_mean(name, seen.base_names)
        message = f"Waiting for the BaseModel {name} to be created.{hint}"
        return _unresolved(seen, State("troubled", "BaseModelNotFound", message))
    if pool is None:
        return _unresolved(seen, pool_missing(base.spec.pool))
    try:
        _check_pool(base, pool)
        withheld = _withheld_credentials(seen, base, pool)
        step = _inspect_step(seen, base, pool)
    except Refusal as refusal:
        return _unresolved(seen, State.stalled_by(refusal))
    if step is None:
        return _unresolved(seen, State.stalled_by(withheld) if withheld else _base_state(base))

    store, allowed = pool.resource.spec.store, pool.resource.spec.allowed_sources or ()
    source, samples = step.fetch.source, adapter.spec.samples
    stack = step.stack or []
    # The mode shows in the engine's settings. Later fields count only where they are set.
    later = [part for each in stack for part in (each.fetch.source, each.options)]
    request = short_fingerprint(
        *(source, samples, step.base, step.options, step.task, step.engine, store.uri),
        *later,
        *(["scalePerRequest"] if step.scale_per_request else []),
    )
    # Any edit counts, because it may have brought the credentials or the builder that was missing.
    wave = short_fingerprint(
        base.metadata.generation, base.retry_token, store, *pool.resource.spec.builders, *allowed
    )
    stacked = [each.fetch.source for each in stack] or None
    origin = Origin(base_model=base.name, source=source, samples=samples, stack=stacked)
    attempt, desired = (
        _attempt(seen, request, wave),
        DesiredRevision(request, base.spec.serving, origin),
    )
    status = adapter.status
    if status.candidate is None and has_new_credentials(status, seen.secrets):
        status = status.replace(attempt=None)
    secrets = status.secrets if attempt == status.attempt else seen.secrets
    status = _start_attempt(status, attempt, desired, pool).replace(wave=wave, secrets=secrets)
    if withheld and not _is_resolved(status, desired):
        return _unresolved(seen, State.stalled_by(withheld))
    # A correction needs only the stored files, and so no credentials.
    if withheld and not is_correction_due(status):
        return Resolution(status.replace(source_failure=failure_of(withheld)))
    return _inspect(seen, base, pool, status, step, desired, now)


def _is_resolved(status: AdapterStatus, desired: DesiredRevision) -> bool:
    """Whether this attempt knows already what the spec leads to."""
    return bool(status.candidate or status.failure or desired.is_met_by(status.current))


def _inspect(
    seen: AdapterObservation,
    base: BaseModel,
    pool: PoolView,
    status: AdapterStatus,
    step: InspectStep,
    desired: DesiredRevision,
    now: datetime,
) -> Resolution:
    """Runs an inspect Job where one is due, and takes its result.

    It is due for a new spec, for a followed source at its interval, and for a correction.
    """
    adapter, store, is_resolved = (
        seen.adapter,
        pool.resource.spec.store,
        _is_resolved(status, desired),
    )
    interval = adapter.spec.source.interval
    due = status.resolved_at + parse_duration(interval) if interval and status.resolved_at else None
    corrected = status.current if is_resolved and is_correction_due(status) else None
    if is_resolved and not corrected and (due is None or now < due):
        return Resolution(status, wake_at=due)
    if is_being_completed(base, store) or is_lost(base, store):
        return Resolution(status, None if is_resolved else _base_state(base))
    if corrected:
        step = correction_step(step, corrected)
    elif not is_resolved:
        step = step.replace(pinned=_pinned_digest(seen, status))
    step = _with_pinned_sources(with_completion(step, status), status, is_followed=bool(interval))

    name = next_inspect_job(adapter.name, status)
    job = seen.jobs.get(name)
    if job and job.result:
        # If a followed source is unreachable, what it gave last time goes on serving.
        unreached = job.result.failure if is_resolved and not corrected and job.gave_up else None
        if not unreached:
            status = _take_result(status, job.result, step, desired)
        status = status.replace(resolved_at=now, source_failure=unreached)
        return Resolution(status, wake_at=now + parse_duration(interval) if interval else None)

    if pool.store_problem and job is None:
        resolution = Resolution(status, State.troubled_by(pool.store_problem))
    else:
        run = RunJob(name, JobRequest(store=store, step=step), base)
        resolution = Resolution(status, job_state(name, "inspect", job), (run,))
    # Checking a followed source again leaves the adapter Ready, unless the bytes differ.
    return replace(resolution, pending=None) if is_resolved else resolution


def next_inspect_job(adapter: str, status: AdapterStatus) -> str:
    """Returns the name of the one inspect Job whose result this status would still take."""
    checked = status.resolved_at.isoformat() if status.resolved_at else None
    identity = (status.attempt, checked, INSPECTION_RULES, *filter(None, [status.secrets]))
    return job_name(adapter, "inspect", *identity)


def _attempt(seen: AdapterObservation, *more: str | int) -> str:
    adapter = seen.adapter
    return short_fingerprint(adapter.metadata.uid, adapter.status.acknowledged.edits, *more)


def _unresolved(seen: AdapterObservation, state: State) -> Resolution:
    """Gives up the candidate. What serves goes on serving."""
    return Resolution(_start_attempt(seen.adapter.status, _attempt(seen), None, seen.pool), state)


def _check_pool(base: BaseModel, pool: PoolView) -> None:
    if (problem := pool.store_problem) and problem.reason == STORE_TAKEN:
        raise Refusal(problem.reason, f"TritonPool {pool.resource.name}: {problem.message}")
    if pool.resource.name != base.spec.pool:
        raise Refusal(
            "PoolChanged",
            f"The adapter serves on the pool {pool.resource.name}, but the BaseModel {base.name} "
            f"names {base.spec.pool}. To move it, delete it and create it again.",
        )


def _withheld_credentials(
    seen: AdapterObservation, base: BaseModel, pool: PoolView
) -> Refusal | None:
    """Returns why no Job may read the adapter's sources. Stored files need no credentials."""
    try:
        for source in seen.adapter.spec.sources:
            permitted_fetch(source, base, pool.resource)
    except CredentialsWithheld as refusal:
        return refusal
    return None


def _inspect_step(seen: AdapterObservation, base: BaseModel, pool: PoolView) -> InspectStep | None:
    spec, store = seen.adapter.spec, pool.resource.spec.store
    fetch = fetch_of(spec.source, base, pool.resource)
    samples = fetch_of(spec.samples, base, pool.resource) if spec.samples else None
    is_runtime = spec.mode == "Runtime"
    engine = engine_settings(base, is_runtime, seen.defaults)
    rules, current = rules_of(engine.backend), seen.adapter.status.current
    rules.require_servable(engine, pool.resource)
    if spec.scale_per_request and (rules.generates_text or not is_runtime):
        raise Refusal(
            "InvalidOptions",
            "scalePerRequest needs mode: Runtime, on the backend tensorrt or onnxruntime. Set "
            "those, or remove it.",
        )
    stack = [
        StackedFetch(
            fetch=fetch_of(each.source, base, pool.resource),
            pinned=pinned_entry(each.source, seen.adapter.status),
            options=spec.options_of(each),
        )
        for each in spec.stack or ()
    ]
    if (snapshot := snapshot_of(base, store)) is None:
        return None
    # No Job inspects a revision that already serves, so check it here.
    if current and current.recipe.base == snapshot.digest:
        rules.require_safe(engine, current)
    return InspectStep(
        fetch=fetch,
        samples=samples,
        base=snapshot.digest,
        must_be_trained_on=None if spec.allow_other_base else _hub_model(base),
        options=spec.options_of(spec),
        task=base.spec.task,
        engine=engine,
        mode="Runtime" if is_runtime else None,
        stack=stack or None,
        scale_per_request=spec.scale_per_request or None,
    )


def _hub_model(base: BaseModel) -> HubModel | None:
    source = base.spec.source
    is_on_hub = source.uri.startswith("hf://")
    return HubModel(uri=source.uri, endpoint=source.endpoint) if is_on_hub else None


def _base_state(base: BaseModel) -> State:
    stalled = base.status.condition(STALLED)
    if stalled and stalled.observed_generation == base.metadata.generation:
        return State("stalled", "BaseModelStalled", f"BaseModel {base.name}: {stalled.message}")
    return State(
        "progressing", "WaitingForBase", f"Waiting for the BaseModel {base.name} to be ready."
    )


def _start_attempt(
    status: AdapterStatus, attempt: str, desired: DesiredRevision | None, pool: PoolView | None
) -> AdapterStatus:
    """Starts a new attempt if `attempt` has changed: forgets failures and picks a candidate."""
    if pool:
        name, store = pool.resource.name, place_of(pool.resource).uri
        # A pool that was only renamed has all that the history refers to.
        if status.pool != name and status.store != store:
            status = AdapterStatus(
                acknowledged=status.acknowledged,
                rejection=status.rejection,
                earlier_rejections=status.earlier_rejections,
            )
        status = status.replace(pool=name, store=store)
    if attempt == status.attempt:
        return status
    history = [_without_failures(each) for each in check_sources_again(status.history)]
    is_sound = not status.failure or rejections_of_candidate(status)
    under_way = [status.candidate] if status.candidate and is_sound else []
    candidate = desired.find_among(under_way + history) if desired else None
    if history and candidate is history[0]:
        candidate = None
    return status.replace(
        attempt=attempt,
        failure=None,
        source_failure=None,
        faults=[],
        history=history,
        candidate=candidate and _without_failures(candidate),
    )


def _without_failures(revision: Revision) -> Revision:
    builds = (build.retried() if build.failure else build for build in revision.builds)
    return revision.replace(builds=list(filter(None, builds)))


def _with_pinned_sources(
    step: InspectStep, status: AdapterStatus, is_followed: bool
) -> InspectStep:
    """Says where pinned files came from, so that a loss lets no overwritten ones in."""

    def pinned_at(asked: InspectStep | StackedFetch) -> Source | None:
        for revision in status.history:
            if asked.pinned and asked.pinned in revision.recipe.adapters:
                return revision.pin(asked.fetch.source, asked.pinned)
        return None

    stack = [each.replace(pinned_at=pinned_at(each)) for each in step.stack or ()]
    return step.replace(pinned_at=None if is_followed else pinned_at(step), stack=stack or None)


def _pinned_digest(seen: AdapterObservation, status: AdapterStatus) -> str | None:
    """Returns the digest that the address is pinned to, so that other edits do not move it."""
    source = seen.adapter.spec.source
    uri = hide_query(source.uri)
    served = [(each.source, each.recipe.adapter) for each in status.history]
    rejected = [(each.adapter_source, each.adapter_digest) for each in status.rejections]
    for address, digest in (*served, *rejected):
        if address == uri and source.digest in (None, digest):
            return digest
    return None


def pinned_entry(source: Source, status: AdapterStatus) -> str | None:
    """Returns the digest that the address of an entry of the stack is pinned to."""
    for each in status.history:
        sources = (each.origin and each.origin.stack) or ()
        for earlier, entry in zip(sources, each.recipe.stack or (), strict=False):
            if earlier.uri == hide_query(source.uri) and source.digest in (None, entry.adapter):
                return entry.adapter
    return None


def _take_result(
    status: AdapterStatus, result: JobResult, step: InspectStep, desired: DesiredRevision
) -> AdapterStatus:
    if not (result.digest and result.fit):
        return status.replace(failure=result.failure, candidate=None)
    recipe = step.recipe(result)
    samples = status.current.samples if step.keeps_samples and status.current else None
    if (asked := desired.origin.samples) and result.samples_digest and result.samples_key:
        samples = PinnedSamples(
            digest=result.samples_digest, key=result.samples_key, tolerance=asked.tolerance
        )
    id = revision_id(recipe, desired.serving, samples)
    if status.candidate and status.candidate.id == id:
        return status
    if status.current and (status.current.request, status.current.id) == (desired.request, id):
        current = status.current
        if is_correction_due(status):
            current = as_inspected(current, step, result, status)
        history = [current, *status.history[1:]]
        return status.replace(failure=None, candidate=None, history=history)
    earlier = (each.resolved for each in status.history if each.recipe.adapter == result.digest)
    known = {k: v for each in status.history for k, v in (each.pins or {}).items()}
    pins = {each: known[each] for each in result.stack or () if each in known} | (result.pins or {})
    if samples and samples.digest in known:
        pins.setdefault(samples.digest, known[samples.digest])
    candidate = Revision(
        id=id,
        request=desired.request,
        source=step.fetch.source.uri,
        resolved=result.resolved or next(earlier, step.fetch.source.uri),
        pins=pins or None,
        origin=desired.origin,
        recipe=recipe,
        serving=desired.serving,
        samples=samples,
    )
    candidate = as_inspected(candidate, step, result, status)
    return status.replace(failure=None, candidate=candidate)
