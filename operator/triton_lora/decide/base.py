"""A BaseModel is ready once the bytes of its source are in the store."""

from dataclasses import dataclass, replace
from datetime import datetime

from triton_lora.api.addresses import parse_address, parse_prefix
from triton_lora.api.base_model import BaseModel, BaseModelStatus, Snapshot
from triton_lora.api.conditions import READY, Failure
from triton_lora.api.pool import StoreSpec
from triton_lora.api.sources import Source, SourceAccess
from triton_lora.decide.actions import RunJob
from triton_lora.decide.build.jobs import job_name, job_state, outage_victims
from triton_lora.decide.build.resources import FIRST_ROOM
from triton_lora.decide.credentials import has_new_credentials
from triton_lora.decide.observation import BaseObservation, PoolView
from triton_lora.decide.ownership import STORE_TAKEN
from triton_lora.decide.state import State, conditions_for, pool_missing
from triton_lora.errors import Refusal
from triton_lora.identity.definitions import SOURCE_RULES
from triton_lora.identity.jobs import Fetch, JobRequest, SnapshotStep
from triton_lora.identity.keys import short_fingerprint

SNAPSHOTS_KEPT = 5


@dataclass(frozen=True)
class BaseDecision:
    status: BaseModelStatus
    state: State
    jobs: tuple[RunJob, ...] = ()
    discard: frozenset[str] = frozenset()
    """Ended Jobs to delete, so that they can run again."""


def snapshot_of(base: BaseModel, store: StoreSpec) -> Snapshot | None:
    """Returns the snapshot of the spec's source. Other edits of the base do not affect it."""
    pinned = _pinned(base, store)
    return pinned if pinned and pinned.request == _request(base, store) else None


def is_being_completed(base: BaseModel, store: StoreSpec) -> bool:
    """Whether a Job is adding files that an earlier release left out of the snapshot."""
    snapshot = snapshot_of(base, store)
    has_failed = base.status.failure and base.status.attempt == _attempt(base, store)
    return bool(snapshot and _is_outdated(snapshot) and not has_failed)


def _is_outdated(snapshot: Snapshot) -> bool:
    return (snapshot.rules or 1) < SOURCE_RULES


def digest_to_confirm(base: BaseModel, store: StoreSpec) -> str | None:
    """Returns the digest to look up in the store, as after a retry. If found, no Job runs."""
    pinned = _pinned(base, store)
    return pinned.digest if pinned and snapshot_of(base, store) is None else None


def _pinned(base: BaseModel, store: StoreSpec) -> Snapshot | None:
    """Returns the snapshot that the source is pinned to, even if its branch has moved since."""
    source, snapshots = _source(base).recorded(), _snapshots(base, store)
    same = (each for each in snapshots if each.source == source)
    fitting = (
        each
        for each in snapshots
        if each.source and each.source.uri == source.uri and source.digest in (None, each.digest)
    )
    return next(same, None) or next(fitting, None)


def _snapshots(base: BaseModel, store: StoreSpec) -> list[Snapshot]:
    """Returns the snapshots. Those of 0.2 lack their source, which is filled in if known."""
    source, ready = _source(base), base.status.condition(READY)
    is_unedited = ready and (ready.status, ready.observed_generation) == (
        "True",
        base.metadata.generation,
    )
    requests = {_request(base, store), _request(base, store, is_retried=False)}
    return [
        each.replace(source=source.recorded())
        if each.source is None and (each.request in requests or (index == 0 and is_unedited))
        else each
        for index, each in enumerate(base.status.snapshots)
    ]


def decide_base(seen: BaseObservation, now: datetime) -> BaseDecision:
    base, lost = seen.base, frozenset(outage_victims(seen.jobs, seen.pool))
    seen = replace(seen, jobs={name: job for name, job in seen.jobs.items() if name not in lost})
    if seen.pool is None:
        decision = BaseDecision(base.status, pool_missing(base.spec.pool))
    elif (problem := seen.pool.store_problem) and problem.reason == STORE_TAKEN:
        decision = BaseDecision(base.status, State.stalled_by(problem))
    else:
        try:
            _check_addresses(base)
            decision = _take_snapshot(seen, seen.pool)
        except Refusal as refusal:
            decision = BaseDecision(base.status, State.stalled_by(refusal))
    status = decision.status.replace(
        observed_generation=base.metadata.generation,
        conditions=conditions_for(base, decision.state, now),
    )
    return replace(decision, status=status, discard=lost)


def _check_addresses(base: BaseModel) -> None:
    parse_address(base.spec.source.uri)
    for allowed in base.spec.allowed_sources or ():
        parse_prefix(allowed.prefix)


def _source(base: BaseModel) -> Source:
    return Source(uri=base.spec.source.uri, digest=base.spec.source.digest)


