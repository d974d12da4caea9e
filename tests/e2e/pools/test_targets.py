"""Pools of two pretended GPU types and two images. The models are ONNX, so that they can serve."""

import pytest

from tests.e2e.cluster import GPUS, eventually, message, reason
from tests.plugin import commands
from triton_lora.sandbox import workloads
from triton_lora.sandbox.session import holds

NAME, NEXT = "fleet", "sandbox/tritonserver:26.01"


@pytest.fixture(scope="module")
def fleet(sandbox):
    sandbox.warm_up()
    pool = sandbox.start_triton(NAME, replicas=1, gpu=GPUS[0])
    sandbox.kubectl.apply(pool, sandbox.base(NAME, pool=NAME))
    sandbox.serve(NAME, sandbox.shared().uri, base=NAME)
    yield
    sandbox.kubectl("delete", "lora,basemodel,tritonpool", NAME, "--timeout=60s")
    sandbox.kubectl("delete", "deployment", f"--selector=app={NAME}")


@pytest.fixture
def version(fleet, cluster):
    """The adapter serves on one replica of the first type, whatever an earlier test has left."""
    edit_pool(cluster)
    deploy(cluster, GPUS[0])
    cluster.hosts(NAME, count=1)
    cluster.serve(NAME, cluster.shared().uri, base=NAME)
    return cluster.shared()


def deploy(cluster, gpu, **options):
    deployment = workloads.triton(cluster.state, NAME, 1, f"s3://models/{NAME}", gpu=gpu, **options)
    cluster.kubectl.apply(deployment)
    return f"deployment/{deployment['metadata']['name']}"


def edit_pool(cluster, **spec):
    pool = workloads.pool(cluster.state, NAME, f"s3://models/{NAME}")
    cluster.kubectl.apply(pool | {"spec": pool["spec"] | spec})


def served_models(cluster):
    return {cluster.alias_target(host, NAME) for host in cluster.ready_replicas(NAME).values()}


def test_one_onnxruntime_build_serves_every_gpu_type_and_image(cluster, version):
    builds, update = cluster.builds_started(), cluster.shared(1)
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
