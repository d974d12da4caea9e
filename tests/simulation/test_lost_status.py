"""A resource whose status is lost takes its history, pins and rejections from the store."""

import asyncio

import pytest

from tests.simulation.invariants import is_ready, ready_condition
from tests.simulation.outcome import endure
from tests.simulation.stand_ins.store import PREFIX
from tests.simulation.stories import serve, stop_a_canary
from tests.simulation.test_filling import answers
from tests.simulation.world import simulate
from triton_lora.identity import layout


def adapter(world):
    return world.api.get("loraadapters", "support")


async def recreate(world, policy, **changes):
    """As `kubectl replace --force` does."""
    desired = world.desired["support"]
    world.api.patch("loraadapters", "support", {"spec": {"deletionPolicy": policy}})
    world.delete("support")
    await world.until(lambda: not adapter(world))
    world.apply("support", **vars(desired) | changes)


async def replace(world):
    await recreate(world, "Orphan")


async def prune(world):
    await recreate(world, "Retain")


async def restore(world):
    """Into a new cluster, which has the manifests and the store."""
    world.stop_operator(5)
    world.api.delete("namespaces", "kube-system")
    world.api.create("namespaces", {"metadata": {"name": "kube-system"}})
    for plural in ("tritonpools", "basemodels", "loraadapters"):
        for found in world.api.list(plural):
            name = found["metadata"]["name"]
            world.api.patch(plural, name, {"metadata": {"finalizers": None}})
            world.api.delete(plural, name)
            world.api.create(plural, {"metadata": {"name": name}, "spec": found["spec"]})
    for pod in world.live_pods:
        world.replace_pod(pod)


def jobs_since(world, mark):
    return [line for line in world.network.trace[mark:] if "POST jobs" in line]


LOSSES = pytest.mark.parametrize("lose", [replace, prune, restore])


@LOSSES
def test_what_served_serves_again_without_a_job_so_changed_sources_play_no_part(lose):
    async def story(world):
        await serve(world)
        await serve(world, source=2)
        before, mark = world.status("support")["history"], len(world.network.trace)
        await lose(world)
        await world.until(lambda: is_ready(adapter(world)))
        assert world.status("support")["history"] == before
        await serve(world, source=1)
        assert jobs_since(world, mark) == []

    simulate(story, sidecars=True)


@LOSSES
@pytest.mark.parametrize("sidecars", [False, True])
def test_an_aborted_revision_stays_away_and_new_pods_get_the_one_before(lose, sidecars):
    async def story(world):
        await serve(world)
        before = answers(world)
        await stop_a_canary(world)
        await asyncio.sleep(10)
        await lose(world)
        await asyncio.sleep(60)
        assert ready_condition(adapter(world))["reason"] == "Aborted"
        assert answers(world) == before
        world.add_pod()
        await world.until(lambda: world.pods[-1].is_ready)
        assert answers(world) == [*before, before[0]]
        world.command("support", "retry")
        await world.until(lambda: is_ready(adapter(world)))

    simulate(story, sidecars=sidecars)


@LOSSES
def test_a_paused_canary_stays_on_one_replica(lose):
    async def story(world):
        await serve(world)
        world.apply("support", source=2, has_canary=True, pause="1h")
        await world.until(lambda: len(set(answers(world))) == 2)
        await asyncio.sleep(5)
        before = sorted(answers(world))
        await lose(world)
        await asyncio.sleep(90)
        assert ready_condition(adapter(world))["reason"] == "Pausing"
        assert sorted(answers(world)) == before

    simulate(story, sidecars=True)


def test_a_backup_from_before_an_abort_does_not_undo_it():
    async def story(world):
        await serve(world)
        before = answers(world)
        world.apply("support", source=2, has_canary=True)
        await world.until(lambda: world.status("support").get("progress", {}).get("passed"))
        backup = world.status("support")
        world.command("support", "abort")
        await asyncio.sleep(10)
        await restore(world)
        world.api.replace("loraadapters", "support", "status", backup)
        await asyncio.sleep(90)
        assert ready_condition(adapter(world))["reason"] == "Aborted"
        assert answers(world) == before

    simulate(story)


def test_a_retained_revision_does_not_serve_again_for_another_source():
    async def story(world):
        await serve(world)
        await recreate(world, "Retain", source=3)
        await world.until(lambda: any(answers(world)))
        assert set(answers(world)) - {None} == {world.desired["support"].answer(world.base)}
        await world.until(lambda: is_ready(adapter(world)))
        assert len(world.status("support")["history"]) == 1

    simulate(story)


