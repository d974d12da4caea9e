"""Reads a Job's result, or why it is waiting, from the Job and its pods."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from pydantic import ValidationError

from triton_lora.api.conditions import Failure
from triton_lora.api.model import Json
from triton_lora.decide.observation import JobView
from triton_lora.identity.jobs import REFUSED_EXIT_CODE, JobResult
from triton_lora.identity.labels import JOB_LABEL

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
QUEUED = "Queued"

_PRESSURE_EVICTIONS = 5
_POD_DUE = timedelta(seconds=10)
# Some sidecars notice that the Job's container has ended, and exit by themselves.
_SIDECARS_DUE = timedelta(seconds=60)
_STARTING = ("ContainerCreating", "PodInitializing")
_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


def job_end(job: Json) -> Json | None:
    conditions = job.get("status", {}).get("conditions", [])
    ends = (c for c in conditions if c["type"] in ("Complete", "Failed") and c["status"] == "True")
    return next(ends, None)


def has_lost_result(job: Json, pods: Sequence[Json]) -> bool:
    """Whether the pod that held the Job's result is gone, as when its node was removed."""
    end = job_end(job) or {}
    codes = [_exit(pod).get("exitCode") for pod in pods]
    if end.get("type") == "Complete":
        return 0 not in codes
    return end.get("reason") == "PodFailurePolicy" and REFUSED_EXIT_CODE not in codes


def read_job(job: Json, pods: Sequence[Json], attempt: str, now: datetime) -> JobView:
    metadata, pods = job["metadata"], sorted(pods, key=lambda e: e["metadata"]["creationTimestamp"])
    name, step = metadata["name"], metadata.get("labels", {}).get(JOB_LABEL, "")
    view = JobView(name, attempt, uid=metadata.get("uid", ""), step=step)
    # The pod says so about a second before the Job's own status does.
    for pod, exit in zip(pods, map(_exit, pods), strict=True):
        if exit.get("exitCode") in (0, REFUSED_EXIT_CODE) and (result := _result(exit)):
            return replace(view, result=result, running=bool(_sidecars(pod)))
    if failure := _final_failure(name, job, pods, now):
        return replace(view, result=JobResult(failure=failure), gave_up=True)
    running = any("running" in _container_state(pod) for pod in pods[-1:])
    return replace(view, waiting=_waiting(job, pods, now), running=running)


def _final_failure(name: str, job: Json, pods: Sequence[Json], now: datetime) -> Failure | None:
    if end := job_end(job):
        return _last_failure(name, end, pods)
    if pods and (failure := _held_up(name, pods[-1], now)):
        return failure
    # Kubernetes does not count evictions, so a build too big for any node would never end.
    evicted = [pod for pod in pods if pod.get("status", {}).get("reason") == "Evicted"]
    if len(evicted) < _PRESSURE_EVICTIONS:
        return None
    message = (
        f"Job {name} keeps exhausting its node: {evicted[-1]['status'].get('message', '')} "
        "Request what it needs in the BaseModel's build.resources."
    )
    return Failure(reason="Evicted", message=message)


def _container_state(pod: Json) -> Json:
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((each.get("state", {}) for each in statuses if each["name"] == "job"), {})


def _exit(pod: Json) -> Json:
    return dict(_container_state(pod).get("terminated", {}))


def _sidecars(pod: Json) -> list[str]:
    """The other containers that run. Native sidecars are init containers, and not among them."""
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return [e["name"] for e in statuses if e["name"] != "job" and "running" in e.get("state", {})]


def _held_up(name: str, pod: Json, now: datetime) -> Failure | None:
    """Returns a failure if a sidecar keeps an ended try alive, which blocks the next try."""
    ended, sidecars = _exit(pod).get("finishedAt"), _sidecars(pod)
    if not (ended and sidecars) or pod["metadata"].get("deletionTimestamp"):
        return None
    if now - datetime.fromisoformat(ended) < _SIDECARS_DUE:
        return None
    cause = _cause(pod)
    message = (
        f"Job {name} gave up: {cause.message} It cannot try again while its pod's container "
        f"{sidecars[0]} runs: make that a native sidecar, or keep it out with build.podTemplate."
    )
    return Failure(reason=cause.reason, message=message)


