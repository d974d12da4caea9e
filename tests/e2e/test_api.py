"""The CRDs and the Jobs, judged by the real API server."""

import json
from pathlib import Path

import pytest

from tests.e2e.cluster import message, reason
from triton_lora.api.adapter import check_name
from triton_lora.errors import Outage, Refusal
from triton_lora.sandbox.session import manifest

ROOT = Path(__file__).parents[2]
ADAPTER = {"baseModel": "bert", "source": {"uri": "s3://adapters/x"}}
BASE = {"pool": "triton", "source": {"uri": "hf://acme/bert"}}
POOL = {"selector": {"matchLabels": {"app": "x"}}, "store": {"uri": "s3://models/x"}}


def dry_run(sandbox, resource, *flags):
    arguments = ("create", "--dry-run=server", "-o", "json", "-f", "-", *flags)
    return json.loads(sandbox.kubectl(*arguments, text=json.dumps(resource)))


def test_defaults_are_filled_in_and_a_new_object_is_not_taken_for_healthy(sandbox):
    adapter = dry_run(sandbox, manifest("LoraAdapter", "a" * 40, **ADAPTER))
    assert adapter["spec"] == ADAPTER | {"scale": 1, "rollout": {}, "deletionPolicy": "Delete"}
    assert adapter["status"]["observedGeneration"] == -1
    base = dry_run(sandbox, sandbox.base("other"))
    assert base["spec"]["engine"] == {"maxBatchSize": 8}


@pytest.mark.parametrize("name", ["a" * 41, "a--b", "triton-lora-ready", "1st", "a.b"])
def test_the_server_and_the_command_refuse_the_same_names(sandbox, name):
    with pytest.raises(Outage, match="an adapter's name"):
        dry_run(sandbox, manifest("LoraAdapter", name, **ADAPTER))
    with pytest.raises(Refusal, match="an adapter's name"):
        check_name(name)


@pytest.mark.parametrize(
    ("kind", "spec", "words"),
    [
        ("LoraAdapter", ADAPTER | {"source": {"uri": "file:///etc"}}, "spec.source.uri"),
        (
            "LoraAdapter",
            ADAPTER | {"source": {"uri": "s3://a/b", "secretRef": {}}},
            "unknown field",
        ),
        (
            "LoraAdapter",
            ADAPTER | {"source": {"uri": "s3://a/b", "interval": "1s"}},
            "at least 10s",
        ),
        ("LoraAdapter", ADAPTER | {"rollout": {"rollbackWindow": "soon"}}, "rollbackWindow"),
        (
            "LoraAdapter",
            ADAPTER | {"rollout": {"steps": [{"pause": {"duration": "5min"}}]}},
            "such as 5m",
        ),
        ("BaseModel", BASE | {"build": {"timeout": "4hr"}}, "such as 5m"),
        ("BaseModel", BASE | {"memory": "7GB"}, "such as 512Mi"),
        ("LoraAdapter", ADAPTER | {"alpha": 0}, "spec.alpha"),
        ("BaseModel", BASE | {"engine": {"optBatchSize": 9}}, "optBatchSize exceeds maxBatchSize"),
        (
            "BaseModel",
            BASE | {"engine": {"minImageSize": 512, "maxImageSize": 256}},
            "minImageSize exceeds",
        ),
        (
            "BaseModel",
            BASE | {"serving": {"dynamicBatching": {"preferredBatchSizes": [9]}}},
            "preferred batch size exceeds",
        ),
        ("BaseModel", BASE | {"build": {"timeout": "0s"}}, "above zero"),
        ("TritonPool", POOL | {"selector": {}}, "would match every pod"),
        (
            "TritonPool",
            POOL | {"selector": {"matchExpressions": [{"key": "k", "operator": "In"}]}},
            "need values",
        ),
        ("TritonPool", POOL | {"store": {"uri": "s3://models/../x"}}, "spec.store.uri"),
    ],
)
def test_a_wrong_spec_is_refused_at_apply(sandbox, kind, spec, words):
    with pytest.raises(Outage, match=words):
        dry_run(sandbox, manifest(kind, "x", **spec))


def test_the_plain_crds_are_accepted(sandbox):
    flags = ("--dry-run=server", "--validate=strict")
    assert "loraadapters" in sandbox.kubectl("apply", *flags, "-f", str(ROOT / "crds"))


def test_kubectl_explains_the_fields_and_shows_the_state(cluster):
    assert "strength" in cluster.kubectl("explain", "lora.spec.scale")
    revision = cluster.serve("shown", cluster.shared().uri)["status"]["serving"]
    header, row = (line.split() for line in cluster.kubectl("get", "lora").splitlines())
    assert header == ["NAME", "BASE", "READY", "PHASE", "SERVING", "TARGET", "PODS", "AGE"]
    assert row[:-1] == ["shown", "bert", "True", "Serving", revision, revision, "2/2"]


def test_an_address_stays_text_and_cannot_draw_a_secret_into_the_status(cluster):
    uri = "s3://adapters/$(TRITON_LORA_STORE_AWS_SECRET_ACCESS_KEY)"
    stalled = cluster.settle("curious", uri)
    assert uri in message(stalled)
    assert cluster.state.s3_secret not in json.dumps(stalled)


def test_a_source_that_is_not_allowed_starts_no_job(cluster):
    before = cluster.jobs_created()
    for uri in ("s3://models/triton/.triton-lora", "s3://models/other", "pvc://claim/x"):
        assert reason(cluster.settle("nosy", uri), "Stalled") == "SourceNotAllowed"
    assert not any(name.startswith("nosy") for name in cluster.jobs_created()[len(before) :])