def test_a_deletion_under_delete_forgets_all_though_the_store_is_down_and_the_operator_restarts():
    async def story(world):
        await serve(world)
        await serve(world, source=2)
        world.begin("store down", 40)
        world.delete("support")
        await world.until(lambda: not adapter(world))
        world.crash_operator()
        world.apply("support", source=2)
        await world.until(lambda: is_ready(adapter(world)), 300)
        assert len(world.status("support")["history"]) == 1

    endure(story)


def test_files_are_retained_though_the_store_is_down_and_the_operator_restarts():
    async def story(world):
        await serve(world)
        world.begin("store down", 40)
        world.api.patch("loraadapters", "support", {"spec": {"deletionPolicy": "Retain"}})
        world.delete("support")
        await world.until(lambda: not adapter(world))
        world.crash_operator()
        await asyncio.sleep(200)
        assert "deletions" not in world.api.get("tritonpools", "triton")["status"]
        mark = len(world.network.trace)
        await serve(world)
        assert jobs_since(world, mark) == []

    simulate(story)


def test_an_adapter_that_an_earlier_release_retained_needs_no_job():
    async def story(world):
        await serve(world)
        world.api.patch("loraadapters", "support", {"spec": {"deletionPolicy": "Retain"}})
        world.delete("support")
        await asyncio.sleep(20)
        world.stop_operator(5)
        for key in [e for e in world.bucket.data if e.startswith(PREFIX + layout.HISTORIES)]:
            del world.bucket.data[key]
        mark = len(world.network.trace)
        await serve(world)
        assert jobs_since(world, mark) == []

    simulate(story)


@pytest.mark.parametrize("sidecars", [False, True])
def test_a_pod_that_slept_through_a_deletion_and_the_operators_restart_unloads(sidecars):
    async def story(world):
        await serve(world)
        world.freeze(world.pods[0], 100)
        world.delete("support")
        await world.until(lambda: not adapter(world))
        world.crash_operator()

    world = endure(story, sidecars=sidecars)
    assert answers(world) == [None] * 3
    assert "deletions" not in world.api.get("tritonpools", "triton")["status"]


def test_a_base_that_no_adapter_depends_on_starts_afresh():
    async def story(world):
        await serve(world)
        world.delete("support")
        await world.until(lambda: not adapter(world))
        world.api.delete("basemodels", "base")
        mark = len(world.network.trace)
        world.api.create("basemodels", {"metadata": {"name": "base"}, "spec": world.base.spec()})
        await asyncio.sleep(15)
        assert len(jobs_since(world, mark)) == 1

    simulate(story)


def test_a_failed_first_revision_that_is_given_up_is_not_taken_for_a_lost_status():
    async def story(world):
        world.apply("support", source="wrong")
        await world.until(lambda: "failure" in world.status("support"))
        await serve(world, source=1)

    assert not [line for line in endure(story).network.trace if "Recovered" in line]


@pytest.mark.parametrize("without", ["pool", "store"])
def test_a_deleted_revision_does_not_serve_for_a_namesake_though_the_deletion_lacked_the(without):
    async def story(world):
        await serve(world)
        spec = world.api.get("tritonpools", "triton")["spec"]
        if without == "pool":
            world.api.delete("tritonpools", "triton")
            await asyncio.sleep(700)
        else:
            world.begin("store down", 60)
        world.delete("support")
        await world.until(lambda: not adapter(world))
        world.apply("support", source="failing")
        await asyncio.sleep(10)
        world.crash_operator()
        if without == "pool":
            world.api.create("tritonpools", {"metadata": {"name": "triton"}, "spec": spec})
        await asyncio.sleep(150)
        assert not any(answers(world))

    simulate(story)


def test_a_restore_during_an_outage_of_the_store_reads_no_source():
    async def story(world):
        await serve(world)
        world.apply("support", source=2, has_canary=True, pause="1h")
        await world.until(lambda: len(set(answers(world))) == 2)
        await asyncio.sleep(5)
        mark = len(world.network.trace)
        world.begin("store down", 40)
        await restore(world)
        await asyncio.sleep(150)
        assert ready_condition(adapter(world))["reason"] == "Pausing"
        assert jobs_since(world, mark) == []

    simulate(story, sidecars=True)


def test_a_pod_that_restarts_after_a_replace_during_an_outage_has_the_adapter():
    async def story(world):
        await serve(world)
        before = answers(world)
        world.begin("store down", 100)
        await replace(world)
        await asyncio.sleep(20)
        world.crash_triton(world.pods[0])
        await asyncio.sleep(40)
        assert answers(world) == before

    simulate(story, sidecars=True)
