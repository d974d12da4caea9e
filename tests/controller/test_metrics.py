from datetime import UTC, datetime, timedelta
from functools import partial
from importlib.util import find_spec, module_from_spec
from itertools import pairwise

import prometheus_client
import pytest

from triton_lora.api.adapter import AdapterStatus
from triton_lora.api.conditions import Condition
from triton_lora.api.rollout import Rollout
from triton_lora.decide.actions import Unload

KEY = ("LoraAdapter", "default", "a")
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def ready(reason):
    fields = {"message": "", "observed_generation": 1, "last_transition_time": NOON}
    return AdapterStatus(
        conditions=[Condition(type="Ready", status="False", reason=reason, **fields)]
    )


def rollouts(*outcomes):
    """Oldest first."""
    entries = [
        Rollout(
            revision=str(number),
            source="s3://a/b",
            digest="d",
            started_at=NOON,
            outcome=outcome,
            ended_at=None if outcome == "Progressing" else NOON + timedelta(seconds=7),
        )
        for number, outcome in enumerate(outcomes)
    ]
    return AdapterStatus(rollouts=entries[::-1])


@pytest.fixture
def metrics(monkeypatch):
    """A copy of the module with a registry of its own, in which no other test has counted."""
    registry, spec = (
        prometheus_client.CollectorRegistry(),
        find_spec("triton_lora.controller.metrics"),
    )
    monkeypatch.setattr(prometheus_client, "REGISTRY", registry)
    for kind in ("Counter", "Gauge", "Histogram"):
        own = partial(getattr(prometheus_client, kind), registry=registry)
        monkeypatch.setattr(prometheus_client, kind, own)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def sample(metrics, name, **labels):
    return metrics.REGISTRY.get_sample_value(f"triton_lora_{name}", labels)


def test_series_go_with_their_reason_and_with_their_object(metrics):
    objects = metrics.Objects()

    def labels():
        return [each.labels for family in objects.collect() for each in family.samples]

    for reason in ("Building", "Loading"):
        objects.record(KEY, AdapterStatus(), ready(reason))
    assert [each["reason"] for each in labels() if "reason" in each] == ["Loading"]
    objects.forget(KEY)
    assert labels() == []


def test_each_rollout_counts_once_and_none_from_before_a_restart(metrics):
    statuses = [
        *[rollouts("Failed", "Progressing")] * 2,
        rollouts("Failed", "Superseded", "Progressing"),
        *[rollouts("Failed", "Superseded", "Succeeded")] * 2,
    ]
    objects = metrics.Objects()
    for old, new in pairwise(statuses):
        objects.record(KEY, old, new)

    outcomes = ("succeeded", "superseded", "failed")
    assert [sample(metrics, "rollouts_total", outcome=each) for each in outcomes] == [1, 1, 0]
    assert sample(metrics, "rollout_seconds_sum") == 7


def test_a_step_that_raises_counts_as_failed(metrics):
    with pytest.raises(OSError, match="gone"), metrics.replica_action(Unload("pod", "model")):
        raise OSError("gone")

    assert sample(metrics, "replica_steps_total", step="unload", result="failed") == 1
