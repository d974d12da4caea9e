"""The sandbox has no kube-proxy, so these tests send requests where the EndpointSlice says."""

import json
import threading
from contextlib import closing, contextmanager

import pytest

from tests.e2e.cluster import INPUTS, eventually, message, reason
from triton_lora.sandbox.session import has_settled, holds
from triton_lora.sandbox.traffic import PROTOCOLS

QUICK = {"drainQuietPeriod": "2s"}


def routes(slice):
    """Addresses by pod."""
    ready = (each for each in slice.get("endpoints") or () if each["conditions"]["ready"])
    return {each["targetRef"]["name"]: each["addresses"][0] for each in ready}


def routed(cluster, name):
    return routes(cluster.kubectl.get(f"endpointslice/lora-{name}"))


@contextmanager
def calls_to(find_hosts, name, *versions):
    """Sends requests that must all succeed. Each round looks up the hosts and connects anew."""
    failures, rounds, stopped = [], [], threading.Event()

    def send():
        while not stopped.wait(0.1) and len(rounds) < 3000:
            hosts = list(find_hosts())
            rounds.append(hosts)
            for host, protocol in ((h, p) for h in hosts for p in PROTOCOLS.values()):
                try:
                    with closing(protocol(host)) as client:
                        answer = client.infer(name, INPUTS)
                    assert any(version.gave(answer) for version in versions)
                except Exception as error:
                    failures.append(f"{host}: {error!r}")

    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        stopped.set()
        sender.join()
    assert failures == []
    assert rounds
    assert all(rounds)


def holders(cluster, name):
    return {pod for pod, host in cluster.ready_replicas().items() if cluster.loaded(host, name)}


def scale(cluster, name, count):
    cluster.kubectl("scale", f"lora/{name}", f"--replicas={count}")
    found = cluster.until(f"lora/{name}", has_settled)
    assert holds(found, "Ready"), message(found)
    assert list(routed(cluster, name)) == found["status"]["placement"]
    return found["status"]["placement"]


@pytest.fixture
def budget(cluster):
    """Sets the pool's budget, against which each revision of the base `sized` takes 6Gi."""

    def set_to(size):
        spec = {"memoryBudgets": size and [{"size": size}]}
        cluster.kubectl(
            "patch", "tritonpool/triton", "--type=merge", "-p", json.dumps({"spec": spec})
        )
        cluster.until("tritonpool/triton", has_settled)

    cluster.kubectl.apply(cluster.base("sized", memory="6Gi"))
    yield set_to
    set_to(None)


@pytest.mark.release
def test_scaling_and_moving_fail_no_request(cluster):
    version = cluster.shared()
    cluster.serve("placed", version.uri, rollout=QUICK)
    with calls_to(lambda: routed(cluster, "placed").values(), "placed", version):
        scale(cluster, "placed", 1)
        assert len(scale(cluster, "placed", 2)) == 2
        (old,) = scale(cluster, "placed", 1)
        eventually(lambda: holders(cluster, "placed") == {old})

        # These connections stay open, as gRPC's do, after the pod has left the slice.
        with cluster.traffic("placed", version, hosts=[routed(cluster, "placed")[old]]) as held:
            cluster.kubectl("annotate", f"pod/{old}", "triton-lora.dev/evacuate=true")
            cluster.until("lora/placed", lambda each: reason(each) == "Draining")
            assert old not in routed(cluster, "placed")
            # More than can be sent in the quiet period and one reading of the statistics.
            enough = held.totals().total() + 400
            eventually(lambda: held.failures or held.totals().total() > enough)
        assert held.failures == []
        (new,) = cluster.until("lora/placed", has_settled)["status"]["placement"]
        cluster.kubectl("annotate", f"pod/{old}", "triton-lora.dev/evacuate-")
        eventually(lambda: holders(cluster, "placed") == {new} != {old})

    cluster.kubectl("delete", "endpointslice/lora-placed", "service/lora-placed")
    eventually(lambda: cluster.kubectl("get", "endpointslices").count("lora-placed"))
    assert list(routed(cluster, "placed")) == [new]
    assert "8001" in cluster.kubectl("get", "service/lora-placed")


def test_adapters_share_the_budget_and_one_without_room_waits_with_the_numbers(cluster, budget):
    budget("10Gi")
    uri, names = cluster.shared().uri, ("red", "green", "blue")
    cluster.kubectl.apply(*(cluster.adapter(name, uri, "sized", replicas=1) for name in names))
    found = {name: cluster.until(f"lora/{name}", has_settled) for name in names}
    (left_out,) = (name for name in names if not holds(found[name], "Ready"))
    first, second = (name for name in names if name != left_out)
    assert reason(found[left_out], "Stalled") == "NoRoom"
    assert "needs 6Gi" in message(found[left_out])
    assert holders(cluster, first).isdisjoint(holders(cluster, second))

    cluster.restart_operator()
    assert not holders(cluster, left_out)
    cluster.kubectl("delete", f"lora/{first}")
    cluster.until(f"lora/{left_out}", lambda each: holds(each, "Ready"))
    assert holders(cluster, left_out).isdisjoint(holders(cluster, second))


@pytest.mark.parametrize("replicas", [{"replicas": 2}, {}], ids=["own Service", "pool's Service"])
@pytest.mark.release
def test_without_room_for_two_copies_replicas_switch_in_turn(cluster, budget, replicas):
    budget("10Gi")
    v1, v2, spec = (
        cluster.shared(),
        cluster.shared(1),
        {"base": "sized", "rollout": QUICK} | replicas,
    )
    cluster.serve("tight", v1.uri, **spec)
    every_host, held = cluster.hosts(), []

    def find_hosts():
        held.extend(sum("--" in e for e in cluster.loaded(host, "tight")) for host in every_host)
        return (routed(cluster, "tight") if replicas else cluster.ready_replicas()).values()

    with calls_to(find_hosts, "tight", v1, v2):
        cluster.serve("tight", v2.uri, **spec)
    assert max(held) == 1
    assert cluster.answers_as("tight", v2)


def test_a_service_that_is_someone_elses_is_left_alone(cluster):
    cluster.kubectl("create", "service", "clusterip", "lora-rival", "--tcp=80")
    before, uri = cluster.kubectl.get("service/lora-rival"), cluster.shared().uri
    assert "no Service of its own" in message(cluster.serve("rival", uri))
    assert reason(cluster.settle("rival", uri, replicas=2), "Stalled") == "ServiceTaken"
    assert cluster.kubectl.get("service/lora-rival") == before
    cluster.kubectl("delete", "service/lora-rival")
    cluster.retry("lora/rival")
    cluster.until("lora/rival", lambda each: holds(each, "Ready"))
