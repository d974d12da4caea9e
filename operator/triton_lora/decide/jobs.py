"""Names for Jobs, and how a running one is described."""

from collections.abc import Mapping, Sequence

from triton_lora.api.model import Model
from triton_lora.artifacts.identity import short_fingerprint
from triton_lora.decide.job_reading import QUEUED
from triton_lora.decide.observation import JobView, Outcome, PoolView
from triton_lora.decide.state import State

_REASONS = {
    "snapshot": ("Fetching", "is copying the base model into the store"),
    "inspect": ("Inspecting", "is fetching the adapter and checking it against the base"),
    "export": ("Exporting", "is exporting the base to ONNX, once for all its adapters"),
    "build": ("Building", "is merging the adapter and building the model"),
    "engine": ("Building", "is making the engine, once for all runtime adapters of the base"),
    "pack": ("Building", "is packing the adapter and working out its probes"),
}
# Sources often lie on the store's own server.
_OUTAGES = ("StoreUnreachable", "SourceUnreachable")


def job_name(stem: str, step: str, *identity: Model | str | int | None) -> str:
    """The same work gets the same name, so a repeated create is harmless."""
    # 40 + "-snapshot-" + 12 stays within the 63 characters of the label on a Job's pods.
    return f"{stem[:40].rstrip('-')}-{step}-{short_fingerprint(*identity)}"


def outage_victims(jobs: Mapping[str, JobView], pool: PoolView | None) -> set[str]:
    """Jobs that ran out of tries while the store is down for us too. They start afresh after it."""
    failures = {n: job.result.failure for n, job in jobs.items() if job.gave_up and job.result}
    down = pool is not None and pool.store_problem is not None
    return {n for n, failure in failures.items() if down and failure and failure.reason in _OUTAGES}


def outdone(jobs: Mapping[str, JobView], outcomes: Sequence[Outcome]) -> set[str]:
    """Jobs whose success no longer counts, since what they stored may have to be made again."""
    if not any(each.blame == "stale" for each in outcomes):
        return set()
    built = (name for name in jobs if name.split("-")[-2] in ("export", "build"))
    return {name for name in built if (result := jobs[name].result) and not result.failure}


def job_state(name: str, step: str, job: JobView | None) -> State:
    if job and job.waiting:
        reason, message = job.waiting.reason, f"Job {name} is waiting: {job.waiting.message}"
        return State("progressing" if reason == QUEUED else "troubled", reason, message, name)
    reason, doing = _REASONS[step]
    return State("progressing", reason, f"Job {name} {doing}.", name)
