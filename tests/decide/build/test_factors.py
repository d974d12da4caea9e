"""Runtime adapters on tensorrt and onnxruntime: their Jobs, and what they count on a pod."""

import pytest

from tests.decide.build.test_engines import SIDECAR
from tests.decide.world import POOL, World, replica, stored_base
from triton_lora.api.pool import TritonPool
from triton_lora.api.recipe import Target
from triton_lora.controller.pools.reservations import PoolReservations
from triton_lora.decide.build.targets import needs_own_builder

# Files of 100 and of 4 bytes, and half as much again.
ENGINE, FACTORS = 150, 6


def jobs_of(world, version, **spec):
    world.apply(version, mode="Runtime", **spec)
    jobs = []
    while world.decision.jobs:
        jobs += world.decision.jobs
        world.finish_jobs()
    world.finish()
    return jobs


def kinds(jobs):
    steps = (each.request.step for each in jobs)
    return ["GPU" if e.name == "build" and needs_own_builder(e) else e.name for e in steps]


def test_each_gpu_type_gets_one_engine_and_an_update_takes_one_job_without_a_gpu():
    world = World()
    world.change("b", target=Target(image="t:1", gpu="A100"))
    world.change("a", target=Target(image="t:1", gpu="L4"))

    assert kinds(jobs_of(world, "v1")) == ["inspect", "export", "build", "GPU", "GPU"]
    engines = [each.engine for each in world.status.current.builds]
    assert len({each.model for each in engines}) == 2

    (job,) = jobs_of(
        world, "v2", scalePerRequest=True, stack=[{"source": {"uri": "s3://adapters/c"}}]
    )
    assert (job.node, job.request.format) == (None, 2)
    assert [each.engine for each in world.status.current.builds] == engines
    assert world.serving == {"a": "v2", "b": "v2"}


def test_onnxruntime_has_one_engine_for_all_pods():
    world = World()
    world.base = stored_base(engine={"backend": "onnxruntime"})
    world.change("b", target=Target(image="t:2"))

    assert kinds(jobs_of(world, "v1")) == ["inspect", "export", "build", "build"]


def test_changing_the_mode_is_a_rollout_and_going_back_needs_no_job():
    world = World()
    world.serve("v1")
    merged = world.status.serving
    jobs_of(world, "v1")
    assert world.status.serving != merged

    world.apply("v1")
    assert not world.decision.jobs
    world.finish()
    assert world.status.serving == merged


def test_the_ranks_of_runtime_adapters_rebuild_no_merged_one():
    world = World()
    world.serve("v1")

    assert world.edit_base(engine={"lora": {"maxRank": 8}}).reason == "Serving"


def test_the_engine_counts_once_and_each_adapters_factors_beside_it():
    pods = {"a": replica("a", budget=ENGINE + 3 * FACTORS)}
    reservations, store, reasons = PoolReservations(lambda name: None), {}, []
    for name in "wxyz":
        world = World(name)
        world.replicas, world.store, world.others = pods, store, reservations.others(name)
        world.apply(name, mode="Runtime")
        reasons.append(world.work().reason)
        reservations.record(name, world.decision.reservations)

    assert reasons == ["Serving"] * 3 + ["NoRoom"]
    assert reservations.others("other").by_pod["a"].peak == ENGINE + 3 * FACTORS


@pytest.mark.parametrize(
    ("mode", "engine"), [("Merged", {}), ("Runtime", {"backend": "tensorrt-llm"})]
)
def test_a_strength_for_each_request_needs_factors(mode, engine):
    world = World()
    world.pool = TritonPool.model_validate(
        POOL.to_json() | {"spec": POOL.spec.to_json() | {"sidecar": SIDECAR}}
    )
    world.base = stored_base(engine=engine)
    state = world.apply("v1", mode=mode, scalePerRequest=True)

    assert (state.kind, state.reason) == ("stalled", "InvalidOptions")
