"""A cluster's everyday disturbances, one after the other under the same clients."""

from tests.e2e.cluster import eventually, reason
from tests.node.installation import PODS
from tests.node.suite.cluster import await_requests
from tests.node.suite.release import OperatorRelease
from triton_lora.sandbox.session import manifest

CANARY = {"steps": [{"replicas": 1}, {"pause": {}}]}


def test_updates_scaling_a_restart_and_a_killed_leader_fail_no_request(cluster, old, new):
    kubectl, operator = cluster.kubectl, OperatorRelease(cluster.kubectl)
    cluster.apply("alone", old, replicas=1)
    cluster.serve("wide", old, rollout=CANARY)
    cluster.ready("alone")

    with (
        cluster.clients("triton", "wide", old, new) as wide,
        cluster.clients("lora-alone", "alone", old, new) as alone,
        cluster.gateway_clients("alone") as texts,
    ):
        # The leader dies in the middle of one rollout, and as another begins.
        cluster.apply("wide", new, rollout=CANARY)
        paused = cluster.until("wide", lambda adapter: reason(adapter) == "Paused")
        cluster.apply("alone", new, replicas=1)
        killed = operator.kill_leader()
        cluster.annotate("lora/wide", "promote", paused["status"]["target"])
        cluster.ready("wide")
        cluster.ready("alone")
        assert operator.leader() != killed
        assert wide.come_to_get_only(new)
        assert alone.come_to_get_only(new)

        before = cluster.pods()
        kubectl("scale", "deployment/triton", f"--replicas={PODS + 1}")
        (added,) = cluster.pods(PODS + 1).items() - before.items()
        await_requests(added[1], "wide")

        # Pods leave and come while both adapters go back.
        kubectl("scale", "deployment/triton", f"--replicas={PODS}")
        kubectl("rollout", "restart", "deployment/triton", "deployment/triton-gateway")
        cluster.apply("wide", old, rollout=CANARY)
        cluster.apply("alone", old, replicas=1)
        kubectl("rollout", "status", "deployment/triton")
        kubectl("wait", "--for=delete", "--timeout=120s", *(f"pod/{pod}" for pod in before))
        assert cluster.ready("wide")["readyReplicas"] == PODS
        assert cluster.ready("alone")["placement"][0] in cluster.pods()
        assert wide.come_to_get_only(old)
        assert alone.come_to_get_only(old)
        texts.await_more(old.name)

    assert set(texts.answers) == {old.name, new.name}


def test_uninstalling_leaves_models_serving_and_no_namespace_stuck(cluster, old):
    kubectl, elsewhere = cluster.kubectl, "--namespace=e2e-doomed"
    serving = cluster.serve("lasting", old)["serving"]
    kubectl("create", "namespace", "e2e-doomed")
    waiting = manifest("LoraAdapter", "waiting", baseModel="none", source={"uri": old.uri})
    waiting["metadata"]["namespace"] = "e2e-doomed"
    kubectl.apply(waiting)
    eventually(lambda: kubectl.get("lora/waiting", elsewhere)["metadata"].get("finalizers"))

    with cluster.clients("lora-lasting", "lasting", old) as clients:
        with OperatorRelease(kubectl).uninstalled():
            kubectl("delete", "namespace", "e2e-doomed", "--timeout=90s")
            assert clients.come_to_get_only(old)
        # A new operator takes the adapter up as it is.
        taken_up = cluster.until("lasting", lambda adapter: adapter["metadata"].get("finalizers"))
        assert taken_up["status"]["serving"] == serving
        assert clients.come_to_get_only(old)
