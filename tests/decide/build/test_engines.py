"""Runtime adapters share one engine: its build, its memory, and its place in the store."""

from dataclasses import replace

import pytest

from tests.decide.world import ENGINE, World
from triton_lora.api.conditions import Failure
from triton_lora.api.recipe import Target
from triton_lora.api.serving import ServingSettings
from triton_lora.backends.registry import rules_of
from triton_lora.backends.tensorrt_llm.rules import TRANSFER_BUFFER_BYTES, lora_gpu_fraction
from triton_lora.controller.jobs.manifest import job_manifest
from triton_lora.controller.settings import Settings
from triton_lora.decide.build.tasks import engine_for
from triton_lora.decide.capacity.memory import reservations_in, sum_of
from triton_lora.decide.observation import Stored
from triton_lora.identity.keys import fingerprint
from triton_lora.store.gc.keep import Usage, what_to_keep

LLM = {"backend": "tensorrt-llm"}
ENGINE_MEMORY = 200 + TRANSFER_BUFFER_BYTES
SIDECAR = {"secretRef": {"name": "token"}}
SETTINGS = Settings(builder_image="cpu:1", tensorrt_image="trt:1", tensorrt_llm_image="llm:1")


def llm_world(name="support", image="tritonserver:26.07-trtllm-python-py3", budget=None, **engine):
    world = World(name)
    for pod in "ab":
        world.change(pod, target=Target(image=image), budget=budget)
    world.apply("v1", mode="Runtime")
    world.edit_pool(sidecar=SIDECAR)
    world.edit_base(engine=LLM | engine)
    return world


def beside(first, name="other", **options):
    world = llm_world(name, **options)
    world.store, world.others = first.store, sum_of([reservations_in(first.status)])
    return world


def jobs_until_built(world):
    """(image, GPUs) of each Job after the inspection."""
    jobs = []
    while world.decision.jobs:
        for run in (each for each in world.decision.jobs if each.request.step.name != "inspect"):
            (container,) = job_manifest(run, SETTINGS)["spec"]["template"]["spec"]["containers"]
            jobs.append(
                (container["image"], container["resources"]["limits"].get("nvidia.com/gpu"))
            )
        world.finish_jobs()
    return jobs


def build_of(world):
    return world.status.current.builds[-1]


def test_only_the_first_runtime_adapter_waits_for_a_gpu():
    world = llm_world()
    assert jobs_until_built(world) == [("llm:1-26.07", 1), ("cpu:1", None)]
    world.finish()
    first = build_of(world)

    world.apply("v2", mode="Runtime")
    assert jobs_until_built(world) == [("cpu:1", None)]
    world.finish()

    assert build_of(world).engine == first.engine
    assert world.status.task_id == build_of(world).task_id != first.task_id


def test_new_engine_limits_build_one_engine_and_pack_nothing_again():
    world = llm_world()
    world.finish()
    first = build_of(world)

    world.edit_base(engine=LLM | {"maxBatchSize": 2})

    assert jobs_until_built(world) == [("llm:1-26.07", 1)]
    world.finish()
    assert (build_of(world).task_id, build_of(world).upload) == (first.task_id, first.upload)
    assert build_of(world).engine.model != first.engine.model


def test_a_new_cache_size_is_another_engine_model_from_the_same_files():
    world = llm_world()
    world.finish()
    first = build_of(world)

    world.edit_base(engine=LLM, serving={"kvCacheTokens": 100})

    assert jobs_until_built(world) == []
    world.finish()
    assert build_of(world).engine.model != first.engine.model
    assert build_of(world).engine.memory == 125 + 100 * 15 + TRANSFER_BUFFER_BYTES


def test_a_merged_adapter_ignores_what_runtime_adapters_need():
    world = llm_world()
    world.apply("v1")
    assert jobs_until_built(world) == [("llm:1-26.07", 1)]
    world.finish()

    assert world.edit_base(engine=LLM | {"lora": {"maxRank": 8}}).kind == "ready"
    assert world.status.task_id is None


def test_a_tag_never_chooses_llmapi():
    world = llm_world(image="tritonserver:26.08-trtllm-python-py3")
    world.apply("v1")

    assert jobs_until_built(world) == [("llm:1-26.08", 1)]
    world.finish()
    assert not build_of(world).target.llmapi


def test_a_pool_that_asks_for_llmapi_gets_the_checkpoint_and_no_gpu_job():
    image = "tritonserver:26.08-trtllm-python-py3"
    world = llm_world(image=image)
    world.edit_pool(sidecar=SIDECAR, builders=[{"serverImage": image, "llmapi": True}])
    state = world.work()
    assert (state.kind, state.reason) == ("stalled", "RuntimeUnsupported")

    world.apply("v1")

    assert jobs_until_built(world) == [("llm:1-26.08", None)]
    world.finish()
    assert build_of(world).target.llmapi

    world.edit_pool(sidecar=SIDECAR)
    world.finish_jobs(Failure(reason="EnginesUnsupported", message="It has no trtllm-build."))
    assert (world.steps, world.serving) == ([], {"a": "v1", "b": "v1"})


