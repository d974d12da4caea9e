"""The steps of docs/guides/backup.md: a prune, and a restore into a second cluster."""

import pytest

from tests.e2e.cluster import Cluster, eventually, reason
from tests.e2e.pools.test_without_the_operator import CANARY, abort, pause_a_canary
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.session import has_settled, holds
from triton_lora.store.s3 import Bucket

pytestmark = pytest.mark.release


def test_a_pruned_adapter_comes_back_without_its_source(cluster):
    version = cluster.train()
    cluster.serve("pruned", version.uri, deletionPolicy="Retain")
    cluster.kubectl("delete", "lora/pruned")
    sources, jobs = Bucket("adapters", cluster.state.s3), cluster.jobs_created()
    for each in list(sources.objects(f"{version.name}/")):
        sources.delete(each.key)

    cluster.serve("pruned", version.uri)

    assert cluster.answers_as("pruned", version)
    assert cluster.jobs_created() == jobs


def test_a_copy_of_the_store_and_the_manifests_restore_every_state(cluster, tmp_path):
    old, new = cluster.shared(), cluster.shared(1)
    for name in ("aborted", "paused"):
        cluster.serve(name, old.uri)
    cluster.serve("runtime", new.uri, mode="Runtime")
    abort(cluster, "aborted", pause_a_canary(cluster, "aborted", new))
    pause_a_canary(cluster, "paused", new)
    manifests = [
        cluster.adapter("aborted", new.uri, rollout=CANARY),
        cluster.adapter("paused", new.uri, rollout=CANARY),
        cluster.adapter("runtime", new.uri, mode="Runtime"),
        cluster.base(),
    ]

    with running(tmp_path / "sandbox") as state:
        restored = Cluster(state, tmp_path)
        # The new cluster has none of the sources.
        sources = Bucket("adapters", state.s3)
        for each in list(sources.objects("")):
            sources.delete(each.key)
        for each in cluster.store.objects("triton/"):
            restored.store.write(each.key, cluster.store.read(each.key))
        restored.kubectl.apply(*manifests)

        assert holds(restored.until("lora/runtime", has_settled), "Ready")
        restored.until("lora/paused", lambda each: reason(each) == "Paused")
        restored.until("lora/aborted", lambda e: reason(e) == "Aborted" and holds(e, "Available"))
        assert restored.answers_as("runtime", new)
        assert restored.answers_as("aborted", old)
        hosts = restored.hosts()
        assert sorted(restored.answers_as("paused", new, [each]) for each in hosts) == [False, True]
        assert any(restored.answers_as("paused", old, [each]) for each in hosts)
        assert restored.jobs_created() == []
        eventually(lambda: "Recovered" in restored.events("paused"))
