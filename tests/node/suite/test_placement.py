from contextlib import closing

import pytest

from tests.e2e.cluster import INPUTS, eventually, reason
from tests.node.suite.cluster import QUIET_SECONDS, answered, await_requests, holders
from triton_lora.sandbox.traffic import GrpcClient


def test_a_placed_adapters_service_reaches_only_the_pods_that_serve_it(cluster, old):
    status, pods = cluster.serve("placed", old, replicas=2), cluster.pods()

    with cluster.clients(status["service"], "placed", old):
        for pod in status["placement"]:
            await_requests(pods[pod], "placed")

    assert len(status["placement"]) == 2
    assert holders(pods, "placed") == {*cluster.endpoints("lora-placed")} == {*status["placement"]}
    # These clients would have noticed a wrong pod: the pool's Service leads to one.
    with cluster.traffic("triton", "placed", [old], connection_seconds=0) as astray:
        eventually(lambda: {failure.split()[0] for failure in astray.failures} == {"HTTP", "gRPC"})
    assert all("unknown model" in failure for failure in astray.failures)


@pytest.mark.release
def test_scaling_up_and_down_fails_no_request(cluster, old):
    (first,), pods = cluster.serve("scaled", old, replicas=1)["placement"], cluster.pods()

    with cluster.clients("lora-scaled", "scaled", old) as clients:
        cluster.kubectl("scale", "lora/scaled", "--replicas=3")
        assert cluster.ready("scaled")["readyReplicas"] == 3
        for pod in pods.keys() - {first}:
            await_requests(pods[pod], "scaled")

        cluster.kubectl("scale", "lora/scaled", "--replicas=1")
        (kept,) = cluster.ready("scaled")["placement"]
        eventually(lambda: holders(pods, "scaled") == {kept})
        assert clients.come_to_get_only(old)

    assert [*cluster.endpoints("lora-scaled")] == [kept]


@pytest.mark.release
def test_evacuating_the_only_pod_fails_no_request(cluster, old):
    (before,), pods = cluster.serve("moved", old, replicas=1)["placement"], cluster.pods()

    with cluster.clients("lora-moved", "moved", old) as clients:
        cluster.annotate(f"pod/{before}", "evacuate", "true")
        moved = cluster.ready("moved", lambda status: before not in status["placement"])
        (after,) = moved["placement"]
        eventually(lambda: holders(pods, "moved") == {after})
        assert clients.come_to_get_only(old)

    assert [*cluster.endpoints("lora-moved")] == [after]


def test_an_open_grpc_connection_is_answered_until_it_goes_quiet(cluster, old):
    (before,), pods = cluster.serve("held", old, replicas=1)["placement"], cluster.pods()
    # Far above any stall of this test's own, which would be a true quiet.
    cluster.patch("lora/held", rollout={"drainQuietPeriod": f"{2 * QUIET_SECONDS}s"})
    cluster.ready("held")
    cluster.await_route("lora-held")

    with cluster.traffic("lora-held", "held", [old], connection_seconds=600) as lasting:
        assert lasting.await_only(old.name)
        cluster.annotate(f"pod/{before}", "evacuate", "true")
        draining = cluster.until("held", lambda adapter: reason(adapter) == "Draining")
        (after,) = draining["status"]["placement"]
        assert [*cluster.endpoints("lora-held")] == [after]

        # At 30 ms or more for each of two clients, these take twice the quiet period at least.
        await_requests(pods[before], "held", count=800)
        assert lasting.await_only(old.name)
        assert reason(cluster.kubectl.get("lora/held")) == "Draining"

        start = answered(pods[after], "held")["held"]
        with closing(GrpcClient(cluster.host("lora-held"))) as newcomer:
            assert old.gave(newcomer.infer("held", INPUTS))
        assert answered(pods[after], "held")["held"] == start + 1

    assert lasting.failures == []
    cluster.ready("held")
    eventually(lambda: holders(pods, "held") == {after})


@pytest.mark.release
def test_deleting_the_only_pod_fails_no_request(cluster, old):
    (doomed,) = cluster.serve("orphan", old, replicas=1)["placement"]

    with cluster.clients("lora-orphan", "orphan", old) as clients:
        # Returns once the preStop sleep is over and Triton has ended.
        cluster.kubectl("delete", f"pod/{doomed}")
        status = cluster.ready("orphan", lambda status: doomed not in status["placement"])
        assert clients.come_to_get_only(old)

    assert holders(cluster.pods(), "orphan") == {*status["placement"]}
    eventually(lambda: [*cluster.endpoints("lora-orphan")] == status["placement"])
