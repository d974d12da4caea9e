"""The operator's Prometheus metrics.

Counters and histograms have labels from fixed sets only. Gauges that name an object are computed
from its last status at each scrape, so they disappear with the object.
"""

import time
from collections import Counter as Tally
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import product
from typing import NamedTuple

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from triton_lora.api.adapter import AdapterStatus
from triton_lora.api.conditions import Status
from triton_lora.api.crds import KINDS
from triton_lora.api.model import Json
from triton_lora.api.pool import PoolStatus
from triton_lora.decide.actions import MakeUnready, ReplicaAction, Stage, Switch, Unload, Withdraw
from triton_lora.identity.labels import JOB_LABEL
from triton_lora.identity.layout import job_of_log

ObjectKey = tuple[str, str, str]
"""A kind, a namespace and a name."""

disable_created_metrics()  # type: ignore[no-untyped-call]

_KINDS = [each.kind for each in KINDS]
_JOB_STEPS = ("snapshot", "inspect", "export", "build")
_ACTIONS: dict[type, str] = {
    Stage: "stage",
    Switch: "flip",
    Unload: "unload",
    Withdraw: "withdraw",
    MakeUnready: "unmark",
}
_RESULTS = ("succeeded", "failed")
_QUICK = (0.01, 0.05, 0.25, 1, 5, 30, 120, 600)
_SLOW = (2, 5, 15, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200)


def _counter(name: str, help: str, **labels: tuple[str, ...] | list[str]) -> Counter:
    """Every series starts at 0, or `increase` would miss its first event."""
    counter = Counter(f"triton_lora_{name}", help, labels)
    for values in product(*labels.values()):
        counter.labels(*values)
    return counter


LEADER = Gauge("triton_lora_leader", "1 on the replica that holds the Lease.")
WORKING = Gauge("triton_lora_working", "1 once the leader has found its CRDs and its rights.")
NAMESPACE_SERVED = Gauge(
    "triton_lora_namespace_served", "0 for a listed namespace without rights.", ["namespace"]
)
QUEUE_DEPTH = Gauge("triton_lora_queue_depth", "Objects that wait for a reconcile.")
QUEUE_RUNNING = Gauge("triton_lora_queue_running", "Reconciles under way.")
QUEUE_WAIT = Histogram(
    "triton_lora_queue_wait_seconds", "From a wake to its reconcile.", buckets=_QUICK
)
RECONCILES = _counter(
    "passes", "Reconciles.", kind=_KINDS, result=(*_RESULTS, "conflict", "outage")
)
RECONCILE_SECONDS = Histogram(
    "triton_lora_pass_seconds", "A reconcile's time.", ["kind"], buckets=_QUICK
)
JOBS_CREATED = _counter("jobs_created", "Jobs created.", step=_JOB_STEPS)
_JOBS_ENDED = _counter("jobs_ended", "Jobs that ran to an end.", step=_JOB_STEPS, result=_RESULTS)
_JOB_SECONDS = Histogram(
    "triton_lora_job_seconds", "From a Job's creation to its success.", ["step"], buckets=_SLOW
)
_ROLLOUTS = _counter(
    "rollouts", "Rollouts that ended.", outcome=(*_RESULTS, "aborted", "superseded")
)
_ROLLOUT_SECONDS = Histogram(
    "triton_lora_rollout_seconds", "From a revision's inspection to its takeover.", buckets=_SLOW
)
_ARTIFACTS = _counter(
    "artifacts", "Where adapters got their models from.", source=("job", "store", "history")
)
_ACTIONS_ENDED = _counter(
    "replica_steps", "Steps on replicas.", step=list(_ACTIONS.values()), result=_RESULTS
)
_ACTION_SECONDS = Histogram(
    "triton_lora_replica_step_seconds", "A successful step's time.", ["step"], buckets=_QUICK
)


@contextmanager
def replica_action(action: ReplicaAction) -> Iterator[None]:
    name, started = _ACTIONS[type(action)], time.monotonic()
    try:
        yield
    except Exception:
        _ACTIONS_ENDED.labels(name, "failed").inc()
        raise
    _ACTIONS_ENDED.labels(name, "succeeded").inc()
    _ACTION_SECONDS.labels(name).observe(time.monotonic() - started)


