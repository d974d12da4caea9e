"""What each Job asks for, on a base like Llama-3-8B."""

from dataclasses import replace

import pytest

from tests.controller.test_job_manifest import SETTINGS, pod
from tests.decide.build.test_engines import llm_world
from tests.decide.world import POOL, START, World
from triton_lora.api.base_model import BaseModel
from triton_lora.api.build import BuildSpec
from triton_lora.controller.jobs.manifest import job_manifest
from triton_lora.decide.base import decide_base
from triton_lora.decide.observation import BaseObservation, JobView, PoolView
from triton_lora.identity.jobs import JobResult

GIB = 2**30
DISK = "ephemeral-storage"
SIZE, PARAMETERS = 16 * GIB, 8 * GIB


def new_base(uri="hf://acme/llama", **build):
    spec = {"pool": "triton", "source": {"uri": uri}, "build": build}
    return BaseModel.model_validate({"metadata": {"name": "llama"}, "spec": spec})


def decided(base, run=None, **result):
    jobs = {run.name: JobView(run.name, "", JobResult(**result))} if run else {}
    decision = decide_base(BaseObservation(base, PoolView(POOL), jobs), START)
    return base.model_copy(update={"status": decision.status}), decision.jobs


def resources(run):
    return pod(job_manifest(run, SETTINGS))["containers"][0]["resources"]


def asked(world, **build):
    """By Job, in order."""
    found = []
    while world.decision.jobs:
        for run in world.decision.jobs:
            sizes = {"size": SIZE, "parameters": PARAMETERS}
            snapshots = [run.base.status.snapshots[0].model_copy(update=sizes)]
            update = {
                "status": run.base.status.model_copy(update={"snapshots": snapshots}),
                "spec": run.base.spec.model_copy(update={"build": BuildSpec(**build)}),
            }
            found.append(resources(replace(run, base=run.base.model_copy(update=update))))
        world.finish_jobs()
    return found


def graph_world(**engine):
    world = World()
    world.apply("v1")
    world.edit_base(engine=engine)
    return world


def in_gib(resources):
    wanted = (resources["requests"].get(name) for name in ("memory", DISK))
    return tuple(each and int(each.removesuffix("Mi")) / 1024 for each in wanted)


@pytest.mark.parametrize(
    ("engine", "export", "build"),
    [
        ({"backend": "onnxruntime", "precision": "fp32"}, (65, 57), (49, 73)),
        ({"backend": "tensorrt", "precision": "fp16"}, (81, 77), (50, 93)),
    ],
)
def test_an_export_and_a_build_ask_by_the_number_of_weights(engine, export, build):
    assert [in_gib(each) for each in asked(graph_world(**engine))] == [(1, 1), export, build]


def test_a_pack_job_asks_for_the_disk_of_the_base_unless_a_volume_holds_that():
    _, engine, pack = map(in_gib, asked(llm_world(precision="bf16")))
    assert (engine, pack) == ((33, 65), (1, 17))
    cached = asked(llm_world(precision="bf16"), cacheVolume={"claimName": "cache"})
    assert in_gib(cached[2]) == (1, 1)


def test_every_step_takes_what_the_base_says():
    given = {"requests": {"cpu": 2, DISK: "9Gi"}, "limits": {"memory": "3Gi"}}
    _, (snapshot,) = decided(new_base(resources=given))
    steps = asked(graph_world(backend="onnxruntime"), resources=given)
    inspect, _, pack = asked(llm_world(precision="bf16"), resources=given)
    assert [resources(snapshot), *steps, inspect, pack] == [given] * 6


def test_no_request_exceeds_a_limit_in_the_template():
    container = {"name": "job", "resources": {"limits": {"memory": "2Gi"}}}
    for each in asked(graph_world(), podTemplate={"spec": {"containers": [container]}}):
        assert set(each["requests"]) == {"cpu", DISK}


def test_no_disk_is_asked_of_a_queue_or_for_scratch_space_on_a_volume():
    queued = asked(graph_world(), queueName="gpus")
    assert [DISK in each["requests"] for each in queued] == [True, True, False]
    template = {"spec": {"volumes": [{"name": "scratch", "ephemeral": {}}]}}
    elsewhere = asked(graph_world(), podTemplate=template)
    assert [DISK in each["requests"] for each in elsewhere] == [False] * 3


@pytest.mark.parametrize(("uri", "disk"), [("hf://acme/llama", 18), ("s3://bases/a.tar.gz", 35)])
def test_a_snapshot_comes_back_for_the_disk_that_its_source_takes(uri, disk):
    base, (first,) = decided(new_base(uri))
    assert in_gib(resources(first))[1] <= 3
    base, (second,) = decided(base, first, needs_room=SIZE)
    assert (in_gib(resources(second)), base.status.failure) == ((1, disk), None)
    assert second.name != first.name
    assert [run.name for run in decided(base)[1]] == [second.name]

    result = {"digest": "sha256:a", "resolved": uri, "size": SIZE, "parameters": PARAMETERS}
    base, jobs = decided(base, second, **result)
    (snapshot,) = base.status.snapshots
    assert (jobs, snapshot.size, snapshot.parameters) == ((), SIZE, PARAMETERS)
