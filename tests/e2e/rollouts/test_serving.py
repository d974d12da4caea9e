"""Serving settings, half precision and the user's own samples, on real Triton."""

import json

import pytest
import torch

from tests.e2e.cluster import CLASSIFIER, INPUTS, message, reason, triton_at
from triton_lora.sandbox.session import has_settled, holds


def test_serving_settings_roll_out_with_no_job(cluster):
    version = cluster.shared()
    cluster.kubectl.apply(cluster.base("tunable"))
    first = cluster.serve("tunable", version.uri, base="tunable")["status"]["serving"]
    jobs = cluster.jobs_created()
    batching = {"maxQueueDelayMicroseconds": 500, "preferredBatchSizes": [6]}

    with cluster.traffic("tunable", version) as traffic:
        serving = {"instances": 2, "dynamicBatching": batching}
        cluster.kubectl.apply(cluster.base("tunable", serving=serving))
        cluster.until(
            "lora/tunable", lambda e: holds(e, "Ready") and e["status"]["serving"] != first
        )
        assert traffic.await_only(version.name)

    assert traffic.failures == []
    assert cluster.jobs_created() == jobs
    for host in cluster.hosts():
        with triton_at(host) as triton:
            config = triton.get_model_config(cluster.alias_target(host, "tunable")).config
        assert [group.count for group in config.instance_group] == [2]
        assert config.dynamic_batching.max_queue_delay_microseconds == 500
        assert config.dynamic_batching.preferred_batch_size == [6]


@pytest.mark.slow
def test_fp16_passes_and_an_update_that_it_would_lose_is_refused(cluster):
    version = cluster.train()
    cluster.kubectl.apply(cluster.base("half", engine={"precision": "fp16"}))
    assert "inconclusive" not in message(cluster.serve("half", version.uri, base="half"))
    for answer in cluster.answers("half"):
        torch.testing.assert_close(answer["logits"], version.logits, atol=1e-2, rtol=0)
    lost = cluster.settle("half", version.uri, base="half", scale=0.001)
    assert reason(lost, "Stalled") == "UpdateLostInRounding"
    assert "inconclusive" in message(cluster.serve("faint", version.uri, scale=0.001))


@pytest.mark.release
def test_samples_catch_a_wrong_base_of_the_same_shape(cluster, tmp_path):
    version = cluster.train()
    inputs = {name: values.tolist() for name, values in INPUTS.items()}
    sample = {"inputs": inputs, "outputs": {"logits": version.logits.tolist()}}
    cluster.adapters.write("checks/samples.json", json.dumps(sample).encode())
    spec = {"base": "checked", "samples": {"uri": "s3://adapters/checks/samples.json"}}
    cluster.kubectl.apply(cluster.base("checked"))
    cluster.serve("checked", version.uri, base="checked")
    builds = cluster.builds_started()
    cluster.serve("checked", version.uri, **spec)
    assert cluster.builds_started() == builds

    torch.manual_seed(99)
    CLASSIFIER.new_base().save_pretrained(tmp_path)
    with cluster.traffic("checked", version) as traffic:
        other = {"uri": cluster.upload(tmp_path, "bases/other")}
        cluster.kubectl.apply(cluster.base("checked", source=other))
        cluster.until("lora/checked", lambda each: not holds(each, "Ready"))
        stalled = cluster.until("lora/checked", has_settled)
    assert reason(stalled, "Stalled") == "SamplesDiffer"
    assert "logits of sample 1 is off by" in message(stalled)
    assert traffic.failures == []

    cluster.adapters.write("checks/samples.json", b'{"inputs": {}, "outputs": {}}')
    cluster.retry("lora/checked")
    cluster.until("lora/checked", lambda each: reason(each, "Stalled") == "InvalidSamples")
