import itertools

import pytest

from tests.e2e.cluster import eventually
from triton_lora.sandbox.session import holds


@pytest.fixture(scope="module")
def version(sandbox):
    sandbox.warm_up()
    return sandbox.shared()


def three_resources(cluster, name, version):
    pool = cluster.start_triton(name)
    return pool, cluster.base(name, pool=name), cluster.adapter(name, version.uri, base=name)


def target(resource):
    return f"{resource['kind']}/{resource['metadata']['name']}"


def delete(cluster, name):
    # Twice the limit that the operator promises.
    cluster.kubectl("delete", f"lora/{name}", "--timeout=60s")
    assert name not in cluster.kubectl("get", "lora")


def is_gone(cluster, name, hosts):
    return eventually(lambda: not any(cluster.loaded(host, name) for host in hosts), 10)


@pytest.mark.release
def test_every_order_of_applying_converges_and_of_deleting_unloads(cluster, version):
    for order in itertools.permutations(three_resources(cluster, "ordered", version)):
        for resource in order:
            cluster.kubectl.apply(resource)
            seen = cluster.until(target(resource), lambda each: each["status"].get("conditions"))
            assert not holds(seen, "Stalled")
        cluster.until(
            "lora/ordered", lambda each: holds(each, "Ready") and each["status"]["pods"] == "2/2"
        )
        hosts = cluster.hosts("ordered")
        assert cluster.answers_as("ordered", version, hosts)

        for resource in order:
            cluster.kubectl("delete", target(resource), "--timeout=60s")
        assert is_gone(cluster, "ordered", hosts)


def test_deleting_unloads_every_revision_and_no_other_adapter(cluster, version):
    cluster.serve("stays", version.uri)
    cluster.serve("stays-not", version.uri)
    cluster.serve("stays-not", cluster.shared(1).uri)
    hosts = cluster.hosts()
    assert [len(cluster.loaded(host, "stays-not")) for host in hosts] == [3, 3]

    with cluster.traffic("stays", version) as traffic:
        delete(cluster, "stays-not")
        assert is_gone(cluster, "stays-not", hosts)
        assert traffic.await_only(version.name)
    assert traffic.failures == []


def test_deletion_ends_when_the_store_is_gone(cluster, version):
    cluster.serve("storeless", version.uri)
    cluster.serve("keepsake", version.uri)
    with cluster.store_down():
        delete(cluster, "storeless")
        assert is_gone(cluster, "storeless", cluster.hosts())
        cluster.kubectl.apply(cluster.adapter("keepsake", version.uri, deletionPolicy="Retain"))
        delete(cluster, "keepsake")
    assert "RetentionUnconfirmed" in cluster.events("keepsake")
    eventually(lambda: list(cluster.store.objects("triton/.triton-lora/retained/default/keepsake")))


@pytest.mark.slow
def test_deletion_ends_when_the_pods_are_gone(cluster, version):
    cluster.kubectl.apply(*three_resources(cluster, "podless", version))
    cluster.until("lora/podless", lambda each: holds(each, "Ready"))
    cluster.kubectl("delete", "deployment/podless", "--cascade=foreground")
    assert not holds(
        cluster.until("lora/podless", lambda each: not holds(each, "Ready")), "Available"
    )
    delete(cluster, "podless")


@pytest.mark.release
def test_a_frozen_replica_holds_up_no_deletion(cluster, version):
    cluster.kubectl.apply(*three_resources(cluster, "frozen", version))
    cluster.until("lora/frozen", lambda each: each["status"].get("pods") == "2/2")
    cluster.hosts("frozen")
    (sick, _), (_, healthy) = cluster.ready_replicas("frozen").items()

    with cluster.frozen(cluster.kubectl.get(f"pod/{sick}")):
        delete(cluster, "frozen")
        assert is_gone(cluster, "frozen", [healthy])
    assert "UnloadSkipped" in cluster.events("frozen")
