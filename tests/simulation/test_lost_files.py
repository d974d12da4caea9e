"""The store loses files, as through a lifecycle rule. The invariants watch every request."""

import asyncio

import pytest

from tests.simulation.invariants import is_ready, ready_condition
from tests.simulation.outcome import endure, settle
from tests.simulation.stand_ins.store import PREFIX, SimulatedBucket
from tests.simulation.stories import serve
from tests.simulation.world import simulate
from tests.soak import SOAK
from triton_lora.identity import layout

BOTH_MODES = pytest.mark.parametrize("is_llm", [False, True])
SOURCE, BASE = "hf://acme/1", "hf://bases/1"
HOUR = 3600


def ready(world, name="support", plural="loraadapters"):
    return ready_condition(world.api.get(plural, name)) or {}


def pool_reason(world):
    return ready(world, "triton", "tritonpools").get("reason")


def model(world, name="support"):
    builds = world.status(name)["history"][0]["builds"]
    return builds[0].get("model") if builds else None


def answers(world, name="support"):
    return sorted(world.invariants.answer(each, name) or 0 for each in world.live_pods)


def edit(world, plural, name, **changes):
    world.api.patch(plural, name, {"spec": changes})


def retry(world, plural, name):
    annotations = {"triton-lora.dev/retry": str(world.api.version)}
    world.api.patch(plural, name, {"metadata": {"annotations": annotations}})


async def noticed(world, limit=60):
    await world.until(lambda: "lost" in world.status("support"), limit)


async def mended(world, limit=60):
    await noticed(world, limit)
    await world.until(lambda: "lost" not in world.status("support"))


async def a_new_pod_answers(world, answer=1011):
    world.add_pod()
    await world.until(lambda: world.pods[-1].is_ready)
    assert world.invariants.answer(world.pods[-1], "support") == answer


async def pause_a_canary(world):
    await serve(world)
    world.apply("support", source=2, has_canary=True, pause="2h")
    await world.until(lambda: ready(world).get("reason") == "Pausing")


@BOTH_MODES
@pytest.mark.parametrize("is_stopped", [False, True])
def test_an_emptied_store_is_filled_again_with_no_canary_step(is_llm, is_stopped):
    async def story(world):
        await serve(world, has_canary=True, pause="2h")
        await serve(world, "sales", source=2)
        await settle(world)
        before, rollouts = model(world), world.status("support")["rollouts"]
        if is_stopped:
            world.crash_operator()
        world.bucket.expire(PREFIX)
        await mended(world)
        await settle(world)
        assert model(world) != before
        assert world.status("support")["rollouts"] == rollouts
        await a_new_pod_answers(world)

    world = endure(story, is_llm=is_llm)
    assert PREFIX + layout.FORMAT_KEY in world.bucket.data
    assert any(key.startswith(PREFIX + layout.OWNERS) for key in world.bucket.data)
    assert any("event FilesLost" in line for line in world.network.trace)


@pytest.mark.parametrize("part", ["", "/files/", "manifest.json"])
@pytest.mark.parametrize("kind", ["bases", "adapters", "samples", "exports", "artifacts"])
def test_old_objects_that_expire_alone_come_back(kind, part):
    async def story(world):
        def manifests():
            return {key for key in world.bucket.data if key.endswith("/manifest.json")}

        world.apply("support")
        stack = [{"source": {"uri": "hf://acme/7"}}]
        edit(world, "loraadapters", "support", stack=stack, samples={"uri": "hf://acme/samples"})
        await world.until(lambda: ready(world).get("status") == "True")
        await asyncio.sleep(100)
        before = manifests()
        keys = [key for key in world.bucket.data if f"/{kind}/" in key and part in key]
        world.bucket.expire(*keys)
        await asyncio.sleep(HOUR + 100)
        # Only a build reads an export's manifest, and it writes one if there is none.
        is_unneeded = (kind, part) == ("exports", "manifest.json")
        assert manifests() == before - set(keys if is_unneeded else ())
        assert is_ready(world.api.get("loraadapters", "support"))
        await a_new_pod_answers(world)

    simulate(story, pods=1)


def test_a_rule_that_works_through_the_store_slowly_is_followed():
    async def story(world):
        await serve(world)
        for key in list(world.bucket.data):
            world.bucket.expire(key)
            await asyncio.sleep(20)
        await asyncio.sleep(300)
        assert "lost" not in world.status("support")
        await a_new_pod_answers(world)

    endure(story, pods=2)


@BOTH_MODES
@pytest.mark.parametrize("moment", range(0, 24, 3 if SOAK > 1 else 9))
def test_a_loss_in_the_middle_of_an_update_needs_no_retry(is_llm, moment):
    async def story(world):
        await serve(world)
        world.apply("support", source=2)
        await asyncio.sleep(moment / 2)
        world.bucket.expire(PREFIX)
        await asyncio.sleep(200)
        assert is_ready(world.api.get("loraadapters", "support"))
        await a_new_pod_answers(world, 1021)

    simulate(story, pods=2, is_llm=is_llm)


def test_pods_with_room_for_one_copy_move_to_the_rebuilt_model_in_turn():
    async def story(world):
        await serve(world)
        world.bucket.expire(PREFIX)
        await mended(world)

    endure(story, room=1)


