"""A lifecycle rule empties the store of a pool that serves."""

import pytest

from tests.e2e.cluster import eventually
from triton_lora.sandbox.session import holds

NAME = "expiring"


def model_of(adapter):
    return next((each.get("model") for each in adapter["status"]["history"][0]["builds"]), None)


@pytest.mark.slow
def test_an_emptied_store_is_filled_again_under_traffic(cluster):
    kubectl, version = cluster.kubectl, cluster.shared()
    kubectl.apply(cluster.start_triton(NAME, replicas=1), cluster.base(NAME, pool=NAME))
    lost = model_of(cluster.serve("kept-up", version.uri, base=NAME))

    with cluster.traffic("kept-up", version, hosts=cluster.hosts(NAME, 1)) as traffic:
        for each in list(cluster.store.objects(f"{NAME}/")):
            cluster.store.delete(each.key)
        eventually(lambda: "FilesLost" in cluster.events("kept-up"), 60, longest_pause=2)
        cluster.until("lora/kept-up", lambda each: holds(each, "Ready") and model_of(each) != lost)
        assert traffic.await_only(version.name)
    assert traffic.failures == []

    kubectl("delete", "pod", f"--selector=app={NAME}")
    assert cluster.answers_as("kept-up", version, cluster.hosts(NAME, 1))
    assert list(cluster.store.objects(f"{NAME}/.triton-lora/owners/"))


@pytest.mark.release
def test_a_runtime_adapter_is_rebuilt_and_new_pods_fill_from_it_without_the_operator(cluster):
    name, kubectl, version = "expiring-local", cluster.kubectl, cluster.shared()
    pool = cluster.start_triton(name, replicas=1, sidecar=True)
    kubectl.apply(pool, cluster.base(name, pool=name))
    lost = model_of(cluster.serve("factors", version.uri, base=name, mode="Runtime"))

    with cluster.traffic("factors", version, hosts=cluster.hosts(name, 1)) as traffic:
        for each in list(cluster.store.objects(f"{name}/")):
            cluster.store.delete(each.key)
        eventually(lambda: "FilesLost" in cluster.events("factors"), 60, longest_pause=2)
        cluster.until("lora/factors", lambda each: holds(each, "Ready") and model_of(each) != lost)
        assert traffic.await_only(version.name)
    assert traffic.failures == []

    with cluster.no_operator():
        kubectl("delete", "pod", f"--selector=app={name}")
        assert cluster.answers_as("factors", version, cluster.hosts(name, 1))
