"""Pools of two pretended GPU types and two images. The models are ONNX, so that they can serve."""

import pytest

from tests.e2e.cluster import GPUS, eventually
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


def served_targets(cluster):
    """(image, GPU) of the build that each ready pod's name leads to, as Triton tells it."""
    builds = cluster.kubectl.get(f"lora/{NAME}")["status"]["history"][0]["builds"]
    targets = {each["model"]: (each["target"]["image"], each["target"]["gpu"]) for each in builds}
    fronts = (cluster.front(host, NAME) for host in cluster.ready_replicas(NAME).values())
    return sorted(targets[model] for model in fronts)


def waits_for_its_build(cluster):
    """Holds the next build still, and checks that a pod stays out of the traffic meanwhile."""
    before = cluster.ready_replicas(NAME)
    with cluster.frozen(cluster.next_pod("build")):
        adapter = cluster.until(
            f"lora/{NAME}",
            lambda each: "AwaitingBuild" in [e["state"] for e in each["status"]["replicas"]],
        )
        assert holds(adapter, "Ready")
        cluster.until(
            f"tritonpool/{NAME}",
            lambda each: any(
                "Waiting for" in e.get("message", "") for e in each["status"]["replicas"]
            ),
        )
        assert cluster.ready_replicas(NAME) == before


def test_a_pod_of_a_new_gpu_type_waits_for_a_build_of_its_own(cluster, version):
    deploy(cluster, GPUS[1])
    waits_for_its_build(cluster)
    hosts = cluster.hosts(NAME)
    assert cluster.answers_as(NAME, version, hosts)
    assert served_targets(cluster) == sorted((workloads.TRITON_IMAGE, gpu) for gpu in GPUS)

    builds, update = cluster.builds_started(), cluster.train()
    with cluster.traffic(NAME, version, update, hosts=hosts) as traffic:
        cluster.serve(NAME, update.uri, base=NAME)
        assert traffic.await_only(update.name)
        assert cluster.builds_started() == builds + 2

        edit_pool(cluster, targets={"gpu": GPUS[0], "image": "pinned:1"})
        eventually(lambda: served_targets(cluster) == [("pinned:1", GPUS[0])] * 2)
        assert cluster.builds_started() == builds + 3
    assert traffic.failures == []


@pytest.mark.slow
def test_an_image_upgrade_with_and_without_prebuilding(cluster, version):
    old, builds = (workloads.TRITON_IMAGE, GPUS[0]), cluster.builds_started()
    (host,) = cluster.hosts(NAME, count=1)
    edit_pool(cluster, prebuildFor=[NEXT])
    cluster.until(f"tritonpool/{NAME}", lambda pool: holds(pool, "Prebuilt"))
    assert cluster.builds_started() == builds + 1

    # Paused after its first new pod, a rolling update has both images in the traffic.
    deployment = f"deployment/{NAME}-{GPUS[0].lower()}"
    cluster.kubectl("patch", deployment, "--type=merge", "-p", '{"spec": {"minReadySeconds": 500}}')
    with cluster.traffic(NAME, version, hosts=[host]) as traffic:
        cluster.kubectl("set", "image", deployment, f"*={NEXT}")
        assert cluster.answers_as(NAME, version, cluster.hosts(NAME))
        assert served_targets(cluster) == [old, (NEXT, GPUS[0])]
    assert traffic.failures == []
    cluster.kubectl("patch", deployment, "--type=merge", "-p", '{"spec": {"minReadySeconds": 0}}')
    cluster.kubectl("rollout", "status", deployment, "--timeout=90s")

    edit_pool(cluster)
    cluster.kubectl("rollout", "undo", deployment)
    cluster.kubectl("rollout", "status", deployment, "--timeout=90s")
    assert served_targets(cluster) == [old]
    assert cluster.builds_started() == builds + 1

    cluster.kubectl("set", "image", deployment, "*=sandbox/tritonserver:26.02")
    waits_for_its_build(cluster)
    cluster.kubectl("rollout", "status", deployment, "--timeout=90s")
    assert cluster.answers_as(NAME, version, cluster.hosts(NAME, count=1))
