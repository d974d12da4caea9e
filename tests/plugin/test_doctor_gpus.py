"""What `doctor` says on the first day with a GPU. The nodes and pods are written by hand."""

import re
from pathlib import Path

import pytest
import yaml

from tests.decide.world import POOL, World, stored_base
from tests.sidecar.chart import PLAIN, pod_of, render
from triton_lora.api.adapter import DeviceMemory
from triton_lora.backends.registry import Defaults
from triton_lora.identity.labels import JOB_LABEL
from triton_lora.plugin.doctor.pool_checks import check_pool
from triton_lora.plugin.surroundings import Fleet, GpuSurvey

CHECKS = ("GPU for builds", "driver", "runtime class", "TensorRT builder")
GPU, DRIVER = "nvidia.com/gpu", "nvidia.com/cuda.driver-version.major"


def pod(name="a", tag="25.10-py3", labels=None, **spec):
    triton = {"name": "triton", "image": f"tritonserver:{tag}", "resources": {"limits": {GPU: "1"}}}
    metadata = {"name": name, "uid": name, "labels": labels or {}}
    return {"metadata": metadata, "spec": {"containers": [triton], "nodeName": "n"} | spec}


def node(gpus=2, name="n", product="L4", driver="580", **spec):
    labels = {"nvidia.com/gpu.product": product} | ({DRIVER: driver} if driver else {})
    status = {"allocatable": {GPU: str(gpus), "memory": "64Gi"}}
    return {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}


def examined(nodes=None, pods=None, others=(), classes=(), **base):
    nodes, pods = nodes or [node()], pods or [pod()]
    labels = {each["metadata"]["name"]: each["metadata"]["labels"] for each in nodes}
    fleet = Fleet(POOL, pods, labels, gpus=GpuSurvey(nodes, [*pods, *others], list(classes)))
    findings = check_pool(fleet, [stored_base(**base)], Defaults(), False)
    return {e.check: e.result for e in findings if e.check in CHECKS and e.result != "pass"}


NONE_FREE = {"GPU for builds": "fail"}
TAINTED = node(1, "m", taints=[{"key": "team", "effect": "NoSchedule"}])


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, {}),
        ({"nodes": [node(1)]}, NONE_FREE),
        ({"nodes": [node(1)], "engine": {"backend": "onnxruntime"}}, {}),
        ({"nodes": [node(1), node(1, "m")]}, {}),
        ({"nodes": [node(1), node(1, "m", product="A100")]}, NONE_FREE),
        ({"nodes": [node(1), node(1, "m", unschedulable=True)]}, NONE_FREE),
        ({"nodes": [node(1), TAINTED]}, NONE_FREE),
        ({"nodes": [node(1), TAINTED], "build": {"tolerations": [{"key": "team"}]}}, {}),
        ({"others": [pod("training")]}, NONE_FREE),
        ({"others": [pod("build", labels={JOB_LABEL: "x"})]}, {}),
        ({"build": {"resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}}, NONE_FREE),
        ({"nodes": [node(driver="570")]}, {"driver": "fail"}),
        ({"nodes": [node(driver="570")], "pods": [pod(tag="25.06-py3")]}, {}),
        ({"nodes": [node(driver=None)]}, {"driver": "unknown"}),
        ({"classes": ["nvidia"]}, {"runtime class": "warning"}),
        ({"classes": ["nvidia"], "pods": [pod(runtimeClassName="nvidia")]}, {}),
        ({"pods": [pod(runtimeClassName="nvidia")]}, {"runtime class": "fail"}),
        ({"pods": [pod(tag="24.10-py3")]}, {"TensorRT builder": "fail"}),
    ],
)
def test_each_obstacle_is_found(case, expected):
    assert examined(**case) == expected


def test_what_may_not_be_read_does_not_pass():
    fleet = Fleet(POOL, [pod()], None, gpus=GpuSurvey(None, None, None))
    findings = check_pool(fleet, [stored_base()], Defaults(), False)
    assert [each.result for each in findings if each.check in CHECKS] == ["unknown"] * 3


@pytest.mark.parametrize(
    ("title", "gpus", "backend"), [("One GPU", 1, "onnxruntime"), ("Two GPUs", 2, "tensorrt")]
)
def test_the_manuals_recipes_fit_their_gpus(title, gpus, backend):
    page = (Path(__file__).parents[2] / "docs/guides/gpus.md").read_text()
    values = yaml.safe_load(re.search(rf"### {title}\n.*?```yaml\n(.*?)```", page, re.S)[1])
    objects = render(PLAIN | values)
    spec, triton = objects["Deployment"]["spec"], pod_of(objects)
    triton["spec"]["nodeName"] = "n"

    assert examined([node(gpus)], [triton] * spec["replicas"], engine={"backend": backend}) == {}
    assert spec["replicas"] + spec["strategy"]["rollingUpdate"]["maxSurge"] <= gpus


@pytest.mark.parametrize(
    ("values", "factors", "result"),
    [
        ({}, 200, "pass"),
        ({"gpus": 2}, 200, "pass"),
        ({"gpus": 0, "resources": {"limits": {"nvidia.com/mig-1g.10gb": 1}}}, 200, "pass"),
        ({}, 300, "warning"),
        ({"cudaPoolMiB": 600}, 300, "pass"),
        ({"cudaPoolMiB": 0}, 33, "warning"),
        (
            {
                "cudaPoolMiB": 0,
                "gpus": 2,
                "extraArgs": ["--cuda-memory-pool-byte-size=0:999999999"],
            },
            33,
            "warning",
        ),
    ],
)
def test_the_charts_cuda_pool_must_hold_two_batches_of_factors(values, factors, result):
    world = World()
    world.device_memory = DeviceMemory(activations=0, buffers=factors * 2**20)
    world.serve("v1", mode="Runtime")
    pods = [pod_of(render(PLAIN | values))]
    fleet = Fleet(POOL, pods, {}, gpus=GpuSurvey([], pods, []))

    findings = check_pool(fleet, [world.base], Defaults(), False, [world.adapter])

    assert [each.result for each in findings if each.check == "CUDA pool"] == [result]
