"""Pools of two pretended GPU types and two images. The models are ONNX, so that they can serve."""

import pytest

from tests.e2e.cluster import GPUS, eventually, message, reason
from tests.plugin import commands
from triton_lora.sandbox import workloads
from triton_lora.sandbox.session import holds

NAME, NEXT = "fleet", "sandbox/tritonserver:26.01"


@pytest.fixture
def version(cluster):
    version = cluster.train()
    cluster.warm_up()
    pool = cluster.start_triton(NAME, replicas=1, gpu=GPUS[0])
    cluster.kubectl.apply(pool, cluster.base(NAME, pool=NAME))
    cluster.serve(NAME, version.uri, base=NAME)
    return version


def deploy(cluster, gpu, **options):
    deployment = workloads.triton(cluster.state, NAME, 1, f"s3://models/{NAME}", gpu=gpu, **options)
    cluster.kubectl.apply(deployment)
    return f"deployment/{deployment['metadata']['name']}"


def edit_pool(cluster, **spec):
    pool = workloads.pool(cluster.state, NAME, f"s3://models/{NAME}")
    cluster.kubectl.apply(pool | {"spec": pool["spec"] | spec})


def served_models(cluster):
    return {cluster.front(host, NAME) for host in cluster.ready_replicas(NAME).values()}


def test_one_onnxruntime_build_serves_every_gpu_type_and_image(cluster, version):
    builds, update = cluster.builds_started(), cluster.train()
    edit_pool(cluster, prebuildFor=[NEXT])
    cluster.until(f"tritonpool/{NAME}", lambda pool: holds(pool, "Prebuilt"))
    deploy(cluster, GPUS[1], image=NEXT)
    hosts = cluster.hosts(NAME)
    assert cluster.answers_as(NAME, version, hosts)
    assert (len(served_models(cluster)), cluster.builds_started()) == (1, builds)

    with cluster.traffic(NAME, version, update, hosts=hosts) as traffic:
        cluster.serve(NAME, update.uri, base=NAME)
        assert traffic.await_only(update.name)
    assert traffic.failures == []
    assert (len(served_models(cluster)), cluster.builds_started()) == (1, builds + 1)


def test_a_pod_that_asks_for_a_gpu_and_gets_the_cpu_is_a_stall(cluster, version):
    """The node's GPU is pretended, so the real Triton finds none, as with too old a driver."""
    sound = cluster.ready_replicas(NAME)
    deployment = workloads.triton(cluster.state, NAME, 1, f"s3://models/{NAME}", gpu=GPUS[1])
    (triton,) = deployment["spec"]["template"]["spec"]["containers"]
    triton["resources"] = {"limits": {"nvidia.com/gpu": 1}}
    cluster.kubectl.apply(deployment)

    pool = cluster.until(f"tritonpool/{NAME}", lambda e: reason(e, "Stalled") == "ServingOnCpu")
    assert "driver" in message(pool)
    cluster.until(f"lora/{NAME}", lambda each: each["status"]["pods"] == "2/2")
    assert cluster.ready_replicas(NAME) == sound

    doctor = commands.run("--kubeconfig", cluster.state.kubeconfig, "doctor", NAME, "-o", "json")
    found = {(each["check"], each["result"]) for each in doctor.json["checks"]}
    assert {("status", "fail"), ("driver", "unknown"), ("runtime class", "pass")} <= found
    assert ("control mode", "fail") not in found

    # As the last pod it is better than none.
    cluster.kubectl("delete", f"deployment/{NAME}-{GPUS[0].lower()}")
    cluster.until(f"lora/{NAME}", lambda each: reason(each, "Stalled") == "ServingOnCpu")
    eventually(lambda: cluster.ready_replicas(NAME).keys() - sound.keys())
    (host,) = (host for pod, host in cluster.ready_replicas(NAME).items() if pod not in sound)
    assert cluster.answers_as(NAME, version, [host])
