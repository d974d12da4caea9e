import pytest

from tests.decide.world import BROKEN, World
from triton_lora.decide.observation import Wave

FP16 = {"engine": {"precision": "fp16"}}


def running(count, step="build"):
    return {f"{step}-{number}": step for number in range(count)}


def about_to_rebuild():
    world = World()
    world.serve("v1")
    world.edit_base(**FP16)
    world.finish_jobs()
    world.finish_jobs()
    return world


def siblings(failed=0, succeeded=0, wave=None):
    adapters = []
    for number in range(failed + succeeded):
        world = about_to_rebuild()
        world.finish_jobs(BROKEN) if number < failed else world.finish()
        metadata = world.adapter.metadata.model_copy(update={"name": f"sibling-{number}"})
        status = world.status.model_copy(update={"wave": wave or world.status.wave})
        adapters.append(world.adapter.model_copy(update={"metadata": metadata, "status": status}))
    return adapters


@pytest.mark.parametrize(
    ("others", "jobs"),
    [(running(3), ["build"]), (running(4), []), (running(4, "inspect"), ["build"])],
)
def test_a_build_needs_a_slot(others, jobs):
    world = about_to_rebuild()
    world.wave = Wave(others)
    assert world.decide().reason == ("Building" if jobs else "Queued")
    assert world.wanted_jobs == jobs
    assert world.decision.awaits == (set() if jobs else {"build"})


def test_a_job_that_runs_already_needs_no_slot():
    world = about_to_rebuild()
    world.wave = Wave(running(3) | {world.decision.jobs[0].name: "build"})
    world.decide()
    assert world.wanted_jobs == ["build"]


def test_a_bad_adapter_is_inspected_while_every_build_slot_is_taken(world):
    world.wave = Wave(running(4))
    world.apply("v1")
    assert world.wanted_jobs == ["inspect"]


def test_builds_for_a_coming_image_leave_a_slot_free(world):
    world.serve("v1")
    world.wave = Wave(running(2))
    assert world.edit_pool(prebuildFor=["t:2", "t:3"]).kind == "ready"
    assert world.wanted_jobs == ["build"]


@pytest.mark.parametrize(
    ("others", "halts"),
    [
        ({"failed": 2}, False),
        ({"failed": 3}, True),
        ({"failed": 3, "succeeded": 3}, True),
        ({"failed": 3, "succeeded": 4}, False),
        ({"failed": 3, "wave": "before the base was corrected"}, False),
    ],
)
def test_a_wave_halts_after_repeated_failures(others, halts):
    world = about_to_rebuild()
    world.wave = Wave({}, siblings(**others))
    state = world.decide()
    assert (state.reason, world.wanted_jobs) == (
        ("WaveHalted", []) if halts else ("Building", ["build"])
    )
    assert (BROKEN.message in state.message) == halts
    assert world.status.condition("Available").status == "True"


def test_new_bytes_neither_halt_a_wave_nor_are_held_by_one():
    uploads = []
    for number in range(3):
        world = about_to_rebuild()
        world.wave = Wave({}, siblings(failed=3))
        world.apply(f"upload-{number}")
        world.finish_jobs()
        assert world.wanted_jobs == ["build"]
        world.finish_jobs(BROKEN)
        metadata = world.adapter.metadata.model_copy(update={"name": f"upload-{number}"})
        uploads.append(world.adapter.model_copy(update={"metadata": metadata}))

    world = about_to_rebuild()
    world.wave = Wave({}, uploads)
    assert world.decide().reason == "Building"


def test_revisions_that_failed_with_no_rebuild_halt_no_new_target(world):
    failed = []
    for number in range(3):
        other = World()
        other.serve("v1")
        other.edit_base(serving={"instances": 2})
        assert other.fail_step("a", "artifact").kind == "stalled"
        metadata = other.adapter.metadata.model_copy(update={"name": f"other-{number}"})
        failed.append(other.adapter.model_copy(update={"metadata": metadata}))
    world.serve("v1")
    world.edit_base(serving={"instances": 2})
    world.finish()
    world.wave = Wave({}, failed)
    world.edit_pool(prebuildFor=["t:2"])
    assert world.wanted_jobs == ["build"]
