"""An admin's mistakes take nothing out of service, and are named until they are mended."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.e2e.cluster import eventually, message, reason
from triton_lora.sandbox import workloads
from triton_lora.sandbox.session import holds

pytestmark = pytest.mark.slow


@pytest.fixture
def pool(cluster):
    """The pool `own`, with one pod that serves the adapter `kept`."""
    cluster.warm_up()
    pool = cluster.start_triton("own", replicas=1)
    cluster.kubectl.apply(pool, cluster.base("own", "own"))
    cluster.serve("kept", cluster.shared().uri, base="own")
    return pool


def changed(pool, **spec):
    return pool | {"spec": pool["spec"] | spec}


def pool_says(cluster, expected, name="own"):
    return cluster.until(f"tritonpool/{name}", lambda each: reason(each) == expected)


@contextmanager
def routed_throughout(cluster):
    """Fails if any version of the adapter's EndpointSlice has no endpoint, or another port."""
    versions = cluster.watch("endpointslice/lora-kept")
    seen = [next(versions)]
    yield
    cluster.kubectl("label", "endpointslice/lora-kept", "checked=yes")
    while "checked" not in seen[-1]["metadata"]["labels"]:
        seen.append(next(versions))
    versions.close()
    routes = {(len(each.get("endpoints") or ()), each["ports"][0]["port"]) for each in seen}
    assert routes == {(1, 8000)}


def plugin(cluster, *arguments):
    environment = os.environ | cluster.state.environment() | {"COLUMNS": "200"}
    command = [sys.executable, "-m", "triton_lora", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_wrong_selector_or_port_is_named_and_what_serves_stays_routed(cluster, pool):
    (pod,) = cluster.ready_replicas("own")
    typo = changed(pool, selector={"matchLabels": {"app": "onw"}})

    with routed_throughout(cluster):
        cluster.kubectl.apply(typo)
        assert f"Pod {pod} stays in the pool" in message(pool_says(cluster, "NoReplicas"))
        cluster.restart_operator()
        cluster.serve("kept", cluster.shared().uri, base="own", scale=0.5)

        # It matches a pod that is ready, and is no Triton.
        cluster.kubectl.apply(changed(pool, selector={"matchLabels": {"app": "minio"}}))
        cluster.until("tritonpool/own", lambda each: each["status"]["pods"] == "1/2")

        cluster.kubectl.apply(changed(pool, httpPort=8002))
        assert "Triton listens on 8000" in message(pool_says(cluster, "WrongHttpPort"))
        doctor = plugin(cluster, "doctor", "own")
        assert (doctor.returncode, "WrongHttpPort" in doctor.stdout) == (1, True)

        cluster.kubectl.apply(pool)
        pool_says(cluster, "Serving")


@pytest.mark.release
def test_a_pool_moves_to_other_pods_once_they_serve(cluster, pool):
    cluster.kubectl.apply(workloads.triton(cluster.state, "next", 1, "s3://models/own"))
    cluster.kubectl.apply(changed(pool, selector={"matchLabels": {"app": "next"}}))

    (host,) = cluster.hosts("next", 1)
    slices = cluster.watch("endpointslice/lora-kept")
    for each in slices:
        addresses = [endpoint["addresses"][0] for endpoint in each.get("endpoints") or ()]
        assert addresses
        if addresses == [host]:
            break
    assert cluster.answers_as("kept", cluster.shared(), [host])
    assert pool_says(cluster, "Serving")["status"]["pods"] == "1/1"


def test_a_pool_that_is_renamed_in_argo_cds_order_stays_routed(cluster, pool):
    with routed_throughout(cluster):
        cluster.kubectl.apply(
            pool | {"metadata": {"name": "renamed"}}, cluster.base("own", "renamed")
        )
        pool_says(cluster, "PodTaken", "renamed")
        cluster.kubectl("delete", "tritonpool/own")
        cluster.until("lora/kept", lambda e: e["status"]["pool"] == "renamed" and holds(e, "Ready"))


@pytest.mark.release
def test_a_corrected_secret_is_tried_without_a_retry(cluster):
    def keys(secret):
        values = {"AWS_ACCESS_KEY_ID": "sandbox", "AWS_SECRET_ACCESS_KEY": secret}
        metadata = {"name": "team"}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": values}

    access = {"secretRef": {"name": "team"}, "endpoint": cluster.state.url("s3")}
    cluster.kubectl.apply(
        keys("wrong"),
        cluster.base("team", allowedSources=[{"prefix": "s3://adapters/", **access}]),
        cluster.base("private", source={"uri": cluster.base_uri, **access}),
    )
    assert reason(cluster.settle("denied", cluster.shared().uri, base="team")) == "SourceDenied"
    cluster.until("basemodel/private", lambda each: reason(each) == "SourceDenied")
    jobs = len(cluster.jobs_created())

    cluster.kubectl.apply(keys(cluster.state.s3_secret))

    for target in ("lora/denied", "basemodel/private"):
        cluster.until(target, lambda each: holds(each, "Ready"))
    again = [
        each for each in cluster.jobs_created()[jobs:] if each.startswith(("denied", "private"))
    ]
    assert len(again) == 2


def test_status_says_that_it_is_stale_while_no_operator_runs(cluster):
    cluster.serve("left", cluster.shared().uri)
    assert "Stale" not in plugin(cluster, "status", "left").stdout
    operator = "deployment/triton-lora-operator"

    cluster.kubectl("scale", operator, "--replicas=0")
    try:
        eventually(lambda: "availableReplicas" not in cluster.kubectl.get(operator)["status"])
        one, every = (plugin(cluster, "status", *each).stdout for each in (["left"], []))
        summary = json.loads(plugin(cluster, "status", "left", "-o", "json").stdout)
    finally:
        cluster.kubectl("scale", operator, "--replicas=1")
        cluster.kubectl("rollout", "status", operator)

    assert all("Stale: The operator default/triton-lora-operator" in each for each in (one, every))
    assert ["Available:", "unknown"] in map(str.split, one.splitlines())
    assert (summary["available"], bool(summary["stale"])) == (False, True)


def test_an_endpoint_that_no_client_takes_is_named_in_status(cluster):
    pool = workloads.pool(cluster.state, "mistyped", "s3://models/mistyped")
    pool["spec"]["store"]["endpoint"] = "http://not_a_host.invalid:9000"
    cluster.kubectl.apply(pool)

    found = cluster.until("tritonpool/mistyped", reason)

    assert reason(found) == "InvalidEndpoint"
    assert "spec.store.endpoint" in message(found)
