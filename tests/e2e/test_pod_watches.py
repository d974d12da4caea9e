"""Which pods the operator's watches are sent by a real API server."""

import asyncio
import json

import pytest

from tests.e2e.cluster import eventually
from triton_lora.controller.manager import Manager
from triton_lora.controller.runtime.health import Health
from triton_lora.controller.runtime.list_watch import ListWatch
from triton_lora.controller.runtime.scope import ScopedKube
from triton_lora.controller.settings import Settings
from triton_lora.identity.labels import JOB_LABEL
from triton_lora.kube.client import PODS
from triton_lora.sandbox import workloads

pytestmark = pytest.mark.slow

NAMESPACE = "pod-watches"
OPERATOR = "deployment/triton-lora-operator"


@pytest.fixture
def kubectl(cluster):
    """In a namespace of its own, while the sandbox's operator is stopped."""
    cluster.kubectl("create", "namespace", NAMESPACE)
    cluster.kubectl("scale", OPERATOR, "--replicas=0")
    selector = "--selector=app.kubernetes.io/name=triton-lora-operator"
    cluster.kubectl("wait", "pod", selector, "--for=delete", "--timeout=60s")
    cluster.kubectl("wait", f"-n{NAMESPACE}", "serviceaccount/default", "--for=create")
    yield lambda *arguments, **more: cluster.kubectl(f"-n{NAMESPACE}", *arguments, **more)
    cluster.kubectl("delete", "namespace", NAMESPACE, "--wait=false")
    cluster.kubectl("scale", OPERATOR, "--replicas=1")
    cluster.kubectl("rollout", "status", OPERATOR, "--timeout=120s")


@pytest.fixture
def received(monkeypatch):
    """Each pod that a watch is sent, before any handler could filter it: (name, its `round`)."""
    pods, tell = set(), ListWatch._tell

    def telling(self, change, found):
        if self._selection.kind == PODS:
            pods.add((found["metadata"]["name"], found["metadata"]["labels"].get("round")))
        tell(self, change, found)

    monkeypatch.setattr(ListWatch, "_tell", telling)
    return pods


def test_only_job_pods_and_a_pools_pods_arrive_also_after_a_typo(cluster, kubectl, received):
    def select(app):
        pool = workloads.pool(cluster.state, "watched", "s3://models/watched")
        pool["spec"]["selector"] = {"matchLabels": {"app": app}}
        kubectl("apply", "-f-", text=json.dumps(pool))

    def touch(round, *awaited):
        # The stranger goes first, so that its event would be there when the others' are.
        for name in ("shop", "job", "first", "second"):
            kubectl("label", "--overwrite", f"pod/{name}", f"round={round}")
        eventually(lambda: {(name, round) for name in awaited} <= received)

    def story():
        # No node has this label, so the pods never run.
        nowhere = "--overrides=" + json.dumps({"spec": {"nodeSelector": {"no": "node"}}})
        for name in ("shop", "first", "second"):
            kubectl("run", name, "--image=none", f"--labels=app={name}", nowhere)
        kubectl("run", "job", "--image=none", f"--labels={JOB_LABEL}=build", nowhere)
        select("first")
        touch("selected", "job", "first")
        select("frist")
        stays = "Pod first stays in the pool"
        eventually(lambda: stays in kubectl("get", "tritonpool/watched", "-ojson"))
        touch("typo", "job", "first")
        assert {name for name, _ in received} == {"job", "first"}
        select("second")
        touch("changed", "job", "second")
        assert {name for name, _ in received} == {"job", "first", "second"}

    async def run():
        kube = await ScopedKube.connect(str(cluster.state.kubeconfig))
        settings = Settings(builder_image="none", tensorrt_image="none", namespaces=[NAMESPACE])
        operator = asyncio.create_task(Manager(settings, Health())._operate(kube))
        try:
            await asyncio.to_thread(story)
        finally:
            operator.cancel()
            await asyncio.wait([operator])
            await kube.close()

    asyncio.run(run())
