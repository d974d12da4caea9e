"""Orders of events that random histories reach only now and then."""

import asyncio
import itertools

import pytest

from tests.simulation.outcome import endure
from tests.simulation.stand_ins.backends import WEIGHTS
from tests.simulation.stand_ins.network import Trap, Unreachable
from tests.simulation.stand_ins.store import PREFIX
from tests.simulation.stories import STORIES, serve
from tests.simulation.world import simulate
from triton_lora.errors import StoreError
from triton_lora.kube.client import ApiError


def alias_target(pod):
    return pod.triton.models["support"].target


def test_a_revision_that_was_unloaded_is_probed_before_its_alias_comes_back():
    async def story(world):
        await serve(world)
        world.unload(world.pods[0], alias_target(world.pods[0]))

    endure(story, is_llm=True)


def test_a_first_revision_that_is_superseded_during_its_switch_serves_everywhere():
    async def story(world):
        await world.until(lambda: all(each.is_ready for each in world.pods))
        world.apply("support")
        while not any("support" in each.triton.models for each in world.pods):
            await asyncio.sleep(0.001)
        world.apply("support", source="failing")
        world.add_pod()

    world = endure(story)
    assert len({alias_target(each) for each in world.pods}) == 1


def test_a_replica_that_slept_through_a_deletion_is_emptied_before_its_room_is_used():
    async def story(world):
        await serve(world)
        world.freeze(world.pods[0], 70)
        world.delete("support")
        world.apply("next")

    world = endure(story, room=1)
    assert any("UnloadSkipped" in line for line in world.network.trace)


@pytest.mark.parametrize("thaw", [60, 62, 64])
@pytest.mark.parametrize("source", [1, 2])
@pytest.mark.parametrize("room", [None, 1])
def test_a_replica_that_slept_through_a_deletion_and_a_new_apply_keeps_answering(
    thaw, source, room
):
    async def story(world):
        await serve(world)
        world.freeze(world.pods[0], thaw)
        world.delete("support")
        await world.until(lambda: not world.api.get("loraadapters", "support"))
        world.apply("support", source=source)

    world = endure(story, room=room)
    assert any("UnloadSkipped" in line for line in world.network.trace)
    assert len({alias_target(each) for each in world.pods}) == 1


def test_a_deletion_unloads_a_superseded_revision_that_was_still_loading():
    async def story(world):
        await serve(world)
        world.begin("loads stuck", 25)
        for source in (2, 3):
            world.apply("support", source=source)
            await asyncio.sleep(7)
        world.delete("support")

    for seed in range(3):
        endure(story, seed=seed)


def test_a_replica_that_froze_in_a_load_and_slept_through_the_deletion_keeps_nothing():
    async def story(world):
        await serve(world)
        world.begin("loads stuck", 90)
        world.apply("support", source=2)
        await asyncio.sleep(7)
        world.freeze(world.pods[0], 35)
        world.delete("support")

    for seed in range(3):
        endure(story, seed=seed)


def test_an_adapter_serves_though_each_try_at_its_service_fails_in_other_words(monkeypatch):
    async def story(world):
        create, tries = world.api.create, itertools.count()

        def refuse_services(plural, body):
            if plural == "services":
                raise ApiError(500, f"The range is full. Request {next(tries)}.")
            return create(plural, body)

        monkeypatch.setattr(world.api, "create", refuse_services)
        await serve(world)
        before = next(tries)
        await asyncio.sleep(60)
        assert next(tries) - before < 10
        assert "range is full" in world.status("support")["conditions"][0]["message"]

    simulate(story)


