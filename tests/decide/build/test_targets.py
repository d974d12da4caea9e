from dataclasses import replace

import pytest

from tests.decide.world import BROKEN, START, replica
from triton_lora.api.recipe import Target
from triton_lora.backends.registry import Defaults, rules_of
from triton_lora.backends.releases import release_of
from triton_lora.controller.jobs.manifest import job_manifest
from triton_lora.controller.settings import Settings
from triton_lora.decide.observation import JobView
from triton_lora.decide.pool import decide_pool
from triton_lora.identity.manifests import Artifact


@pytest.mark.parametrize(
    ("image", "release"),
    [
        ("nvcr.io/nvidia/tritonserver:25.10-py3", "25.10"),
        ("registry.example:5000/ml/triton:ours-26.01-r3@sha256:25.10", "26.01"),
        ("nvcr.io/nvidia/tritonserver:25.10-trtllm-python-py3", None),
        ("registry.example:25.10/triton", None),
        ("triton:2025.10.1", None),
        ("triton:25.13", None),
    ],
)
def test_the_release_is_read_from_the_tag(image, release):
    assert release_of(image) == release


@pytest.fixture
def mixed(world):
    for pod, gpu in zip("ab", ("L4", "A100"), strict=True):
        target = Target(image="t:25.10", gpu=gpu)
        world.replicas[pod] = replica(pod, target=target, gpu_label="nvidia.com/gpu.product")
    world.serve("v1")
    return world


def prebuilt(world):
    status = decide_pool(world.pool_view, [world.adapter], Defaults(), START).status
    return status.condition("Prebuilt")


def test_a_coming_image_is_built_for_each_gpu_and_disturbs_nothing(mixed):
    assert prebuilt(mixed) is None
    assert mixed.edit_pool(prebuildFor=["t:26.01"]).kind == "ready"
    assert [(run.node.release, run.node.node_selector) for run in mixed.decision.jobs] == [
        ("26.01", {"nvidia.com/gpu.product": gpu}) for gpu in ("L4", "A100")
    ]
    assert (prebuilt(mixed).status, prebuilt(mixed).reason) == ("False", "Building")
    mixed.finish_jobs()
    assert prebuilt(mixed).status == "True"
    assert mixed.steps == []

    new = Target(image="t:26.01", gpu="L4")
    mixed.replicas["c"] = replica("c", target=new, admitted=False, pod_ready=False)
    mixed.decide()
    assert (mixed.wanted_jobs, mixed.steps) == ([], [("Stage", "c")])


def test_a_failed_prebuild_is_named_on_the_pool_and_a_new_builder_tries_again(mixed):
    mixed.edit_pool(prebuildFor=["t:next"])
    assert mixed.finish_jobs(BROKEN).kind == "ready"
    assert prebuilt(mixed).reason == "BuildFailed"
    assert BROKEN.message in prebuilt(mixed).message

    mixed.edit_pool(prebuildFor=["t:next"], builders=[{"serverImage": "t:next", "image": "b:2"}])
    assert [run.node.image for run in mixed.decision.jobs] == ["b:2", "b:2"]


def test_a_rollout_does_not_wait_for_a_coming_image(mixed):
    mixed.edit_pool(prebuildFor=["t:26.01"])
    mixed.finish_jobs()
    mixed.apply("v2")
    mixed.finish_jobs()
    assert [run.background for run in mixed.decision.jobs] == [False, False, True, True]
    mixed.finish_jobs(only=mixed.decision.jobs[:2])
    assert mixed.decision.state.reason == "Verifying"
    assert prebuilt(mixed).status == "False"


def test_what_an_upgrade_waits_for_is_told_on_the_pool(mixed):
    mixed.edit_pool(prebuildFor=["t:26.01"])
    mixed.replicas["c"] = replica(
        "c", target=Target(image="t:26.01", gpu="L4"), admitted=False, pod_ready=False
    )
    for pod in "ab":
        mixed.replicas[pod] = replace(mixed.replicas[pod], serves=frozenset({"support"}))
    name = mixed.decision.jobs[1].name
    mixed.jobs[name] = JobView(name, mixed.status.attempt, waiting=BROKEN)
    assert mixed.decide().kind == "ready"
    assert all(run.background for run in mixed.decision.jobs)
    status = decide_pool(mixed.pool_view, [mixed.adapter], Defaults(), START).status
    assert BROKEN.message in status.condition("Prebuilt").message
    assert BROKEN.message in status.replicas[2].message


def test_an_adapter_that_is_still_being_inspected_is_not_prebuilt(mixed):
    mixed.edit_pool(prebuildFor=["t:26.01"])
    mixed.finish_jobs()
    mixed.apply("v2")
    assert prebuilt(mixed).status == "False"
    assert mixed.finish_jobs(BROKEN).kind == "stalled"
    assert prebuilt(mixed).status == "True"


def test_a_node_that_is_not_labelled_yet_starts_no_build(mixed):
    mixed.replicas["c"] = replica(
        "c", target=Target(image="t:25.10"), admitted=False, pod_ready=False
    )
    mixed.decide()
    assert (mixed.wanted_jobs, mixed.status.background.reason) == ([], "GpuUnknown")


def test_a_gpu_type_that_no_node_has_as_a_label_selects_no_node(world):
    for pod in "ab":
        world.replicas[pod] = replica(pod, target=Target(image="t:1", gpu="by-hand"))
    world.apply("v1")
    world.finish_jobs()
    world.finish_jobs()
    assert [run.node.node_selector for run in world.decision.jobs] == [{}]


@pytest.mark.parametrize(
    ("error", "reason", "words"),
    [
        ("is not compatible with this version of TensorRT, expecting", "TensorRtMismatch", "10.3"),
        (
            "failed.Version tag does not match. Note: Current Version: 236",
            "TensorRtMismatch",
            "t:1",
        ),
        ("is generated on an incompatible device, expecting compute 8.9", "GpuMismatch", "L4"),
    ],
)
def test_an_engine_for_something_else_is_named(error, reason, words):
    target, toolchain = Target(image="t:1", gpu="L4"), {"tensorrt": "10.3"}
    artifact = Artifact.model_construct(target=target, toolchain=toolchain)
    assert rules_of("tensorrt").mismatch("out of memory", artifact) is None
    assert rules_of("tensorrt").mismatch(error, artifact).reason == reason
    assert words in rules_of("tensorrt").mismatch(error, artifact).message


@pytest.mark.parametrize(("backend", "is_read"), [("tensorrt", True), ("tensorrt-llm", False)])
def test_a_mismatch_names_tensorrt_version_only_where_it_is_read(backend, is_read):
    artifact = Artifact.model_construct(target=Target(image="t:1"), toolchain={})
    failure = rules_of(backend).mismatch("Version tag does not match", artifact)
    assert ("tensorrtVersion" in failure.message) == is_read


def test_a_build_gets_the_runtime_class_of_the_pods_that_it_is_for(mixed):
    settings = Settings(builder_image="builder", tensorrt_image="tensorrt")
    mixed.change("a", runtime_class="nvidia")
    mixed.apply("v2")
    mixed.finish_jobs()
    pods = (job_manifest(run, settings)["spec"]["template"]["spec"] for run in mixed.decision.jobs)
    found = {
        pod["nodeSelector"]["nvidia.com/gpu.product"]: pod.get("runtimeClassName") for pod in pods
    }
    assert found == {"L4": "nvidia", "A100": None}
