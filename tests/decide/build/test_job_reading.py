from datetime import UTC, datetime, timedelta

import pytest

from tests.decide.world import BROKEN, POOL
from triton_lora.api.conditions import Failure
from triton_lora.builder.jobs.run import encode_result
from triton_lora.decide.build.job_status import read_job
from triton_lora.decide.build.jobs import outage_victims
from triton_lora.decide.observation import PoolView
from triton_lora.identity.jobs import RESULT_BYTES, JobResult

NOW = datetime(2026, 1, 1, tzinfo=UTC)
RUNNING = {"metadata": {"name": "j", "creationTimestamp": NOW.isoformat()}, "spec": {}}
GAVE_UP = RUNNING | {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}


def pod(conditions=(), status=None, **state):
    containers = {"conditions": conditions, "containerStatuses": [{"name": "job", "state": state}]}
    return {
        "metadata": {"creationTimestamp": ""},
        "spec": {"containers": [{"name": "job", "image": "builder:1"}]},
        "status": containers | (status or {}),
    }


def exited(code, reason, message):
    result = encode_result(JobResult(failure=Failure(reason=reason, message=message)))
    return pod(terminated={"exitCode": code, "message": result.decode()})


@pytest.mark.parametrize(
    ("job", "pods", "reason", "words"),
    [
        (RUNNING, [exited(3, "CorruptAdapter", "cut off")], "CorruptAdapter", "cut off"),
        (GAVE_UP, [exited(1, "StoreUnreachable", "down")], "StoreUnreachable", "gave up: down"),
        (
            GAVE_UP,
            [pod(terminated={"exitCode": 137, "reason": "OOMKilled"})],
            "OutOfMemory",
            "memory",
        ),
        (
            GAVE_UP,
            [pod(terminated={"exitCode": 1, "message": "a\nKeyError"})],
            "JobFailed",
            "KeyError",
        ),
        (
            GAVE_UP,
            [pod(status={"phase": "Failed", "reason": "DeadlineExceeded"})],
            "DeadlineExceeded",
            "build.timeout",
        ),
        (
            GAVE_UP,
            [pod(status={"phase": "Failed", "reason": "Evicted", "message": "emptyDir is full"})],
            "JobFailed",
            "emptyDir is full",
        ),
        (
            RUNNING,
            [pod(status={"phase": "Failed", "reason": "Evicted"})] * 5,
            "Evicted",
            "resources",
        ),
        (GAVE_UP, [], "JobFailed", "pods are gone"),
    ],
)
def test_a_final_failure_has_its_cause(job, pods, reason, words):
    failure = read_job(job, pods, "", NOW).result.failure
    assert failure.reason == reason
    assert words in failure.message


PREEMPTED = {"type": "DisruptionTarget", "status": "True", "message": "to make room"}


@pytest.mark.parametrize(
    ("one", "reason", "words"),
    [
        (exited(1, "StoreUnreachable", "down"), "StoreUnreachable", "try again. down"),
        (pod(waiting={"reason": "ErrImagePull"}), "ImagePullFailed", "builder:1 cannot be pulled"),
        (pod(waiting={"reason": "ImagePullBackOff"}), "ImagePullFailed", "builder:1"),
        (pod([PREEMPTED], terminated={"exitCode": 137}), "Evicted", "to make room"),
        (
            pod([{"type": "PodScheduled", "status": "False", "message": "no gpu"}]),
            "Queued",
            "no gpu",
        ),
    ],
)
def test_a_wait_has_its_cause(one, reason, words):
    view = read_job(RUNNING, [one], "", NOW)
    assert view.result is None
    assert view.waiting.reason == reason
    assert words in view.waiting.message


def test_a_long_message_is_shortened_and_not_lost():
    one = exited(3, "CorruptAdapter", "the cause " + "é" * 10_000)
    assert (
        len(one["status"]["containerStatuses"][0]["state"]["terminated"]["message"]) <= RESULT_BYTES
    )
    assert read_job(RUNNING, [one], "", NOW).result.failure.message.startswith("the cause")


def test_a_job_that_gets_no_pod_says_so_after_a_while():
    assert read_job(RUNNING, [], "", NOW).waiting is None
    assert "has no pod" in read_job(RUNNING, [], "", NOW + timedelta(seconds=10)).waiting.message


def test_only_an_outage_that_we_see_too_gives_a_job_new_tries():
    jobs = {
        reason: read_job(GAVE_UP, [exited(1, reason, "")], "", NOW)
        for reason in ("StoreUnreachable", "SourceUnreachable", "OutOfMemory")
    }
    assert outage_victims(jobs, PoolView(POOL)) == set()
    victims = outage_victims(jobs, PoolView(POOL, store_problem=BROKEN))
    assert victims == {"StoreUnreachable", "SourceUnreachable"}