def _request(base: BaseModel, store: StoreSpec, is_retried: bool = True) -> str:
    """Fingerprints the source and the store. A retry changes it, so lost files come back."""
    source, retry = base.spec.source, base.retry_token if is_retried else ""
    return short_fingerprint(source.uri, source.digest, store.uri, retry)


def _attempt(base: BaseModel, store: StoreSpec) -> str:
    metadata = base.metadata
    return short_fingerprint(
        metadata.uid, metadata.generation, base.retry_token, store, SOURCE_RULES
    )


def _take_snapshot(seen: BaseObservation, pool: PoolView) -> BaseDecision:
    base, store, status = seen.base, pool.resource.spec.store, seen.base.status
    attempt = _attempt(base, store)
    if attempt != status.attempt or has_new_credentials(status, seen.secrets):
        status = status.replace(
            attempt=attempt, secrets=seen.secrets, failure=None, source_size=None
        )

    status, name = _snapshot_job(seen, status)
    job = seen.jobs.get(name)
    snapshot, pinned = snapshot_of(base, store), _pinned(base, store)
    request, source = _request(base, store), _source(base).recorded()
    if snapshot is None and pinned and pinned.digest in seen.stored:
        snapshot = pinned.replace(
            request=request, source=source, rules=None if pinned.note else pinned.rules
        )
    if (snapshot is None or _is_outdated(snapshot)) and job and (result := job.result):
        if result.digest and (resolved := result.resolved or (pinned.resolved if pinned else None)):
            first = (pinned.completed_from or pinned.digest) if pinned else None
            snapshot = Snapshot(
                request=request,
                source=source,
                resolved=resolved,
                digest=result.digest,
                size=result.size,
                parameters=result.parameters,
                rules=SOURCE_RULES,
                completed_from=None if first == result.digest else first,
                note=" ".join(result.notes) or None,
            )
        else:
            failure = result.failure if snapshot else _explained(result.failure, pinned)
            status = status.replace(failure=failure)

    stored = None
    if snapshot:
        others = [each for each in _snapshots(base, store) if each.source != snapshot.source]
        status = status.replace(snapshots=[snapshot, *others][:SNAPSHOTS_KEPT])
        message = f"{snapshot.resolved} is in the store. {snapshot.note or ''}"
        stored = State("ready", "Stored", message.rstrip())
        if not _is_outdated(snapshot):
            return BaseDecision(status.replace(failure=None), stored)
    if status.failure:
        return BaseDecision(status, State.stalled_by(status.failure))
    if pool.store_problem and job is None:
        return BaseDecision(status, stored or State.troubled_by(pool.store_problem))
    step = _snapshot_step(base, pinned, _disk_for(status, pinned))
    run = RunJob(name, JobRequest(store=store, step=step), base)
    return BaseDecision(status, stored or job_state(name, "snapshot", job), (run,))


def _snapshot_job(seen: BaseObservation, status: BaseModelStatus) -> tuple[BaseModelStatus, str]:
    """Returns the status and the Job's name. A Job with too little disk gets a successor."""
    while True:
        further = [each for each in (status.source_size, status.secrets) if each]
        name = job_name(seen.base.name, "snapshot", status.attempt, *further)
        result = job.result if (job := seen.jobs.get(name)) else None
        if not (result and result.needs_room and result.needs_room > (status.source_size or 0)):
            return status, name
        status = status.replace(source_size=result.needs_room)


def _disk_for(status: BaseModelStatus, pinned: Snapshot | None) -> int:
    """Returns the disk to ask for, with a margin for a source that has grown."""
    return FIRST_ROOM + (status.source_size or (pinned and pinned.size) or 0)


def _snapshot_step(base: BaseModel, pinned: Snapshot | None, room: int) -> SnapshotStep:
    """Returns the Job's request. It fetches pinned files by commit, or else checks the digest."""
    source, spec, completes = _source(base), base.spec.source, None
    if pinned and _is_outdated(pinned):
        source, completes = source.at(pinned.resolved), pinned.digest
    elif pinned:
        source = source.at(pinned.resolved).replace(digest=pinned.digest)
    access = SourceAccess(secret_ref=spec.secret_ref, endpoint=spec.endpoint, region=spec.region)
    return SnapshotStep(fetch=Fetch(source=source, access=access), completes=completes, room=room)


def _explained(failure: Failure | None, pinned: Snapshot | None) -> Failure | None:
    if not (failure and pinned and failure.reason == "DigestMismatch"):
        return failure
    message = (
        f"{failure.message} The store lacks the files that this BaseModel was pinned to. To move "
        "every adapter to the files that are there now, set source.digest to theirs."
    )
    return Failure(reason=failure.reason, message=message)