@pytest.mark.parametrize("spec", ["paused", "suspended", "aborted", "refused"])
def test_what_serves_becomes_loadable_while_the_spec_asks_for_something_else(spec):
    async def story(world):
        await pause_a_canary(world)
        if spec == "suspended":
            edit(world, "loraadapters", "support", suspend=True)
        elif spec == "aborted":
            world.command("support", "abort")
        elif spec == "refused":
            world.apply("support", source="missing")
        await asyncio.sleep(30)
        reason, before = ready(world)["reason"], answers(world)
        world.bucket.expire(PREFIX)
        await mended(world)
        await asyncio.sleep(60)
        assert (ready(world)["reason"], answers(world)) == (reason, before)
        await a_new_pod_answers(world)

    simulate(story)


def test_a_revision_is_rebuilt_on_the_base_that_its_base_model_has_left():
    async def story(world):
        await serve(world)
        edit(world, "loraadapters", "support", suspend=True)
        world.apply_base(source=2)
        await asyncio.sleep(30)
        world.bucket.expire(PREFIX)
        await mended(world)
        await a_new_pod_answers(world)

    simulate(story)


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_canary_can_be_aborted_while_nothing_can_be_rebuilt(is_restarted):
    async def story(world):
        await pause_a_canary(world)
        world.jobs.changed_sources[BASE] = "missing"
        world.bucket.expire(PREFIX)
        await noticed(world)
        if is_restarted:
            world.crash_operator()
        await asyncio.sleep(60)
        assert answers(world) == [1011, 1011, 1021]
        world.command("support", "abort")
        await world.until(lambda: answers(world) == [1011] * 3, 10)

    simulate(story)


@BOTH_MODES
def test_a_rollback_fetches_the_files_of_its_revision(is_llm):
    async def story(world):
        await serve(world)
        await serve(world, source=2)
        world.bucket.expire(PREFIX)
        await mended(world)
        await asyncio.sleep(60)
        await serve(world, source=1)

    endure(story, is_llm=is_llm)


@pytest.mark.parametrize(
    ("content", "reason"), [("missing", "SourceNotFound"), ("9", "DigestMismatch")]
)
@pytest.mark.parametrize(
    ("uri", "plural", "name"), [(SOURCE, "loraadapters", "support"), (BASE, "basemodels", "base")]
)
def test_a_source_that_is_gone_or_changed_stalls_until_it_is_back(
    uri, plural, name, content, reason
):
    async def story(world):
        await serve(world)
        world.jobs.changed_sources[uri] = content
        world.bucket.expire(PREFIX)
        await world.until(lambda: ready(world, name, plural).get("reason") == reason)
        await asyncio.sleep(100)
        assert world.network.last_effect_at < asyncio.get_running_loop().time() - 60
        assert world.status("support")["lost"]["stalled"]
        assert all(each in ready(world)["message"] for each in ("has lost", uri, "retry"))
        assert answers(world) == [1011] * 3
        world.jobs.changed_sources.clear()
        retry(world, plural, name)

    endure(story)


def test_an_edit_after_a_loss_lets_no_overwritten_files_in():
    async def story(world):
        await serve(world)
        world.jobs.changed_sources[SOURCE] = "9"
        world.bucket.expire(PREFIX)
        world.apply("support", scale=2)
        await asyncio.sleep(200)
        assert (ready(world)["reason"], answers(world)) == ("DigestMismatch", [1011] * 3)
        await serve(world, source=3)

    simulate(story)


def test_restarted_pods_stay_unready_while_their_only_adapter_is_rebuilt():
    async def story(world):
        await serve(world)
        world.bucket.expire(PREFIX)
        for pod in world.pods:
            world.crash_triton(pod)
        await asyncio.sleep(2)
        await world.until(lambda: any(each.is_ready for each in world.pods))
        assert all(world.invariants.answer(e, "support") for e in world.pods if e.is_ready)

    endure(story)


def test_a_pool_that_serves_none_of_its_adapters_is_not_ready():
    async def story(world):
        await serve(world)
        world.jobs.changed_sources[SOURCE] = "missing"
        world.bucket.expire(PREFIX)
        for pod in world.pods:
            world.crash_triton(pod)
        await world.until(lambda: pool_reason(world) == "NothingServed")
        world.crash_operator()
        await asyncio.sleep(60)
        assert pool_reason(world) == "NothingServed"
        world.delete("support")
        await world.until(lambda: pool_reason(world) == "Serving", 15)

    simulate(story)


def test_the_cost_at_rest_does_not_grow_with_the_adapters(monkeypatch):
    requests, request = [], SimulatedBucket._request

    def counting(self, verb, key, perform):
        requests.append(verb)
        return request(self, verb, key, perform)

    async def story(world):
        for number in range(1, 9):
            world.apply(f"adapter-{number}", source=number)
        await settle(world)
        await asyncio.sleep(2 * HOUR + 600)
        monkeypatch.setattr(SimulatedBucket, "_request", counting)
        await asyncio.sleep(HOUR + 30)

    simulate(story, pods=1)
    # One listing for lost files and two for the histories. The record is read every 10 minutes.
    assert requests.count("list") == 3
    assert len(requests) <= HOUR / 30 + 1 + 3 + 6