def test_an_fp32_engine_serves_and_refills_a_pod_until_its_replacement_has_taken_over(monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(rules_of("tensorrt-llm"), "require_safe", lambda *_: None)
        world = llm_world(precision="fp32")
        old = world.finish()
    assert world.decide().reason == "UnsupportedPrecision"

    for restart, engine in enumerate([LLM | {"precision": "fp32"}, LLM], 1):
        if engine == LLM:
            world.edit_base(engine=engine)
        del world.loaded_models["b"]
        world.change("b", incarnation=f"b/{restart}", serves=frozenset())
        world.decide()
        while world.decision.actions:
            world.finish_steps()
        assert world.loaded_models["b"].alias == old

    assert world.finish() != old
    assert "precision" not in world.status.current.recipe.engine.to_json()


@pytest.mark.parametrize("backend", [{}, {"backend": "onnxruntime"}])
def test_a_graph_is_the_same_revision_whether_or_not_fp32_is_written(backend):
    world = World()
    world.apply("v1")
    world.edit_base(engine=backend | {"precision": "fp32"})
    world.finish()

    assert (world.edit_base(engine=backend).kind, world.wanted_jobs) == ("ready", [])


@pytest.mark.parametrize(("rank", "tokens"), [(8, 32768), (64, 32768), (64, 4096), (256, 4096)])
def test_llama_3_8b_and_its_successor_load_in_the_memory_that_is_counted(rank, tokens):
    world, weights, largest = llm_world(), 16 * 10**9, rank * 5 * 2**20
    world.finish()
    facts = ENGINE.model_copy(update={"kv_bytes_per_token": 2**17, "largest_lora_bytes": largest})
    serving = ServingSettings(kv_cache_tokens=tokens)
    revision = world.status.current.model_copy(update={"serving": serving})
    stored = Stored("upload", size=weights, llm=facts)
    counted = engine_for(revision, build_of(world).target, stored).memory

    for engines in (1, 2):
        free = engines * counted
        # In the backend's order.
        for _ in range(engines):
            free -= 1.25 * weights
            cache = free * lora_gpu_fraction(facts, serving)
            assert cache >= largest
            free -= cache + tokens * 2**17 + 3 * 512 * 2**20
        assert free > -2


def test_without_a_sidecar_no_job_starts():
    world = llm_world()
    world.edit_pool(sidecar=None)

    state = world.edit_base(engine=LLM)

    assert (state.kind, state.reason, world.wanted_jobs) == ("stalled", "SidecarNeeded", [])


def test_leader_mode_is_reported_and_nothing_is_loaded():
    world = llm_world(tensorParallelism=2)

    state = world.work()

    assert (state.kind, state.reason, world.loaded_models) == ("stalled", "ReloadUnsupported", {})
    assert "TRTLLM_ORCHESTRATOR=1" in state.message
    for pod in "ab":
        world.change(pod, container={"env": [{"name": "TRTLLM_ORCHESTRATOR", "value": "1"}]})
    world.command("retry")
    assert world.work().kind == "ready"


def test_an_engine_that_was_unloaded_is_not_ready_and_is_loaded_again():
    world = llm_world()
    world.finish()

    world.change("b", serves=frozenset())

    assert world.decide().kind != "ready"
    assert world.steps == [("Stage", "b")]
    assert world.work().kind == "ready"


def test_runtime_adapters_and_their_updates_count_the_engine_once():
    first = llm_world(budget=ENGINE_MEMORY)
    first.finish()
    second = beside(first, budget=ENGINE_MEMORY)
    second.finish()
    second.serve("v2", mode="Runtime")

    total = sum_of(reservations_in(each.status) for each in (first, second)).by_pod["a"]

    assert (total.steady, total.peak) == (ENGINE_MEMORY, ENGINE_MEMORY)


def test_two_that_start_together_share_the_room_for_their_engine():
    first = llm_world(budget=ENGINE_MEMORY)
    jobs_until_built(first)
    assert first.steps == [("Stage", "a")]

    assert beside(first, budget=ENGINE_MEMORY).work().kind == "ready"


def test_a_second_engine_that_does_not_fit_is_not_loaded():
    first = llm_world(budget=2 * ENGINE_MEMORY - 1)
    first.finish()

    other = beside(first, budget=2 * ENGINE_MEMORY - 1, maxBatchSize=2)
    first.edit_base(engine=LLM | {"maxBatchSize": 2})

    assert (other.work().reason, other.loaded_models) == ("NoRoom", {})
    assert (first.work().reason, first.serving) == ("NoRoom", {"a": "v1", "b": "v1"})


def test_the_store_keeps_both_artifacts_of_a_runtime_adapter():
    world, recipes = llm_world(), []
    while world.decision.jobs:
        steps = (run.request.step for run in world.decision.jobs)
        recipes += [step.recipe for step in steps if step.name == "build"]
        world.finish_jobs()
    world.finish()

    needs = what_to_keep(replace(Usage(world.pool), adapters=[world.adapter]))

    assert needs.recipes == set(map(fingerprint, recipes))
    assert len(recipes) == 2
