"""The CRDs, both charts and a rollout, on the oldest Kubernetes that the charts allow, and the
newest that conda-forge has."""

import json

import pytest
import yaml

from tests.charts.render import CHART, ROOT
from tests.e2e.cluster import Cluster
from tests.sidecar.chart import CHART as POOL_CHART
from tests.sidecar.chart import EVERYTHING, PLAIN, pod_of, render
from triton_lora.errors import Outage
from triton_lora.sandbox.install import KUBERNETES
from triton_lora.sandbox.lifecycle import running

pytestmark = pytest.mark.slow

OLDEST = "1.29.4"


@pytest.fixture(scope="module", params=[OLDEST, KUBERNETES])
def release(request, tmp_path_factory):
    """Starting a sandbox installs the operator's chart."""
    if request.param == KUBERNETES:
        yield request.param, request.getfixturevalue("sandbox")
        return
    folder = tmp_path_factory.mktemp("oldest")
    with running(folder / "sandbox", kubernetes=request.param) as state:
        cluster = Cluster(state, folder)
        cluster.kubectl.apply(cluster.base())
        yield request.param, cluster


def test_the_charts_and_the_manual_promise_the_oldest_that_is_tested():
    minor = OLDEST.rpartition(".")[0]
    for chart in (CHART, POOL_CHART):
        assert yaml.safe_load((chart / "Chart.yaml").read_text())["kubeVersion"] == f">={minor}.0-0"
    assert f"Kubernetes {minor} or later" in (ROOT / "docs" / "guides" / "install.md").read_text()


def test_an_update_in_steps_fails_no_request(release):
    version, cluster = release
    assert json.loads(cluster.kubectl("get", "--raw=/version"))["gitVersion"] == f"v{version}"
    old, new = cluster.train(), cluster.train()
    cluster.serve("anywhere", old.uri)
    with cluster.traffic("anywhere", old, new) as traffic:
        cluster.serve("anywhere", new.uri, rollout={"steps": [{"replicas": "50%"}]})
        assert traffic.await_only(new.name)
    assert traffic.failures == []
    cluster.kubectl("delete", "lora/anywhere", "--timeout=60s")


@pytest.mark.parametrize("replicas", [0, "0%", "101%", "1"])
def test_a_step_that_names_no_count_or_share_is_refused(release, replicas):
    _, cluster = release
    steps = {"steps": [{"replicas": replicas}]}
    with pytest.raises(Outage, match=r"steps\[0\]\.replicas"):
        cluster.kubectl.apply(cluster.adapter("never", "s3://adapters/a", rollout=steps))


def test_the_pools_chart_installs_and_its_pod_is_admitted(release):
    kubectl = release[1].kubectl
    values = json.dumps(PLAIN | {"replicas": 0})
    there = "--namespace=pool-chart"
    flags = (there, "--create-namespace", "--values=-")
    kubectl("install", "triton", str(POOL_CHART), *flags, text=values, program="helm")
    for each in (PLAIN, EVERYTHING):
        pod = pod_of(render(each))
        pod["metadata"] = {"name": "triton"}
        flags = (there, "--dry-run=server", "--validate=strict", "-f", "-")
        assert "created" in kubectl("create", *flags, text=json.dumps(pod))
    assert len(kubectl.get("secret/triton-sidecar", "secret/triton-api-key", there)["items"]) == 2
    kubectl("uninstall", "triton", there, program="helm")