def _has_ended(pod: Json) -> bool:
    return bool(_exit(pod)) or pod.get("status", {}).get("phase") == "Failed"


def _pod_condition(pod: Json, type: str, status: str) -> Json | None:
    conditions = pod.get("status", {}).get("conditions", [])
    return next((c for c in conditions if (c["type"], c["status"]) == (type, status)), None)


def _result(exit: Json) -> JobResult | None:
    try:
        return JobResult.model_validate_json(exit.get("message", ""))
    except ValidationError:
        return None


def _cause(pod: Json) -> Failure:
    status, exit = pod.get("status", {}), _exit(pod)
    if disruption := _pod_condition(pod, "DisruptionTarget", "True"):
        message = f"Its pod was evicted or preempted: {disruption.get('message', '')}"
        return Failure(reason="Evicted", message=message)
    if status.get("reason") == "DeadlineExceeded":
        message = "It ran out of time: raise the BaseModel's build.timeout."
        return Failure(reason="DeadlineExceeded", message=message)
    if status.get("reason"):
        message = f"The node ended its pod ({status['reason']}): {status.get('message', '')}"
        return Failure(reason="JobFailed", message=message)
    if exit.get("reason") == "OOMKilled":
        message = "It was killed for lack of memory: raise the BaseModel's build.resources."
        return Failure(reason="OutOfMemory", message=message)
    if (result := _result(exit)) and result.failure:
        return result.failure
    last_line = "".join(exit.get("message", "").strip().splitlines()[-1:])
    return Failure(
        reason="JobFailed", message=f"It exited with {exit.get('exitCode')}. {last_line}"
    )


def _last_failure(name: str, end: Json, pods: Sequence[Json]) -> Failure:
    ended = [pod for pod in pods if _has_ended(pod)]
    if not ended:
        message = f"Job {name} ended ({end.get('reason')}), and its pods are gone."
        return Failure(reason="JobFailed", message=message)
    cause = _cause(ended[-1])
    return Failure(reason=cause.reason, message=f"Job {name} gave up: {cause.message}")


def _waiting(job: Json, pods: Sequence[Json], now: datetime) -> Failure | None:
    if job["spec"].get("suspend"):
        queue = job["metadata"].get("labels", {}).get(QUEUE_LABEL)
        message = (
            f"Kueue has not admitted it from the queue {queue}." if queue else "it is suspended."
        )
        return Failure(reason=QUEUED, message=message)
    if not pods:
        status = job.get("status", {})
        started = datetime.fromisoformat(
            status.get("startTime", job["metadata"]["creationTimestamp"])
        )
        if now - started < _POD_DUE:
            return None
        message = (
            "it has no pod. If none comes, its Events name the quota, policy or account at fault."
        )
        return Failure(reason=QUEUED, message=message)
    pod = pods[-1]
    if _has_ended(pod):
        cause = _cause(pod)
        return Failure(reason=cause.reason, message=f"it will try again. {cause.message}")
    waiting = _container_state(pod).get("waiting")
    if waiting and waiting.get("reason") in _NO_IMAGE:
        # The kubelet's own message changes with every back-off, and each would be a status write.
        image = next(each["image"] for each in pod["spec"]["containers"] if each["name"] == "job")
        message = (
            f"the image {image} cannot be pulled. Push it, check the pull Secrets, "
            "or name another in the chart or in the TritonPool's builders."
        )
        return Failure(reason="ImagePullFailed", message=message)
    if waiting and waiting.get("reason") not in _STARTING:
        message = f"{waiting.get('reason')}: {waiting.get('message', '')}"
        return Failure(reason="PodNotStarting", message=message)
    if unscheduled := _pod_condition(pod, "PodScheduled", "False"):
        return Failure(reason=QUEUED, message=unscheduled.get("message", "it is not scheduled."))
    return None
