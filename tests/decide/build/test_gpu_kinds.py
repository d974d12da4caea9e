"""Pods on GKE, on MIG slices and without a working GPU, and models that suit every GPU."""

import pytest

from tests.decide.world import POOL, START, replica, stored_base
from triton_lora.api.recipe import Target
from triton_lora.backends.registry import Defaults
from triton_lora.decide import pods
from triton_lora.decide.build import builds
from triton_lora.decide.capacity.gpus import GKE_LABEL
from triton_lora.decide.pool import decide_pool
from triton_lora.decide.replicas import read_pod

A100 = {"nvidia.com/gpu.product": "A100", "nvidia.com/gpu.memory": "81920"}
SLICE = "nvidia.com/mig-1g.10gb"
PARTITION = {"cloud.google.com/gke-gpu-partition-size": "1g.5gb"}


@pytest.mark.parametrize(
    ("labels", "resource", "gpu", "memory"),
    [
        (A100, "nvidia.com/gpu", "A100", 81920 << 20),
        (A100 | {f"{SLICE}.memory": "9728"}, SLICE, "A100", 9728 << 20),
        (A100, SLICE, "A100", 10e9),
        (A100 | {GKE_LABEL: "nvidia-a100-80gb"}, "nvidia.com/gpu", "A100", 81920 << 20),
        ({GKE_LABEL: "nvidia-l4"}, "nvidia.com/gpu", "nvidia-l4", 24e9),
        ({GKE_LABEL: "nvidia-h200-141gb"}, "nvidia.com/gpu", "nvidia-h200-141gb", 141e9),
        ({GKE_LABEL: "nvidia-a100-80gb"} | PARTITION, "nvidia.com/gpu", "nvidia-a100-80gb", 5e9),
        ({GKE_LABEL: "nvidia-next"}, "nvidia.com/gpu", "nvidia-next", None),
    ],
)
def test_the_type_and_the_budget_are_those_of_what_the_pod_gets(labels, resource, gpu, memory):
    container = {"name": "triton", "image": "t", "resources": {"limits": {resource: "1"}}}
    pod = {"metadata": {"name": "a", "uid": "1"}, "spec": {"containers": [container]}}
    pod["spec"]["nodeName"] = "n"
    view = read_pod(pod, POOL.spec, labels)
    assert (view.target.gpu, view.budget) == (gpu, memory and int(memory * 0.9))
    assert view.asks_for_gpu


def test_an_engine_from_before_gkes_label_serves_until_its_type_is_built(world):
    world.serve("v1")
    typed = {"target": Target(image="t:1", gpu="nvidia-l4"), "gpu_label": GKE_LABEL}
    for pod in "ab":
        world.change(pod, **typed)
    world.loaded_models.pop("b")
    world.decide()
    assert [e.node.node_selector for e in world.decision.jobs] == [{GKE_LABEL: "nvidia-l4"}]
    while world.steps:
        world.finish_steps()
    assert (world.decision.state.kind, world.serving) == ("ready", {"a": "v1", "b": "v1"})
    before = world.loaded_models["a"].alias
    assert world.finish() != before


def test_a_pod_on_the_cpu_gets_new_traffic_only_where_no_better_one_serves(world):
    world.replicas["c"] = replica("c", on_cpu=True, admitted=False, pod_ready=False)

    def decided():
        decision = decide_pool(world.pool_view, [], Defaults(), START)
        assert (decision.state.kind, decision.state.reason) == ("stalled", "ServingOnCpu")
        return decision.admit

    assert decided() == ()
    for pod in "ab":
        world.change(pod, on_cpu=True)
    assert decided() == ("c",)


@pytest.fixture
def onnx(world):
    world.base = stored_base(engine={"backend": "onnxruntime"})
    for pod, gpu in zip("ab", ("L4", "A100"), strict=True):
        world.change(pod, target=Target(image="t:1", gpu=gpu))
    return world


def build_jobs(world):
    return [name for name in world.jobs if "-build-" in name]


def add_pod(world):
    world.replicas["c"] = replica("c", target=Target(image="t:2", gpu="H100"))
    world.decide()


def test_onnxruntime_is_built_once_for_all_gpus_and_images(onnx):
    onnx.serve("v1")
    onnx.edit_pool(prebuildFor=["t:3"])
    add_pod(onnx)
    onnx.finish()
    assert len(build_jobs(onnx)) == len({each.alias for each in onnx.loaded_models.values()}) == 1


@pytest.fixture
def upgraded(onnx, monkeypatch):
    """Two revisions, each built for each target, as 0.2 did."""
    with monkeypatch.context() as patch:
        for module in (builds, pods):
            patch.setattr(module, "engine_target", lambda server, *_: server)
        patch.setattr(builds, "_former_places", lambda *_: {})
        patch.setattr(
            "triton_lora.api.adapter.Revision.build_for",
            lambda self, target: next((e for e in self.builds if e.target == target), None),
        )
        onnx.serve("v1")
        onnx.serve("v2")
    assert len(build_jobs(onnx)) == 4
    return onnx


def test_models_stored_for_each_target_stay_where_they_are_and_serve_new_pods(upgraded):
    assert (upgraded.decide().kind, upgraded.steps, upgraded.wanted_jobs) == ("ready", [], [])
    add_pod(upgraded)
    assert (upgraded.steps, upgraded.wanted_jobs) == ([("Stage", "c")], [])
    upgraded.finish()
    upgraded.apply("v1")
    assert upgraded.wanted_jobs == []
    upgraded.finish()
    assert upgraded.serving == dict.fromkeys("abc", "v1")


def test_they_are_found_in_the_store_where_status_has_no_build(upgraded):
    upgraded.edit_base(engine={"backend": "onnxruntime"}, serving={"instances": 2})
    upgraded.finish()
    upgraded.adapter, upgraded.loaded_models = None, {}
    upgraded.serve("v1")
    assert len(build_jobs(upgraded)) == 4
