"""A BaseModel is ready once the bytes of its source are in the store."""

from dataclasses import dataclass
from datetime import datetime

from triton_lora.api.addresses import parse_address, parse_prefix
from triton_lora.api.base_model import BaseModel, BaseModelStatus, Snapshot
from triton_lora.api.pool import StoreSpec
from triton_lora.api.sources import Source, SourceAccess
from triton_lora.artifacts.identity import short_fingerprint
from triton_lora.artifacts.jobs import Fetch, JobRequest, SnapshotStep
from triton_lora.decide.actions import RunJob
from triton_lora.decide.jobs import job_name, job_state
from triton_lora.decide.observation import BaseObservation, PoolView
from triton_lora.decide.state import State, conditions_for, pool_missing
from triton_lora.decide.tenancy import STORE_TAKEN
from triton_lora.errors import Refusal

SNAPSHOTS_KEPT = 5


@dataclass(frozen=True)
class BaseDecision:
    status: BaseModelStatus
    state: State
    jobs: tuple[RunJob, ...] = ()


def snapshot_of(base: BaseModel, store: StoreSpec) -> Snapshot | None:
    """Found by content, so that an edit elsewhere in the base disturbs no adapter."""
    request = _request(base, store)
    return next((each for each in base.status.snapshots if each.request == request), None)


def decide_base(seen: BaseObservation, now: datetime) -> BaseDecision:
    base = seen.base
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
    update = {
        "observed_generation": base.metadata.generation,
        "conditions": conditions_for(base, decision.state, now),
    }
    return BaseDecision(decision.status.model_copy(update=update), decision.state, decision.jobs)


def _check_addresses(base: BaseModel) -> None:
    parse_address(base.spec.source.uri)
    for allowed in base.spec.allowed_sources or ():
        parse_prefix(allowed.prefix)


def _request(base: BaseModel, store: StoreSpec) -> str:
    source = base.spec.source
    return short_fingerprint(source.uri, source.digest, store.uri, base.retry_token)


def _take_snapshot(seen: BaseObservation, pool: PoolView) -> BaseDecision:
    base, store, status = seen.base, pool.resource.spec.store, seen.base.status
    attempt = short_fingerprint(
        base.metadata.uid, base.metadata.generation, base.retry_token, store
    )
    if attempt != status.attempt:
        status = status.model_copy(update={"attempt": attempt, "failure": None})

    name = job_name(base.name, "snapshot", attempt)
    job = seen.jobs.get(name)
    snapshot = snapshot_of(base, store)
    if snapshot is None and job and (result := job.result):
        if result.digest and result.resolved:
            request = _request(base, store)
            snapshot = Snapshot(request=request, resolved=result.resolved, digest=result.digest)
        else:
            status = status.model_copy(update={"failure": result.failure})

    if snapshot:
        others = [each for each in status.snapshots if each != snapshot]
        status = status.model_copy(update={"snapshots": [snapshot, *others][:SNAPSHOTS_KEPT]})
        return BaseDecision(
            status, State("ready", "Stored", f"{snapshot.resolved} is in the store.")
        )
    if status.failure:
        return BaseDecision(status, State.stalled_by(status.failure))
    if pool.store_problem and job is None:
        return BaseDecision(status, State.troubled_by(pool.store_problem))

    source = base.spec.source
    fetch = Fetch(
        source=Source(uri=source.uri, digest=source.digest),
        access=SourceAccess(
            secret_ref=source.secret_ref, endpoint=source.endpoint, region=source.region
        ),
    )
    run = RunJob(name, JobRequest(store=store, step=SnapshotStep(fetch=fetch)), base)
    return BaseDecision(status, job_state(name, "snapshot", job), (run,))
