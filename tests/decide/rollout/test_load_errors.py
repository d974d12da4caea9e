"""What a failed load is put down to. The errors are stand-ins, worded as in their sources."""

from types import SimpleNamespace

import pytest

from triton_lora.decide.build.repair import Repair, repair_for
from triton_lora.decide.rollout.load_errors import (
    blame_for,
    explain_load_error,
    is_for_lack_of_store,
)
from triton_lora.errors import Refusal
from triton_lora.identity.manifests import StoredArtifact
from triton_lora.triton.errors import NoAnswer, answered

FULL = ("GpuOutOfMemory", "memory", None)
ARTIFACT = SimpleNamespace(recipe=SimpleNamespace(engine=SimpleNamespace(backend="onnxruntime")))


def explained(error):
    stored = StoredArtifact("key", ARTIFACT, "s3://models/manifest.json")
    result = explain_load_error(error, "m", "a", stored, "s3://models")
    result.__cause__ = error
    return result


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("unable to allocate memory for output 'logits' for m_0: out of memory", FULL),
        ("unable to create TensorRT context: Error Code 2: OutOfMemory (no further info)", FULL),
        ("onnx runtime error 6: Failed to allocate memory for requested buffer of size 9", FULL),
        ("group m_0 has kind KIND_GPU but no GPUs are available", ("NoGpu", "artifact", None)),
        ("load failed for model 'm': bad file", ("LoadFailed", "artifact", Repair(True, True))),
        (
            "failed to load 'm', failed to poll from model repository",
            ("LoadFailed", "unclear", Repair(True, config=True)),
        ),
    ],
)
def test_the_cause_decides_the_blame_and_the_repair(text, expected):
    error = explained(answered(text))
    assert (error.reason, blame_for(error), repair_for(error, has_sidecar=False)) == expected
    assert "damaged" not in error.message or expected[2]


def test_a_crash_is_counted_at_once_and_not_repaired():
    error = explained(NoAnswer("ReplicaUnreachable", "Socket closed"))
    assert (blame_for(error), repair_for(error, has_sidecar=False)) == ("unclear", None)


def test_our_own_advice_is_not_taken_for_an_outage_of_the_store():
    wrong = Refusal("WrongAnswers", "If the stored files are damaged, delete s3://models/x.")
    assert not is_for_lack_of_store(wrong)
    assert not is_for_lack_of_store(explained(answered("load failed for model 'm'")))
    assert is_for_lack_of_store(explained(answered("failed to poll from model repository")))
