"""What plan, status and undo make of adapters that share an engine."""

import pytest

from tests.decide.test_engines import LLM, llm_world
from tests.plugin.test_plan import GI, adapter, base, plan, reasons
from tests.plugin.test_status import shown
from tests.plugin.test_undo import undo
from triton_lora.api.recipe import Target

NEWCOMERS = [adapter(f"new-{name}", name, mode="Runtime") for name in "abc"]
# What the engine of `llm_world` counts as.
ENGINE = 200


def serving(**options):
    world = llm_world(**options)
    world.finish()
    return world


def memory(result):
    (figures,) = {(each.now, each.after, each.peak) for each in result.memory}
    return figures


def messages(result):
    return [build.message.rpartition("at most ")[2] for e in result.objects for build in e.builds]


def test_more_adapters_and_an_update_need_neither_a_gpu_nor_memory():
    result = plan(serving(budget=ENGINE), adapter("v2", mode="Runtime"), *NEWCOMERS)

    assert result.ok
    assert messages(result) == ["one packing, with no GPU"] * 4
    assert memory(result) == (ENGINE, ENGINE, ENGINE)


def test_an_engine_that_is_not_built_yet_is_built_and_counted_once():
    world = llm_world(budget=10 * GI)
    world.edit_base(engine=LLM, memory="8Gi")

    result = plan(world, *NEWCOMERS)

    assert result.ok
    assert memory(result) == (0, 8 * GI, 8 * GI)
    assert messages(result) == [
        "one build of the shared engine, and one packing",
        *["one packing, and the same engine as for a"] * 2,
    ]


def test_an_engine_of_unknown_size_is_listed_as_unknown():
    assert plan(llm_world(), *NEWCOMERS).memory[0].unknown == ["a", "b", "c"]


def test_new_cache_settings_load_a_second_engine_beside_the_first():
    change = base(engine=LLM, serving={"loraCache": {"hostMemory": "2Gi"}})
    tight = serving(budget=2 * ENGINE - 1)

    assert memory(plan(serving(), change)) == (ENGINE, ENGINE, 2 * ENGINE)
    assert reasons(plan(tight, change)) == {"NoRoom"}
    tight.edit_base(**change["spec"])
    assert tight.work().reason == "NoRoom"


@pytest.mark.parametrize(
    ("release", "engine", "reason"),
    [("26.08", {}, "RuntimeUnsupported"), ("26.07", {"tensorParallelism": 2}, "ReloadUnsupported")],
)
def test_what_the_pods_cannot_serve_is_foretold(release, engine, reason):
    world = llm_world(**engine)
    for pod in "ab":
        world.change(pod, target=Target(image=f"tritonserver:{release}-trtllm-python-py3"))

    assert reasons(plan(world, *NEWCOMERS)) == {reason}
    assert world.work().reason == reason


def test_status_shows_the_mode_the_engine_and_the_task_id():
    world = serving()
    (build,) = world.status.current.builds

    words = shown(world).split()

    assert words[words.index("Mode:") + 1] == "Runtime"
    assert words[words.index(build.engine.model) + 2] == str(world.status.task_id)


def test_undo_takes_a_change_of_mode_back_in_both_directions():
    world = serving()
    runtime = world.status.serving
    world.serve("v1")
    merged = world.status.serving

    for revision in (runtime, merged):
        undo(world)
        assert (world.status.target, world.wanted_jobs) == (revision, [])
        world.finish()
