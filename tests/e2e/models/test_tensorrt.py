"""The nodes' GPUs are pretended, TensorRT-RTX builds the engine, and no Triton here can load it."""

import hashlib
import json

import onnx
import pytest

from tests.charts.render import VERSION
from tests.e2e.cluster import GPUS, message, reason
from triton_lora.sandbox import workloads
from triton_lora.sandbox.session import has_settled, holds

TENSORRT = {"backend": "tensorrt"}


def offer_gpus(cluster, node, count):
    patch = json.dumps({"status": {"allocatable": {"nvidia.com/gpu": str(count)}}})
    cluster.kubectl("patch", f"node/{node}", "--subresource=status", "--type=merge", "-p", patch)


def start(cluster, name, **spec):
    cluster.warm_up()
    pool = cluster.start_triton(name, replicas=1, gpu=GPUS[1])
    cluster.kubectl.apply(pool, cluster.base(name, pool=name, engine=TENSORRT, **spec))
    return pool


def stored(cluster, name, kind):
    return [each.key for each in cluster.store.objects(f"{name}/.triton-lora/{kind}/")]


def test_a_build_waits_for_its_type_of_gpu_and_stores_a_real_engine(cluster):
    start(cluster, "gpu", build={"timeout": "10m"})
    offer_gpus(cluster, "gpu-2", 0)
    try:
        # A bad adapter is told so without one.
        assert (
            reason(cluster.settle("engine", "s3://adapters/none", base="gpu")) == "SourceNotFound"
        )
        cluster.kubectl.apply(cluster.adapter("engine", cluster.train().uri, base="gpu"))
        queued = cluster.until("lora/engine", lambda adapter: reason(adapter) == "Queued")
        assert "Insufficient nvidia.com/gpu" in message(queued)
        pod = cluster.next_pod("build")
        job = cluster.kubectl.get(f"job/{pod['metadata']['labels']['job-name']}")
        # A Job's own deadline would run during this wait. A pod's starts on the node.
        assert "activeDeadlineSeconds" not in job["spec"]
        assert pod["spec"]["activeDeadlineSeconds"] == 600
    finally:
        offer_gpus(cluster, "gpu-2", 4)

    adapter = cluster.until("lora/engine", has_settled)
    pod = cluster.kubectl.get(f"pod/{pod['metadata']['name']}")
    assert pod["spec"]["nodeName"] == "gpu-2"
    assert pod["spec"]["containers"][0]["image"].endswith(f"tensorrt-builder:{VERSION}-24.10")
    (key,) = [each for each in stored(cluster, "gpu", "artifacts") if each.endswith(".json")]
    artifact = json.loads(cluster.store.read(key))
    target = {"image": workloads.TRITON_IMAGE, "gpu": GPUS[1], "runtime": "tensorrt-rtx"}
    assert artifact["target"] == target
    assert list(artifact["files"]) == ["model.plan"]
    assert artifact["files"]["model.plan"]["size"] > 10_000
    (build,) = adapter["status"]["candidate"]["builds"]
    assert build["deviceMemory"] == artifact["deviceMemory"]
    taken = build["size"] + sum(build["deviceMemory"].values())
    assert adapter["status"]["memory"] == {build["model"]: taken}
    assert reason(adapter, "Stalled") == "LoadFailed"
    assert "a Triton image that has this backend" in message(adapter)

    # A second adapter shares the timing cache, and survives its damage.
    (timings,) = stored(cluster, "gpu", "timing")
    whole = cluster.store.read(timings)
    cluster.store.write(timings, b"damaged")
    assert reason(cluster.settle("second", cluster.train().uri, base="gpu")) == "LoadFailed"
    assert stored(cluster, "gpu", "timing") == [timings]
    assert cluster.store.read(timings) == whole


@pytest.mark.slow
def test_a_wrong_builder_and_tensorrts_own_error_reach_the_status(cluster):
    pool = start(cluster, "faulty")
    builders = [
        {"serverImage": workloads.TRITON_IMAGE, "image": "ours:1", "tensorrtVersion": "10.5"}
    ]
    cluster.kubectl.apply(pool | {"spec": pool["spec"] | {"builders": builders}})
    cluster.until("tritonpool/faulty", lambda each: holds(each, "Ready"))
    stalled = cluster.settle("faulty", cluster.train().uri, base="faulty")
    assert reason(stalled, "Stalled") == "TensorRtMismatch"
    assert f"{workloads.TRITON_IMAGE} has 10.5" in message(stalled)

    for key in (
        each for each in stored(cluster, "faulty", "exports") if each.endswith("manifest.json")
    ):
        manifest = json.loads(cluster.store.read(key))
        file = manifest["files"]["skeleton.onnx"]
        model = onnx.load_from_string(cluster.store.read(f"faulty/{file['key']}"))
        model.graph.node[-1].op_type = "Homemade"
        data = model.SerializeToString()
        file |= {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
        cluster.store.write(f"faulty/{file['key']}", data)
        cluster.store.write(key, json.dumps(manifest).encode())
    cluster.kubectl.apply(pool)
    stalled = cluster.until("lora/faulty", lambda e: reason(e, "Stalled") == "EngineBuildFailed")
    assert "Plugin not found" in message(stalled)

    cluster.kubectl("delete", "jobs", "--selector=triton-lora.dev/base-model=faulty")
    assert "Plugin not found" in cluster.log_of(stalled["status"]["candidate"]["builds"][0])
