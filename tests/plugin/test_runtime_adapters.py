"""What plan, status and undo make of adapters that share an engine."""

import pytest

from tests.decide import world as worlds
from tests.decide.build.test_engines import ENGINE_MEMORY as ENGINE
from tests.decide.build.test_engines import LLM, SIDECAR, jobs_until_built, llm_world
from tests.plugin.test_plan import DIGEST, GI, adapter, base, memory, needs, plan, reasons
from tests.plugin.test_status import shown
from tests.plugin.test_undo import undo
from triton_lora.api.recipe import Fit, PrebuiltEngine, Target
from triton_lora.sandbox.session import manifest

LLMAPI = {"serverImage": "tritonserver:26.08-trtllm-python-py3", "llmapi": True}
NEWCOMERS = [adapter(f"new-{name}", name, mode="Runtime") for name in "abc"]


def serving(**options):
    world = llm_world(**options)
    world.finish()
    return world


def on_an_engine(monkeypatch):
    """Its base is an engine for two GPUs, which only the inspection shows."""
    fit = Fit(task="causal-lm", prebuilt=PrebuiltEngine(precision="fp16", tensor_parallelism=2))
    monkeypatch.setattr(worlds, "Fit", lambda task: fit)
    world = llm_world()
    assert world.work().reason == "ReloadUnsupported"
    return world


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
def test_what_the_pods_cannot_serve_is_predicted(release, engine, reason):
    world = llm_world(**engine)
    world.edit_pool(sidecar=SIDECAR, builders=[LLMAPI])
    for pod in "ab":
        world.change(pod, target=Target(image=f"tritonserver:{release}-trtllm-python-py3"))

    assert reasons(plan(world, *NEWCOMERS)) == {reason}
    assert world.work().reason == reason


@pytest.mark.parametrize("newcomers", [[], NEWCOMERS])
def test_another_kv_cache_is_sized_by_the_store_or_not_at_all(newcomers):
    world, change = (
        serving(budget=ENGINE + 1000),
        base(engine=LLM, serving={"kvCacheTokens": 100_000}),
    )
    names = {"support", *(each["metadata"]["name"] for each in newcomers)}

    blind = plan(world, change, *newcomers, store=None)
    seeing = plan(world, change, *newcomers, store=world.store)

    assert set(blind.memory[0].unknown) == names
    assert reasons(seeing) == {"NoRoom"}


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"mode": "Runtime", "samples": {"uri": "s3://adapters/a.json"}}, "ReloadUnsupported"),
        ({"mode": "Runtime"}, "SamplesRequired"),
        ({}, "BaseIsEngine"),
    ],
)
def test_a_base_that_is_known_to_be_an_engine_is_one_for_a_newcomer(monkeypatch, spec, reason):
    assert reasons(plan(on_an_engine(monkeypatch), adapter("x", "new", **spec))) == {reason}


def test_a_coming_image_that_cannot_be_built_for_is_named():
    world, coming = serving(), {"prebuildFor": [LLMAPI["serverImage"]], "builders": [LLMAPI]}
    spec = world.pool.spec.to_json() | coming

    result = plan(world, manifest("TritonPool", "triton", **spec))

    (note,) = result.objects[-1].notes
    assert result.ok
    assert "RuntimeUnsupported" in note
    assert world.edit_pool(**spec).kind == "ready"
    assert world.status.current.builds[-1].failure.message in note


def test_new_engine_limits_pack_nothing_again():
    world, change = serving(), base(engine=LLM | {"maxBatchSize": 16})

    assert messages(plan(world, change)) == ["one build of the shared engine"]
    world.edit_base(**change["spec"])
    assert len(jobs_until_built(world)) == 1


def test_adapters_that_are_packed_already_share_the_one_build():
    world = serving()
    world.digests["s3://adapters/v2"] = DIGEST
    world.serve("v2", mode="Runtime")
    copy = adapter("copy", "a", DIGEST, mode="Runtime")

    result = plan(world, base(engine=LLM | {"maxBatchSize": 16}), copy)

    assert needs(result) == {"bert": [], "a": ["build"], "support": ["shared"]}


def test_new_samples_need_no_second_engine_even_if_the_store_is_down():
    change = adapter("v1", mode="Runtime", samples={"uri": "s3://adapters/samples.json"})

    result = plan(serving(budget=ENGINE), change, store=None)

    assert (result.ok, needs(result)) == (True, {"support": []})
    assert memory(result) == (ENGINE, ENGINE, ENGINE)


def test_one_packing_is_for_all_targets():
    world = serving()
    world.change("b", target=Target(image="tritonserver:26.06-trtllm-python-py3"))
    world.decide()
    world.finish()

    assert needs(plan(world, NEWCOMERS[0])) == {"a": ["unknown", "shared"]}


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


def test_on_tensorrt_they_need_no_gpu_either_and_count_only_their_factors():
    world = worlds.World()
    world.replicas = {"a": worlds.replica("a", budget=GI)}
    world.serve("v1", mode="Runtime")

    result = plan(world, *NEWCOMERS)

    assert result.ok
    assert messages(result) == ["one packing, with no GPU"] * 3
    assert memory(result) == (150 + 6, 150 + 4 * 6, 150 + 4 * 6)
    assert "triton-lora-engine-" in shown(world)
