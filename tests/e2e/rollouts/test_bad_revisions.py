"""Each fault stalls with its cause while the old revision serves, and a corrected spec recovers."""

import shutil

import pytest
import transformers

from tests.builder.tiny_models import TEXT
from tests.e2e.cluster import CLASSIFIER, eventually, message, reason
from triton_lora.sandbox.session import condition, has_settled, holds


@pytest.fixture(scope="module")
def good(sandbox):
    return sandbox.shared()


def missing_source(cluster, folder):
    return "s3://adapters/never-uploaded"


def corrupt_file(cluster, folder):
    shutil.copytree(cluster.shared().folder, folder / "cut")
    weights = folder / "cut" / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    return cluster.upload(folder / "cut", "cut-off")


def other_base(cluster, folder):
    wider = transformers.BertModel(transformers.BertConfig(**TEXT | {"hidden_size": 48}))
    wider.save_pretrained(folder / "wider")
    CLASSIFIER.write_adapter(folder / "wider", folder / "adapter")
    return cluster.upload(folder / "adapter", "other-base")


def artifact_that_does_not_load(cluster, folder):
    version = cluster.train()
    cluster.spoil(cluster.serve("donor", version.uri), {"model.onnx": b"not a model"})
    return version.uri


def artifact_with_other_weights(cluster, folder):
    version = cluster.train()
    adapter = cluster.serve("donor", version.uri)
    _, other = cluster.artifact_of(cluster.serve("guarded", cluster.shared().uri))
    own = {name: file for name, file in other["files"].items() if "/artifacts/" in file["key"]}
    cluster.spoil(adapter, {n: cluster.store.read(f"triton/{e['key']}") for n, e in own.items()})
    return version.uri


@pytest.mark.parametrize(
    ("make_fault", "expected_reason", "cause"),
    [
        # In CI, test_rollouts.py has this stall under traffic, and across a restart.
        pytest.param(
            missing_source,
            "SourceNotFound",
            "s3://adapters/never-uploaded",
            marks=pytest.mark.release,
        ),
        pytest.param(
            corrupt_file, "CorruptAdapter", "adapter_model.safetensors", marks=pytest.mark.slow
        ),
        pytest.param(other_base, "AdapterMismatch", "shape", marks=pytest.mark.slow),
        pytest.param(
            artifact_that_does_not_load, "LoadFailed", "INVALID_PROTOBUF", marks=pytest.mark.slow
        ),
        (artifact_with_other_weights, "WrongAnswers", "logits is off by"),
    ],
)
def test_a_bad_revision_stalls(cluster, good, tmp_path, make_fault, expected_reason, cause):
    uri = make_fault(cluster, tmp_path)
    serving = cluster.serve("guarded", good.uri)["status"]["serving"]

    with cluster.traffic("guarded", good) as traffic:
        stalled = cluster.settle("guarded", uri)
        assert reason(stalled, "Stalled") == expected_reason
        assert cause in message(stalled, "Stalled")
        assert condition(stalled, "Ready")["status"] == "False"
        assert not condition(stalled, "Reconciling")
        assert holds(stalled, "Available")
        assert stalled["status"]["serving"] == serving

        # It is not tried again, not even by a restarted operator.
        def tries():
            return cluster.jobs_created(), cluster.triton_logs().count(' "loading: guarded--')

        before = tries()
        cluster.restart_operator()
        for host in cluster.hosts():
            eventually(lambda host=host: len(cluster.loaded(host, "guarded")) == 2)
        assert traffic.await_only(good.name)
        assert tries() == before
        assert condition(cluster.kubectl.get("lora/guarded"), "Stalled") == condition(
            stalled, "Stalled"
        )
    assert traffic.failures == []

    corrected = cluster.shared(1)
    assert not condition(cluster.serve("guarded", corrected.uri), "Stalled")
    assert cluster.answers_as("guarded", corrected)


@pytest.mark.release
def test_a_bad_artifact_is_rebuilt_as_the_message_advises(cluster, tmp_path):
    uri = artifact_that_does_not_load(cluster, tmp_path)
    stalled = cluster.settle("mended", uri)
    key, _ = cluster.artifact_of(stalled)
    assert f"delete s3://models/{key} and retry" in message(stalled)

    cluster.store.delete(key)
    cluster.retry("lora/mended")
    cluster.until("lora/mended", lambda adapter: not has_settled(adapter))
    assert holds(cluster.until("lora/mended", has_settled), "Ready")


def test_a_stalled_base_is_named_on_its_adapters_and_a_retry_finds_a_late_upload(cluster, good):
    cluster.kubectl.apply(cluster.base("late", source={"uri": "s3://adapters/bases/late"}))
    stalled = cluster.settle("patient", good.uri, base="late")
    assert reason(stalled, "Stalled") == "BaseModelStalled"
    assert "s3://adapters/bases/late" in message(stalled)

    cluster.upload(cluster.base_folder, "bases/late")
    cluster.retry("basemodel/late")
    cluster.until("lora/patient", lambda adapter: holds(adapter, "Ready"))
    assert cluster.answers_as("patient", good)