def job_ended(job: Json, end: Json) -> None:
    step, succeeded = job["metadata"]["labels"][JOB_LABEL], end["type"] == "Complete"
    # Anyone who may create Jobs can write the label.
    if step in _JOB_STEPS:
        _JOBS_ENDED.labels(step, "succeeded" if succeeded else "failed").inc()
        if succeeded:
            times = (job["metadata"]["creationTimestamp"], end["lastTransitionTime"])
            created, ended = map(datetime.fromisoformat, times)
            _JOB_SECONDS.labels(step).observe((ended - created).total_seconds())


class _Sample(NamedTuple):
    family: str
    labels: tuple[str, ...]
    value: float


_FAMILIES = {
    "condition": ("1 where a condition is True, else 0.", ("kind", "type", "reason")),
    "adapter_replicas": ("The pods that should have an adapter or still do.", ("state",)),
    "adapter_has_served": ("1 once a revision has taken over.", ()),
    "pool_replicas": ("The pods that a pool selects.", ("state",)),
    "pool_cleanup_blocked": ("1 while nothing is collected from a pool's store.", ()),
}


class Objects(Collector):
    def __init__(self) -> None:
        self._samples: dict[ObjectKey, list[_Sample]] = {}
        self._awaited_jobs: dict[ObjectKey, set[str]] = {}

    def awaits(self, key: ObjectKey, jobs: set[str]) -> None:
        self._awaited_jobs[key] = jobs

    def record(self, key: ObjectKey, before: Status, after: Status) -> None:
        """Records a status that the API server has accepted."""
        self._samples[key] = list(_samples(key[0], after))
        if isinstance(before, AdapterStatus) and isinstance(after, AdapterStatus):
            _count_rollouts(before, after)
            _count_artifacts(before, after, self._awaited_jobs.get(key, set()))

    def forget(self, key: ObjectKey) -> None:
        self._samples.pop(key, None)
        self._awaited_jobs.pop(key, None)

    def collect(self) -> list[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"triton_lora_{name}", help, labels=("namespace", "name", *own))
            for name, (help, own) in _FAMILIES.items()
        }
        # A copy, because the reconciles run in another thread.
        for (_, namespace, name), samples in self._samples.copy().items():
            for each in samples:
                families[each.family].add_metric((namespace, name, *each.labels), each.value)
        return list(families.values())


def _samples(kind: str, status: Status) -> Iterator[_Sample]:
    for each in status.conditions:
        yield _Sample("condition", (kind, each.type, each.reason), each.status == "True")
    if isinstance(status, AdapterStatus):
        for state, count in ({"Serving": 0} | Tally(e.state for e in status.replicas)).items():
            yield _Sample("adapter_replicas", (state,), count)
        yield _Sample("adapter_has_served", (), bool(status.history))
    if isinstance(status, PoolStatus):
        for state, count in ({"Ready": 0} | Tally(e.state for e in status.replicas)).items():
            yield _Sample("pool_replicas", (state,), count)
        yield _Sample("pool_cleanup_blocked", (), bool(status.cleanup and status.cleanup.blocked))


def _count_rollouts(before: AdapterStatus, after: AdapterStatus) -> None:
    # A rollout's entry is closed in place, and the next one goes in front of it.
    for each in after.rollouts:
        if each in before.rollouts:
            break
        if each.ended_at:
            _ROLLOUTS.labels(each.outcome.lower()).inc()
            if each.outcome == "Succeeded":
                _ROLLOUT_SECONDS.observe((each.ended_at - each.started_at).total_seconds())
        elif each.rollback and after.candidate:
            _ARTIFACTS.labels("history").inc(sum(bool(e.model) for e in after.candidate.builds))


def _count_artifacts(before: AdapterStatus, after: AdapterStatus, awaited_jobs: set[str]) -> None:
    def logs_by_model(status: AdapterStatus) -> dict[str, str]:
        revisions = status.revisions
        return {b.model: b.log or "" for each in revisions for b in each.builds if b.model}

    known = logs_by_model(before)
    for model, log in logs_by_model(after).items():
        if model not in known:
            was_awaited = job_of_log(log) in awaited_jobs
            _ARTIFACTS.labels("job" if was_awaited else "store").inc()


OBJECTS = Objects()
REGISTRY.register(OBJECTS)
