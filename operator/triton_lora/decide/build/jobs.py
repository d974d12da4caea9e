"""Names Jobs, describes running ones, and picks ended ones that must run again."""

from collections.abc import Mapping, Sequence

from triton_lora.api.model import Model
from triton_lora.decide.build.job_status import QUEUED
from triton_lora.decide.observation import ActionResult, JobView, PoolView
from triton_lora.decide.state import State
from triton_lora.identity.keys import short_fingerprint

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
    """Returns the Jobs that gave up during an outage of the store. They run again after it."""
    failures = {n: job.result.failure for n, job in jobs.items() if job.gave_up and job.result}
    down = pool is not None and pool.store_problem is not None
    return {n for n, failure in failures.items() if down and failure and failure.reason in _OUTAGES}


def outdated_successes(jobs: Mapping[str, JobView], results: Sequence[ActionResult]) -> set[str]:
    """Returns the Jobs that may have to run again, because the store has lost an upload."""
    if not any(each.blame == "stale" for each in results):
        return set()
    built = (job for job in jobs.values() if job.step in ("export", "build"))
    return {job.name for job in built if job.result and not job.result.failure}


def job_state(name: str, step: str, job: JobView | None) -> State:
    if job and job.waiting:
        reason, message = job.waiting.reason, f"Job {name} is waiting: {job.waiting.message}"
        return State("progressing" if reason == QUEUED else "troubled", reason, message, name)
    reason, doing = _REASONS[step]
    return State("progressing", reason, f"Job {name} {doing}.", name)
