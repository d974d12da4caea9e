"""From the released operator to this one, by the manual's own commands."""

import json
import os
import re
import subprocess

import pytest

from tests.charts.render import NAME, ROOT, VERSION
from tests.docs.pages import commands_under
from tests.e2e.cluster import Cluster, eventually
from tests.e2e.operator_release import Operator, value, work_done
from triton_lora.sandbox import workloads
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.session import holds

pytestmark = [pytest.mark.release, pytest.mark.timeout(1200)]

RELEASED = "deed28d"
NAMESPACE = "triton-lora"
INSTALL = ROOT / "docs" / "install.md"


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


def start_pool(cluster, **base):
    cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")
    base = cluster.base(engine={"backend": "onnxruntime"}, **base)
    cluster.kubectl.apply(workloads.pool(cluster.state), base)
    # Triton exits on an empty prefix.
    eventually(lambda: [*cluster.store.objects("triton/")])
    cluster.kubectl.apply(workloads.triton(cluster.state))
    cluster.hosts()


def test_an_upgrade_from_the_release_loads_and_builds_nothing_again(bare, tmp_path):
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
    start_pool(cluster, build={"podTemplate": jobs})
    first, second, third = cluster.train(), cluster.train(), cluster.train()
    cluster.serve("placed", first.uri, replicas=1)
    cluster.serve("wide", first.uri)
    cluster.serve("wide", second.uri)
    log = kubectl("logs", f"deployment/{NAME}", f"--namespace={NAMESPACE}")
    assert re.match(r"[\d-]+ [\d:,]+ ", log), "only the release logs in plain text by default"
    before, operator = work_done(cluster), Operator(cluster, NAMESPACE)

    with cluster.traffic("wide", first, second, third) as traffic:
        code.unlink()
        code.symlink_to(ROOT / "operator")
        for replicas in (1, 2):
            shell(cluster, commands_under(INSTALL, "Upgrade")[0])
            leader, *_ = operator.settled(replicas)
            eventually(lambda at=leader: value(at, "condition", type="Ready") == 4)
        assert work_done(cluster) == before

        # What the release stored still serves a revert, and its export a new build.
        cluster.serve("wide", first.uri)
        assert traffic.await_only(first.name)
        assert cluster.jobs_created() == before[0]
        cluster.serve("wide", third.uri)
        assert traffic.await_only(third.name)
    assert traffic.failures == []
    assert [each for each in cluster.jobs_created()[len(before[0]) :] if "-export-" in each] == []
    assert holds(kubectl.get("lora/placed"), "Ready")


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
