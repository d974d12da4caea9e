"""From the released operator to this one, by the manual's own commands."""

import json
import os
import subprocess

import numpy as np
import pytest

from tests.charts.render import NAME, ROOT, VERSION
from tests.docs.pages import commands_under
from tests.e2e.cluster import Cluster, eventually, message, reason
from tests.e2e.operator_release import Operator, value
from tests.published.models import PUBLISHED, assert_as_the_library
from triton_lora.sandbox import workloads
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.session import has_settled, holds

pytestmark = [pytest.mark.release, pytest.mark.timeout(1800)]

RELEASED = "cfdc27c"
NAMESPACE = "triton-lora"
INSTALL = ROOT / "docs" / "guides" / "install.md"


@pytest.fixture
def bare(tmp_path):
    """A sandbox with MinIO alone: no operator, no CRD and no Triton."""
    with running(tmp_path / "sandbox") as state:
        cluster = Cluster(state, tmp_path)
        cluster.kubectl("delete", "deployment/triton", "--cascade=foreground")
        cluster.kubectl("uninstall", NAME, program="helm")
        cluster.kubectl("delete", "crd", "--all")
        for each in cluster.store.objects("triton/"):
            cluster.store.delete(each.key)
        yield cluster


def shell(cluster, script):
    environment = os.environ | {"ENV_FILE": str(cluster.state.env_file)}
    script = f'. "$ENV_FILE"\n{script}'
    subprocess.run(["bash", "-euc", script], cwd=ROOT, env=environment, check=True, timeout=300)


def start_pool(cluster, is_released=False, **base):
    cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")
    base = cluster.base(engine={"backend": "onnxruntime"}, **base)
    pool = workloads.pool(cluster.state)
    if is_released:
        del pool["spec"]["allowedSources"]
    cluster.kubectl.apply(pool, base)
    # Triton exits on an empty prefix.
    eventually(lambda: [*cluster.store.objects("triton/")])
    cluster.kubectl.apply(workloads.triton(cluster.state))
    cluster.hosts()


def test_an_upgrade_from_the_release_corrects_what_it_served_and_fails_no_request(bare, tmp_path):
    cluster, kubectl, released = bare, bare.kubectl, tmp_path / "released"
    released.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASED, "operator", "charts"], cwd=ROOT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=released, check=True)
    # STAND-IN for the released images: the sandbox runs whichever code is on this path.
    (code := tmp_path / "code").symlink_to(released / "operator")
    environment = [{"name": "PYTHONPATH", "value": str(code)}]
    values = {"defaultBackend": "onnxruntime", "extraEnv": environment}
    chart = released / "charts" / NAME
    flags = (f"--namespace={NAMESPACE}", "--create-namespace", "--values=-")
    kubectl("install", NAME, str(chart), *flags, text=json.dumps(values), program="helm")
    jobs = {"spec": {"containers": [{"name": "job", "env": environment}]}}
    start_pool(cluster, is_released=True, build={"podTemplate": jobs})
    first, second, third = cluster.train(), cluster.train(), cluster.train()
    cluster.serve("placed", first.uri, replicas=1)
    cluster.serve("wide", first.uri)
    cluster.serve("wide", second.uri)
    cluster.serve("stopped", first.uri)
    steps = {"steps": [{"replicas": 1}, {"pause": {}}]}
    kubectl.apply(cluster.adapter("stopped", third.uri, rollout=steps))
    target = cluster.until("lora/stopped", lambda e: reason(e) == "Paused")["status"]["target"]
    kubectl("annotate", "lora/stopped", f"triton-lora.dev/abort={target}")
    cluster.until("lora/stopped", has_settled)
    samples = {}
    for name in ("reranker", "embedder"):
        published = PUBLISHED[name]
        samples[name] = published.train(published.repository, tmp_path / name)
        source, engine = {"uri": published.uri}, {"backend": "onnxruntime"}
        settings = {"engine": engine, "build": {"podTemplate": jobs}, "task": published.task}
        kubectl.apply(cluster.base(name, source=source, **settings))
        cluster.serve(name, cluster.upload(tmp_path / name, name), base=name)
    scores, vectors = (cluster.answers(name, each.inputs)[0] for name, each in samples.items())
    assert not np.allclose(scores["logits"], samples["reranker"].outputs["logits"], atol=1)
    assert "sentence_embedding" not in vectors
    served = {name: kubectl.get(f"lora/{name}")["status"]["serving"] for name in ("wide", *samples)}

    def is_corrected(adapter):
        return holds(adapter, "Ready") and adapter["status"]["history"][0].get("rules")

    with cluster.traffic("wide", first, second) as traffic:
        code.unlink()
        code.symlink_to(ROOT / "operator")
        shell(cluster, commands_under(INSTALL, "Upgrade")[0])
        leader, *_ = Operator(cluster, NAMESPACE).settled(2)

        # Until an admin allows their prefix, the adapters serve from the store, on new pods too.
        cluster.until("lora/wide", lambda each: "allowedSources" in message(each))
        kubectl("scale", "deployment/triton", "--replicas=3")
        assert cluster.answers_as("wide", second, cluster.hosts(count=3))
        kubectl("scale", "deployment/triton", "--replicas=2")
        kubectl.apply(workloads.pool(cluster.state))
        for name, before in served.items():
            adapter = next(filter(is_corrected, cluster.watch(f"lora/{name}", 600)))
            assert adapter["status"]["serving"] != before
        cluster.until("lora/placed", is_corrected)
        assert value(leader, "condition", type="Stalled") == 1
        assert traffic.await_only(second.name)

        # What the release stored still serves a revert.
        cluster.serve("wide", first.uri)
        assert traffic.await_only(first.name)
        cluster.until("lora/wide", is_corrected)
    assert traffic.failures == []
    for name, sample in samples.items():
        for answer in cluster.answers(name, sample.inputs):
            assert_as_the_library(answer, sample)

    kubectl("patch", "basemodel/bert", "--type=merge", '-p={"spec":{"serving":{"instances":2}}}')
    stopped = cluster.until("lora/stopped", lambda each: each["status"]["target"] != target)
    assert reason(stopped, "Stalled") == "Aborted"
    assert cluster.answers_as("stopped", first)


def test_kustomize_installs_it_and_detach_takes_it_away(bare):
    cluster, kubectl, version = bare, bare.kubectl, bare.train()
    shell(cluster, commands_under(INSTALL, "With kustomize")[0])
    start_pool(cluster)
    cluster.serve("plain", version.uri)
    pods = kubectl.get("pods", f"--namespace={NAMESPACE}")["items"]
    images = [each["spec"]["containers"][0]["image"] for each in pods]
    assert images == [f"registry.example/ml/triton-lora-operator:{VERSION}"] * 2

    shell(cluster, commands_under(INSTALL, "Uninstall")[1])

    assert kubectl.get("deployments,pods", f"--namespace={NAMESPACE}")["items"] == []
    kubectl("delete", "lora/plain", "--timeout=10s")
    assert cluster.answers_as("plain", version)