def test_a_damaged_copy_in_a_store_that_takes_no_writes_is_loaded_once(monkeypatch):
    def refuse(*_):
        raise StoreError("StoreUnreachable", "The store is full.")

    async def story(world):
        await serve(world)
        model = alias_target(world.pods[0])
        world.bucket.data[f"{PREFIX}{model}/1/{WEIGHTS}"] = b"damaged"
        monkeypatch.setattr(world.bucket, "copy", refuse)
        world.add_pod()
        await asyncio.sleep(120)
        load = f"{world.pods[-1].ip} ModelLoad {model}"
        assert sum(load in line for line in world.network.trace) == 1

    simulate(story)


@pytest.mark.parametrize("question", ["ModelConfig", "Infer"])
@pytest.mark.parametrize("is_llm", [False, True])
def test_a_name_that_came_back_stays_though_the_connection_drops(monkeypatch, is_llm, question):
    dropped = []

    async def story(world):
        await serve(world)
        pod = world.pods[0]
        answer = pod.service.answer

        async def drop_once(method, request):
            name = getattr(request, "model_name", None) or getattr(request, "name", "")
            is_back = "support" in pod.triton.models
            if is_back and name == "support" and question in method and not dropped:
                dropped.append(method)
                raise Unreachable
            return await answer(method, request)

        monkeypatch.setattr(pod.service, "answer", drop_once)
        world.unload(pod, "support")

    endure(story, is_llm=is_llm)
    assert dropped


def test_garbage_goes_though_the_write_that_made_it_garbage_is_not_answered():
    story = STORIES["rollback-of-a-canary"]
    effects = story.run().network.effects
    writes = [n for n, each in enumerate(effects) if each == "api: PUT loraadapters support"]

    for number in writes[-2:]:
        trace = story.run(Trap(number, "unanswered")).network.trace
        assert any("! unanswered" in line for line in trace)


def test_an_edit_of_the_base_that_stale_reads_hide_is_served_after_the_resync():
    revisions = []

    async def story(world):
        await serve(world)
        revisions.append(world.status("support")["serving"])
        world.begin("api stale", 70)
        await asyncio.sleep(60)
        world.apply_base(instances=2)
        await asyncio.sleep(60)
        revisions.append(world.status("support")["serving"])

    world = endure(story)
    assert revisions[0] == revisions[1] != world.status("support")["serving"]


def test_a_service_that_was_deleted_while_the_watches_were_broken_is_back_once_they_list():
    async def story(world):
        await serve(world)
        await asyncio.sleep(90)
        world.begin("events dropped", 5)
        world.api.delete("services", "lora-support")
        change = {"metadata": {"annotations": {"lost": "too"}}}
        world.api.patch("loraadapters", "support", change)
        await asyncio.sleep(15)
        return world.api.get("services", "lora-support")

    assert simulate(story)


def test_a_users_copy_of_a_service_is_not_taken_for_ours():
    async def story(world):
        await serve(world)
        world.crash_operator()
        ours = world.api.get("services", "lora-support")
        metadata = {key: ours["metadata"][key] for key in ("labels", "ownerReferences")}
        world.api.create("services", {"metadata": metadata | {"name": "a"}, "spec": ours["spec"]})
        world.api.delete("services", "lora-support")
        await asyncio.sleep(30)
        return world.api.get("services", "lora-support")

    assert simulate(story)


def test_a_selector_that_loses_one_pod_moves_its_placed_adapter_before_it_lets_go():
    async def story(world):
        await serve(world, replicas=1)
        (lost,) = world.status("support")["placement"]
        for pod in world.pods:
            labels = {"zone": "b" if pod.name == lost else "a"}
            world.api.patch("pods", pod.name, {"metadata": {"labels": labels}})
        selector = {"matchLabels": {"app": "triton", "zone": "a"}}
        world.api.patch("tritonpools", "triton", {"spec": {"selector": selector}})
        for _ in range(600):
            assert world.invariants.called(world.api.get("loraadapters", "support"))
            await asyncio.sleep(0.1)
        assert world.status("support")["placement"] != [lost]
        assert world.api.get("tritonpools", "triton")["status"]["pods"] == "2/2"

    simulate(story)
