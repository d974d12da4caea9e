import pytest

from tests.decide.world import World
from triton_lora.controller.jobs.manifest import job_manifest
from triton_lora.controller.settings import Settings

SETTINGS = Settings(builder_image="builder:1", tensorrt_image="tensorrt:1")


def manifests(version="v1", **build):
    """Of the inspect, the export and the build Job."""
    world, found = World(), []
    world.apply(version)
    world.edit_base(build=build)
    while world.decision.jobs:
        found += [job_manifest(run, SETTINGS) for run in world.decision.jobs]
        world.finish_jobs()
    return found


def pod(manifest):
    return manifest["spec"]["template"]["spec"]


def test_adapters_that_share_an_export_agree_on_its_job():
    assert manifests("v1")[1]["metadata"] == manifests("v2")[1]["metadata"]
    assert manifests()[1]["metadata"] != manifests(timeout="1h")[1]["metadata"]


@pytest.mark.parametrize(
    ("limits", "gpu"),
    [({}, {"nvidia.com/gpu": 1}), ({"nvidia.com/mig-1g.10gb": 1}, {"nvidia.com/mig-1g.10gb": 1})],
)
def test_only_the_build_asks_for_a_gpu(limits, gpu):
    jobs = manifests(resources={"limits": {"memory": "8Gi"} | limits})
    asked = [pod(job)["containers"][0]["resources"]["limits"] for job in jobs]
    assert asked == [{"memory": "8Gi"}, {"memory": "8Gi"}, {"memory": "8Gi"} | gpu]


def test_a_template_replaces_a_volume_and_may_mount_one_twice():
    volumes = [{"name": "scratch", "ephemeral": {}}, {"name": "trust", "configMap": {}}]
    mounts = [{"name": "trust", "mountPath": f"/{name}", "subPath": name} for name in "ab"]
    spec = {"volumes": volumes, "containers": [{"name": "job", "volumeMounts": mounts}]}
    merged = pod(manifests(podTemplate={"spec": spec})[2])
    (container,) = merged["containers"]
    assert merged["volumes"] == volumes
    assert container["volumeMounts"][1:] == mounts
    assert container["image"] == "tensorrt:1"
