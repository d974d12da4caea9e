import subprocess
import sys

from tests.e2e.cluster import eventually, reason
from tests.node.suite.cluster import answered
from triton_lora.sandbox.session import holds

CANARY = {"steps": [{"replicas": 1}, {"pause": {}}]}


def paused(cluster, name):
    return cluster.until(name, lambda adapter: reason(adapter) == "Paused")["status"]


def test_an_aborted_canary_and_an_undo_fail_no_request(cluster, old, new):
    first, pods = cluster.serve("staged", old, rollout=CANARY)["serving"], cluster.pods()

    with cluster.clients("lora-staged", "staged", old, new) as clients:
        cluster.apply("staged", new, rollout=CANARY)
        status = paused(cluster, "staged")
        candidate, (canary,) = status["candidate"], status["progress"]["canaries"]
        eventually(lambda: clients.have_had(new))
        model = candidate["builds"][0]["model"]
        reached = [pod for pod, at in pods.items() if model in answered(at, "staged")]
        assert reached == [canary["pod"]]

        cluster.annotate("lora/staged", "abort", candidate["id"])
        aborted = cluster.until("staged", lambda adapter: _is_back(adapter, first))
        assert reason(aborted, "Stalled") == "Aborted"
        assert clients.come_to_get_only(old)

        cluster.annotate("lora/staged", "retry", candidate["id"])
        paused(cluster, "staged")
        cluster.annotate("lora/staged", "promote", candidate["id"])
        assert cluster.ready("staged")["serving"] == candidate["id"]
        assert clients.come_to_get_only(new)

        # It would stop at the pause, if a rollback took the steps.
        subprocess.run([sys.executable, "-m", "triton_lora", "undo", "staged"], check=True)
        assert cluster.ready("staged")["serving"] == first
        assert clients.come_to_get_only(old)


def _is_back(adapter, revision):
    replicas = adapter["status"]["replicas"]
    return holds(adapter, "Stalled") and {each.get("revision") for each in replicas} == {revision}
