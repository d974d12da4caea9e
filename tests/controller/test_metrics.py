from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from prometheus_client import REGISTRY

from triton_lora.api.adapter import AdapterStatus
from triton_lora.api.conditions import Condition
from triton_lora.api.rollout import Rollout
from triton_lora.controller import metrics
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


def sample(name, **labels):
    return REGISTRY.get_sample_value(f"triton_lora_{name}", labels)


def test_series_go_with_their_reason_and_with_their_object():
    objects = metrics.Objects()

    def labels():
        return [each.labels for family in objects.collect() for each in family.samples]

    for reason in ("Building", "Loading"):
        objects.record(KEY, AdapterStatus(), ready(reason))
    assert [each["reason"] for each in labels() if "reason" in each] == ["Loading"]
    objects.forget(KEY)
    assert labels() == []


def test_each_rollout_counts_once_and_none_from_before_a_restart():
    def counts():
        outcomes = ("succeeded", "superseded", "failed")
        totals = [sample("rollouts_total", outcome=each) for each in outcomes]
        return [*totals, sample("rollout_seconds_sum")]

    statuses = [
        *[rollouts("Failed", "Progressing")] * 2,
        rollouts("Failed", "Superseded", "Progressing"),
        *[rollouts("Failed", "Superseded", "Succeeded")] * 2,
    ]
    objects, before = metrics.Objects(), counts()
    for old, new in pairwise(statuses):
        objects.record(KEY, old, new)

    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 1, 0, 7]


def test_a_step_that_raises_counts_as_failed():
    before = sample("replica_steps_total", step="unload", result="failed")

    with pytest.raises(OSError, match="gone"), metrics.replica_step(Unload("pod", "model")):
        raise OSError("gone")

    assert sample("replica_steps_total", step="unload", result="failed") == before + 1
