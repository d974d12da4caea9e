"""From the released pool chart to this one, with Helm and by a plain apply."""

import json
import subprocess
from functools import partial

import pytest
import urllib3

from tests.charts.render import ROOT
from tests.e2e.cluster import eventually, message
from tests.e2e.test_upgrade import RELEASED
from tests.sidecar.chart import CHART
from triton_lora.errors import Outage
from triton_lora.sandbox.session import holds

NAME = "aged"
SECRETS = (f"secret/{NAME}-sidecar", f"secret/{NAME}-api-key")
CLOSED = {"sidecar": {"enabled": True}, "restrictedApi": {"enabled": True}}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder, path = tmp_path_factory.mktemp("released"), CHART.relative_to(ROOT)
    archive = subprocess.check_output(["git", "archive", RELEASED, path], cwd=ROOT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=folder, check=True)
    return folder / path


@pytest.fixture
def helm(cluster):
    def run(verb, chart, *flags, **values):
        arguments = (verb, NAME, str(chart), "--values=-", *flags)
        return cluster.kubectl(*arguments, text=json.dumps(values), program="helm")

    yield run
    cluster.kubectl("delete", "lora", "--all", "--timeout=60s")
    cluster.kubectl("uninstall", NAME, "--ignore-not-found", program="helm")
    cluster.kubectl("delete", *SECRETS, "--ignore-not-found")


def values_of(cluster, **more):
    store = {"uri": f"s3://models/{NAME}", "endpoint": cluster.state.url("s3")}
    return {
        "replicas": 0,
        "gpus": 0,
        "podLabels": {"app": NAME},
        "store": store | {"region": "us-east-1", "existingSecret": "store"},
    } | more


def secrets_of(cluster):
    return [each["data"] for each in cluster.kubectl.get(*SECRETS)["items"]]


def test_a_rendering_that_is_applied_makes_its_secrets_once_and_may_make_no_other(cluster, helm):
    kubectl, job = cluster.kubectl, f"job/{NAME}-secrets"
    rendering = helm("template", CHART, **values_of(cluster))

    def apply():
        kubectl("apply", "-f-", text=rendering)
        kubectl("wait", job, "--for=condition=Complete", "--timeout=90s")
        log = kubectl("logs", job)
        kubectl("delete", job)
        return secrets_of(cluster), log

    try:
        (first, made), (second, kept) = apply(), apply()
        as_hook = partial(kubectl, f"--as=system:serviceaccount:default:{NAME}-secrets")
        for command in (("get", "secret/store"), ("create", "secret", "generic", "other")):
            with pytest.raises(Outage, match="forbidden"):
                as_hook(*command)
    finally:
        kubectl("delete", "-f-", "--ignore-not-found", text=rendering)

    assert first == second
    assert first[0]["token"] != first[1]["key"]
    assert (made.count("Made"), kept.count("Kept")) == (2, 2)


@pytest.mark.release
@pytest.mark.parametrize("flag", ["--reset-values", "--reuse-values", "--reset-then-reuse-values"])
def test_an_upgrade_keeps_the_secrets_that_the_released_chart_made(cluster, helm, released, flag):
    values = values_of(cluster, **CLOSED)
    helm("install", released, **values)
    before = secrets_of(cluster)
    helm("upgrade", CHART, flag, **(values if flag == "--reset-values" else {}))
    assert secrets_of(cluster) == before


@pytest.mark.release
@pytest.mark.timeout(900)
def test_an_open_pool_serves_through_every_stage_of_its_upgrade(cluster, helm, released):
    kubectl, version, deployment = cluster.kubectl, cluster.train(), f"deployment/{NAME}"
    allowing = {"spec": {"allowedSources": [{"prefix": "s3://adapters/"}]}}
    cluster.warm_up()
    for each in cluster.store.objects("triton/.triton-lora/exports/"):
        cluster.store.copy(each.key, each.key.replace("triton", NAME, 1))
    helm("install", released, **values_of(cluster, replicas=1, pool=allowing))
    kubectl.apply(cluster.base(NAME, pool=NAME))
    cluster.serve("steady", version.uri, base=NAME)

    def serving_pod():
        kubectl("rollout", "status", deployment, "--timeout=180s")
        ((pod, host),) = eventually(
            lambda: len(e := cluster.ready_replicas(NAME)) == 1 and e
        ).items()
        assert cluster.answers_as("steady", version, [host])
        return pod, host

    def index_status(host):
        return urllib3.request("POST", f"http://{host}:8000/v2/repository/index").status

    # The old chart's defaults stay in force.
    assert "WARNING" in helm("upgrade", CHART, "--reuse-values")
    pod, host = serving_pod()
    assert index_status(host) == 200

    # STAND-IN for an image that cannot be pulled: the hook's pod finds no node.
    targets, reset = (deployment, f"tritonpool/{NAME}"), "--reset-then-reuse-values"
    before = [each["spec"] for each in kubectl.get(*targets)["items"]]
    with pytest.raises(Outage, match="pre-upgrade"):
        helm("upgrade", CHART, reset, "--timeout=3s", nodeSelector={"no": "node"})
    assert [each["spec"] for each in kubectl.get(*targets)["items"]] == before

    # No prefix is allowed, and the new pod waits as if for a GPU. The old one still reloads.
    waiting = {"limits": {"nvidia.com/gpu": 99}}
    helm("upgrade", CHART, reset, resources=waiting, pool={"spec": {"allowedSources": None}})
    assert "sidecar" in kubectl.get(f"tritonpool/{NAME}")["spec"]
    cluster.until("lora/steady", lambda each: "allowedSources" in message(each))
    cluster.process_of(kubectl.get(f"pod/{pod}")).kill()
    eventually(lambda: kubectl("logs", pod).count("successfully loaded 'triton-lora-ready'") > 1)
    assert cluster.answers_as("steady", version, [host])

    builds = cluster.builds_started()
    helm("upgrade", CHART, "--reset-values", **values_of(cluster, replicas=1))
    _, host = serving_pod()
    assert (index_status(host), cluster.builds_started()) == (403, builds)
    cluster.until("lora/steady", lambda each: holds(each, "Ready"))
