"""What a Job and its pods say, in the words that status needs."""

from collections.abc import Sequence

from pydantic import ValidationError

from triton_lora.api.conditions import Failure
from triton_lora.api.model import Json
from triton_lora.artifacts.jobs import REFUSED_EXIT_CODE, JobResult
from triton_lora.decide.observation import JobView

_STARTING = ("ContainerCreating", "PodInitializing")


def job_end(job: Json) -> Json | None:
    conditions = job.get("status", {}).get("conditions", [])
    ends = (c for c in conditions if c["type"] in ("Complete", "Failed") and c["status"] == "True")
    return next(ends, None)


def read_job(job: Json, pods: Sequence[Json], claim: str) -> JobView:
    name = job["metadata"]["name"]
    pods = sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])
    exits = [state for pod in pods if (state := _container_state(pod).get("terminated"))]
    # The pod says so about a second before the Job's own status does.
    for exit in exits:
        if exit["exitCode"] in (0, REFUSED_EXIT_CODE) and (result := _result(exit)):
            return JobView(name, claim, result)
    if end := job_end(job):
        return JobView(
            name, claim, JobResult(failure=_last_failure(name, end, exits)), gave_up=True
        )
    return JobView(name, claim, waiting=_waiting(job, pods, exits))


def _container_state(pod: Json) -> Json:
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((each.get("state", {}) for each in statuses if each["name"] == "job"), {})


def _result(exit: Json) -> JobResult | None:
    try:
        return JobResult.model_validate_json(exit.get("message", ""))
    except ValidationError:
        return None


def _cause(exit: Json) -> Failure:
    if (result := _result(exit)) and result.failure:
        return result.failure
    if exit.get("reason") == "OOMKilled":
        return Failure(reason="OutOfMemory", message="It ran out of memory.")
    last_line = "".join(exit.get("message", "").strip().splitlines()[-1:])
    return Failure(reason="JobFailed", message=f"It exited with {exit['exitCode']}. {last_line}")


def _last_failure(name: str, end: Json, exits: Sequence[Json]) -> Failure:
    if not exits:
        message = f"Job {name} ended ({end.get('reason')}), and its pods are gone."
        return Failure(reason="JobFailed", message=message)
    cause = _cause(exits[-1])
    return Failure(reason=cause.reason, message=f"Job {name} gave up: {cause.message}")


def _waiting(job: Json, pods: Sequence[Json], exits: Sequence[Json]) -> str | None:
    if job["spec"].get("suspend"):
        return "it is suspended."
    if not pods:
        return None
    state = _container_state(pods[-1])
    if "terminated" in state:
        return f"it will try again. {_cause(exits[-1]).message}"
    if (waiting := state.get("waiting")) and waiting.get("reason") not in _STARTING:
        return f"{waiting.get('reason')}: {waiting.get('message', '')}"
    for condition in pods[-1].get("status", {}).get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return str(condition.get("message", condition.get("reason")))
    return None
