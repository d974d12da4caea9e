"""A BaseModel is ready once the bytes of its source are in the store."""

from dataclasses import dataclass, replace
from datetime import datetime

from triton_lora.api.addresses import parse_address, parse_prefix
from triton_lora.api.base_model import BaseModel, BaseModelStatus, Snapshot
from triton_lora.api.conditions import READY, Failure
from triton_lora.api.pool import StoreSpec
from triton_lora.api.sources import Source, SourceAccess, has_hidden_query, hide_query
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
from triton_lora.identity.needs import Need

SNAPSHOTS_KEPT = 5
FILES_LOST = "FilesLost"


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


def is_lost(base: BaseModel, store: StoreSpec) -> bool:
    snapshot = snapshot_of(base, store)
    return bool(snapshot and snapshot.lost)


def base_needs(base: BaseModel, store: StoreSpec) -> list[Need]:
    snapshot = snapshot_of(base, store)
    return [Need("bases", snapshot.digest)] if snapshot else []


def earlier_snapshot_step(base: BaseModel, digest: str) -> SnapshotStep | None:
    """Returns the request that fetches a snapshot again which the spec no longer asks for."""
    snapshot = next((each for each in base.status.snapshots if each.digest == digest), None)
    if snapshot is None:
        return None
    then, now = parse_address(snapshot.resolved), parse_address(base.spec.source.uri)
    # The spec's credentials must not go to a server that only the earlier address names.
    names_server = then.scheme in ("https", "oci")
    is_alike = then.scheme == now.scheme and not (names_server and then.root != now.root)
    earlier = snapshot.source or Source(uri=snapshot.resolved)
    # Status hides the query of an address, so only the spec can supply it.
    if hide_query(base.spec.source.uri) == earlier.uri:
        earlier = earlier.replace(uri=base.spec.source.uri)
    if has_hidden_query(earlier.uri):
        return None
    fetch = Fetch(
        source=earlier.at(snapshot.resolved).replace(digest=digest),
        access=_access(base) if is_alike else SourceAccess(),
    )
    return SnapshotStep(fetch=fetch, room=FIRST_ROOM + snapshot.size if snapshot.size else None)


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
    if all(each.source for each in base.status.snapshots):
        return base.status.snapshots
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
    # A Job that stored what is missing now must run again.
    digests = {name: job.result.digest for name, job in seen.jobs.items() if job.result}
    lost |= {n for n, e in digests.items() if e and Need("bases", e).path in (seen.missing or ())}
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
    if snapshot and seen.missing is not None:
        snapshot = snapshot.replace(
            lost=Need("bases", snapshot.digest).path in seen.missing or None
        )
    elif snapshot is None and pinned and (pinned.digest in seen.stored or pinned.lost):
        snapshot = pinned.replace(
            request=request,
            source=source,
            rules=None if pinned.note else pinned.rules,
            lost=pinned.digest not in seen.stored or None,
        )
    if (
        (snapshot is None or snapshot.lost or _is_outdated(snapshot))
        and job
        and (result := job.result)
    ):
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
            is_stored = snapshot and not snapshot.lost
            failure = result.failure if is_stored else _explained(result.failure, pinned)
            status = status.replace(failure=failure)

    stored = None
    if snapshot:
        others = [each for each in _snapshots(base, store) if each.source != snapshot.source]
        status = status.replace(snapshots=[snapshot, *others][:SNAPSHOTS_KEPT])
        message = f"{snapshot.resolved} is in the store. {snapshot.note or ''}"
        stored = State("ready", "Stored", message.rstrip())
        if snapshot.lost:
            stored = None
        elif not _is_outdated(snapshot):
            return BaseDecision(status.replace(failure=None), stored)
    if status.failure:
        return BaseDecision(status, State.stalled_by(status.failure))
    if pool.store_problem and job is None:
        return BaseDecision(status, stored or State.troubled_by(pool.store_problem))
    step = _snapshot_step(base, pinned, _disk_for(status, pinned))
    run = RunJob(name, JobRequest(store=store, step=step), base)
    state = stored or job_state(name, "snapshot", job)
    if snapshot and snapshot.lost:
        state = State("troubled", FILES_LOST, f"The store has lost its files. {state.message}")
    return BaseDecision(status, state, (run,))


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
    source, completes = _source(base), None
    if pinned and _is_outdated(pinned):
        source, completes = source.at(pinned.resolved), pinned.digest
    elif pinned:
        source = source.at(pinned.resolved).replace(digest=pinned.digest)
    fetch = Fetch(source=source, access=_access(base))
    return SnapshotStep(fetch=fetch, completes=completes, room=room)


def _access(base: BaseModel) -> SourceAccess:
    spec = base.spec.source
    return SourceAccess(secret_ref=spec.secret_ref, endpoint=spec.endpoint, region=spec.region)


def _explained(failure: Failure | None, pinned: Snapshot | None) -> Failure | None:
    if not (failure and pinned):
        return failure
    message = (
        f"{failure.message} The store lacks the files that this BaseModel was pinned to. Put them "
        "back at the source, and retry."
    )
    if failure.reason == "DigestMismatch":
        message += (
            " To move every adapter to the files that are there now, set source.digest to theirs."
        )
    return Failure(reason=failure.reason, message=message)
