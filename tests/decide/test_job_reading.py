import pytest

from triton_lora.api.conditions import Failure
from triton_lora.artifacts.jobs import RESULT_BYTES, JobResult
from triton_lora.builder.jobs.run import encode_result
from triton_lora.decide.job_reading import read_job

RUNNING = {"metadata": {"name": "j"}, "spec": {}}
GAVE_UP = RUNNING | {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}


def pod(conditions=(), **state):
    status = {"conditions": conditions, "containerStatuses": [{"name": "job", "state": state}]}
    return {"metadata": {"creationTimestamp": ""}, "status": status}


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
        (GAVE_UP, [], "JobFailed", "pods are gone"),
    ],
)
def test_a_final_failure_has_its_cause(job, pods, reason, words):
    failure = read_job(job, pods, "").result.failure
    assert failure.reason == reason
    assert words in failure.message


@pytest.mark.parametrize(
    ("one", "words"),
    [
        (exited(1, "StoreUnreachable", "down"), "try again. down"),
        (pod(waiting={"reason": "ImagePullBackOff", "message": "no such tag"}), "no such tag"),
        (pod([{"type": "PodScheduled", "status": "False", "message": "no gpu"}]), "no gpu"),
    ],
)
def test_a_wait_has_its_cause(one, words):
    view = read_job(RUNNING, [one], "")
    assert view.result is None
    assert words in view.waiting


def test_a_long_message_is_shortened_and_not_lost():
    one = exited(3, "CorruptAdapter", "the cause " + "é" * 10_000)
    assert (
        len(one["status"]["containerStatuses"][0]["state"]["terminated"]["message"]) <= RESULT_BYTES
    )
    assert read_job(RUNNING, [one], "").result.failure.message.startswith("the cause")
