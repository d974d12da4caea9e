import shutil
import time

import numpy as np
import peft
import pytest
import torch

from tests.e2e.cluster import CLASSIFIER, INPUTS, eventually, reason
from triton_lora.sandbox.session import holds


def test_an_update_a_bad_update_and_a_revert_fail_no_request(cluster):
    v1, v2 = cluster.shared(), cluster.train()
    assert not np.allclose(v1.logits, v2.logits, atol=1e-2)
    first = cluster.serve("support", v1.uri)
    assert cluster.answers_as("support", v1)

    with cluster.traffic("support", v1, v2) as traffic:
        assert traffic.await_only(v1.name)
        second = cluster.serve("support", v2.uri)
        assert cluster.answers_as("support", v2)
        assert traffic.await_only(v2.name)

        bad = cluster.settle("support", "s3://adapters/nothing-here")
        assert holds(bad, "Stalled")
        assert holds(bad, "Available")
        assert traffic.await_only(v2.name)

        jobs = cluster.jobs_created()
        reverted = cluster.serve("support", v1.uri)
        assert cluster.answers_as("support", v1)
        assert traffic.await_only(v1.name)

    assert traffic.failures == []
    assert set(traffic.answers) == {(p, v.name) for p in ("HTTP", "gRPC") for v in (v1, v2)}
    assert cluster.jobs_created() == jobs
    assert (
        reverted["status"]["serving"] == first["status"]["serving"] != second["status"]["serving"]
    )
    assert reverted["status"]["pods"] == "2/2"
    steps = {"Inspecting", "Building", "Verified", "Switched", "Serving", "SourceNotFound"}
    assert steps <= set(cluster.events("support"))


@pytest.mark.release
def test_many_switches_with_unloads_between_them_fail_no_request(cluster):
    versions = [cluster.train(), cluster.train()]
    rollout = {"rollbackWindow": "0s"}
    for version in versions:
        cluster.serve("busy", version.uri, rollout=rollout)
    # Going back needs no source.
    for each in list(cluster.adapters.objects(f"{versions[0].name}/")):
        cluster.adapters.delete(each.key)
    jobs = cluster.jobs_created()

    with cluster.traffic("busy", *versions) as traffic:
        for host in cluster.hosts():
            eventually(lambda host=host: len(cluster.loaded(host, "busy")) == 2)
        for version in versions * 5:
            cluster.serve("busy", version.uri, rollout=rollout)
            assert traffic.await_only(version.name)
        # Changes faster than they can be carried out.
        for version in versions * 5:
            cluster.kubectl.apply(cluster.adapter("busy", version.uri, rollout=rollout))
        cluster.serve("busy", versions[0].uri, rollout=rollout)
        assert cluster.answers_as("busy", versions[0])

    assert traffic.failures == []
    assert cluster.jobs_created() == jobs


def test_the_same_bytes_are_built_once_whatever_their_address_or_name(cluster, tmp_path):
    version = cluster.train()
    before = len(cluster.jobs_created())
    cluster.kubectl.apply(
        cluster.adapter("twin", version.uri), cluster.adapter("first", version.uri)
    )
    first = cluster.serve("first", version.uri)
    cluster.serve("twin", version.uri)

    (version.folder / "README.md").write_text("Notes are no part of an adapter.")
    shutil.make_archive(tmp_path / "copy", "zip", version.folder)
    moved = cluster.serve("first", cluster.upload(tmp_path, "elsewhere") + "/copy.zip")

    assert moved["status"]["serving"] == first["status"]["serving"]
    assert sum("-build-" in name for name in cluster.jobs_created()[before:]) == 1
    assert cluster.answers_as("first", version)
    assert cluster.answers_as("twin", version)


@pytest.mark.slow
def test_a_new_scale_uses_the_pinned_bytes_though_the_prefix_has_moved(cluster):
    pinned, later = cluster.train(), cluster.train()
    cluster.serve("scaled", pinned.uri)
    cluster.upload(later.folder, pinned.name)
    cluster.serve("scaled", pinned.uri, scale=0.5)

    model = peft.PeftModel.from_pretrained(CLASSIFIER.load(cluster.base_folder), pinned.folder)
    with torch.no_grad(), peft.helpers.rescale_adapter_scale(model.eval(), 0.5):
        expected = model(**{name: torch.tensor(each) for name, each in INPUTS.items()}).logits
    assert not np.allclose(expected, pinned.logits, atol=1e-3)
    for answer in cluster.answers("scaled"):
        np.testing.assert_allclose(answer["logits"], expected, atol=1e-4)


# In CI, tests/simulation/test_job_ends.py has this story.
@pytest.mark.release
def test_a_newer_spec_supersedes_a_running_build(cluster):
    old, abandoned, new = cluster.train(), cluster.train(), cluster.train()
    cluster.serve("hasty", old.uri)
    artifacts = len(cluster.artifacts())

    with cluster.traffic("hasty", old, new) as traffic:
        cluster.kubectl.apply(cluster.adapter("hasty", abandoned.uri))
        pod = cluster.next_pod("build")
        with cluster.frozen(pod):
            assert reason(cluster.kubectl.get("lora/hasty")) == "Building"
            cluster.serve("hasty", new.uri)
            assert pod["metadata"]["labels"]["job-name"] not in cluster.kubectl("get", "jobs")
        assert traffic.await_only(new.name)

    cluster.kubectl("wait", f"pod/{pod['metadata']['name']}", "--for=delete", "--timeout=60s")
    assert traffic.failures == []
    assert len(cluster.artifacts()) == artifacts + 1


def test_once_converged_the_operator_writes_nothing_even_after_a_restart(cluster):
    version = cluster.shared()
    cluster.serve("calm", version.uri)
    cluster.settle("stuck", "s3://adapters/nothing-here")
    hosts = cluster.hosts()
    cluster.restart_operator()

    def snapshot():
        writes = [each for each in cluster.operator_writes() if not each[2].startswith("sentinel")]
        stored = [(each.key, each.etag) for each in cluster.store.objects("triton/")]
        return writes, stored, cluster.triton_logs().count("loading: ")

    before = snapshot()
    with cluster.traffic("calm", version, hosts=hosts) as traffic:
        cluster.restart_operator()
        # This queues a reconcile of everything. The wait spans three polls of every replica.
        cluster.kubectl("annotate", "--overwrite", "triton-lora", "--all", "touched=yes")
        time.sleep(6)
    assert snapshot() == before
    assert traffic.failures == []
