"""Replicas fill themselves from the pool's record while no operator runs."""

import asyncio
import base64
import json

import pytest

from tests.simulation.invariants import is_ready
from tests.simulation.outcome import endure
from tests.simulation.stand_ins.store import PREFIX, URI
from tests.simulation.stories import serve, stop_a_canary
from tests.simulation.world import simulate
from triton_lora.controller.pools import pool as pool_module
from triton_lora.controller.record import versions
from triton_lora.errors import Outage, Refusal
from triton_lora.identity import layout
from triton_lora.kube.client import ApiError, Kube
from triton_lora.record.format import FALLBACK_CONFIG_MAP, fallback_bytes, fallback_key
from triton_lora.sidecar.client import Sidecar


def answers(world, name="support"):
    return [world.invariants.answer(pod, name) for pod in world.live_pods]


async def until_refilled(world):
    await world.until(lambda: not any(pod.is_ready for pod in world.live_pods))
    await world.until(lambda: all(pod.is_ready for pod in world.live_pods), 90)


async def restart_all(world):
    for pod in world.live_pods:
        world.crash_triton(pod)
    await until_refilled(world)


async def replace_all(world):
    for pod in world.live_pods:
        world.replace_pod(pod)
    await until_refilled(world)


def fallback_records(world):
    return [key for each in world.api.list("configmaps") for key in each["binaryData"]]


def record_key(world):
    (key,) = (each for each in world.bucket.data if each.startswith(PREFIX + layout.SERVED))
    return key


@pytest.mark.parametrize("is_llm", [False, True])
@pytest.mark.parametrize("loss", [restart_all, replace_all])
def test_all_serve_again_and_the_operator_takes_over_without_a_load(loss, is_llm):
    async def story(world):
        await serve(world)
        await serve(world, "other", source=2)
        before = answers(world), answers(world, "other")
        world.stop_operator(100)
        if loss is restart_all:
            world.begin("store down", 100)
        await loss(world)
        assert (answers(world), answers(world, "other")) == before
        assert not world.operator.alive
        world.network.note("FILLED")

    trace = "\n".join(endure(story, is_llm=is_llm, sidecars=True).network.trace)
    later = trace.partition("FILLED")[2].splitlines()
    assert any("the operator starts" in line for line in later)
    assert [line for line in later if " ModelLoad " in line] == []


def test_a_running_operator_leaves_the_loads_to_the_sidecars():
    async def story(world):
        await serve(world)
        await serve(world, "placed", replicas=1)
        placement = world.status("placed")["placement"]
        world.network.note("FILLING")
        await replace_all(world)
        await world.until(lambda: is_ready(world.api.get("loraadapters", "support")))
        assert world.status("placed")["placement"] != placement

    later = "\n".join(endure(story, sidecars=True).network.trace).partition("FILLING")[2]
    loads = [line for line in later.splitlines() if " ModelLoad support" in line]
    assert len(loads) == 2 * 3
    assert all("sidecar of" in line for line in loads)


def test_one_lost_request_does_not_make_the_operator_act_beside_a_sidecar(monkeypatch):
    take_over, asked = Sidecar.take_over, set()

    async def lose_the_first(sidecar, at_once):
        if sidecar not in asked:
            asked.add(sidecar)
            raise Outage("SidecarUnreachable", "The connection was reset.")
        return await take_over(sidecar, at_once)

    async def story(world):
        await serve(world)
        monkeypatch.setattr(Sidecar, "take_over", lose_the_first)
        world.network.note("FILLING")
        await replace_all(world)

    later = "\n".join(endure(story, sidecars=True).network.trace).partition("FILLING")[2]
    loads = [line for line in later.splitlines() if " ModelLoad support" in line]
    assert len(asked) == 3
    assert loads
    assert all("sidecar of" in line for line in loads)


@pytest.mark.parametrize("loss", [restart_all, replace_all])
def test_a_paused_canary_is_not_widened(loss):
    async def story(world):
        await serve(world)
        before = answers(world)
        world.apply("support", source=2, has_canary=True, pause="1h")
        await world.until(lambda: len(set(answers(world))) == 2)
        world.stop_operator(100)
        await loss(world)
        assert answers(world) == before

    simulate(story, sidecars=True)


@pytest.mark.parametrize("loss", [restart_all, replace_all])
@pytest.mark.parametrize("change", ["abort", "rollback", "delete"])
def test_what_was_stopped_while_the_store_was_down_stays_away(change, loss):
    async def story(world):
        await serve(world)
        first = answers(world)
        if change == "abort":
            await stop_a_canary(world)
        else:
            await serve(world, source=2)
        world.begin("store down", 40)
        if change == "rollback":
            await serve(world, source=1)
        elif change == "delete":
            world.delete("support")
        await asyncio.sleep(15)
        world.stop_operator(200)
        # The store comes back with an outdated record.
        await asyncio.sleep(30)
        await loss(world)
        assert answers(world) == ([None] * 3 if change == "delete" else first)

    assert not fallback_records(endure(story, sidecars=True))


def test_a_deletion_that_a_new_operator_finishes_without_the_store_holds_on_new_pods():
    async def story(world):
        await serve(world)
        world.begin("store down", 80)
        world.stop_operator(10)
        world.delete("support")
        await world.until(lambda: not world.api.get("loraadapters", "support"), 65)
        world.stop_operator(200)
        await world.until(lambda: not world.network.has("store down"))
        await replace_all(world)
        assert not any(answers(world))

    endure(story, sidecars=True)


@pytest.mark.parametrize("forged", [b"no zlib", fallback_bytes(b"{}", URI, [b"another token"])])
def test_a_config_map_that_the_operator_has_not_signed_is_ignored(forged):
    async def story(world):
        await serve(world)
        before = answers(world)
        world.stop_operator(100)
        files = {fallback_key(URI, None): base64.b64encode(forged).decode()}
        world.api.create(
            "configmaps", {"metadata": {"name": FALLBACK_CONFIG_MAP}, "binaryData": files}
        )
        await replace_all(world)
        assert answers(world) == before

    assert not fallback_records(endure(story, sidecars=True))


def test_a_deletion_holds_on_new_pods_though_the_operator_started_without_the_stores_secret(
    monkeypatch,
):
    async def missing(*_):
        raise Refusal("CredentialsMissing", "The Secret is missing.")

    async def story(world):
        await serve(world)
        monkeypatch.setattr(pool_module, "connection_for", missing)
        world.crash_operator()
        await asyncio.sleep(20)
        world.delete("support")
        await world.until(lambda: not world.api.get("loraadapters", "support"))
        world.stop_operator(200)
        await replace_all(world)
        assert not any(answers(world))

    simulate(story, sidecars=True)


def test_a_pool_that_is_replaced_while_the_store_is_down_still_fills_new_pods():
    async def story(world):
        await serve(world)
        before, pool = answers(world), world.api.get("tritonpools", "triton")
        world.begin("store down", 40)
        world.api.delete("tritonpools", "triton")
        await asyncio.sleep(10)
        world.api.create("tritonpools", {"metadata": {"name": "triton"}, "spec": pool["spec"]})
        await asyncio.sleep(20)
        world.stop_operator(200)
        await asyncio.sleep(15)
        await replace_all(world)
        assert answers(world) == before

    simulate(story, sidecars=True)


def test_a_healthy_store_needs_no_config_map():
    async def story(world):
        await serve(world)
        world.crash_operator()
        await serve(world, source=2)
        world.delete("support")

    assert endure(story, sidecars=True).api.list("configmaps") == []


@pytest.mark.parametrize("status", [403, 500])
def test_a_refused_config_map_holds_up_no_deletion_and_the_next_operator_corrects_new_pods(
    status, monkeypatch
):
    async def refuse(*_):
        raise ApiError(status, "a quota or a webhook")

    monkeypatch.setattr(Kube, "apply", refuse)

    async def story(world):
        # The one case in which a new pod cannot know.
        world.invariants._check_filled_rightly = lambda *_: None
        await serve(world)
        world.begin("store down", 30)
        world.delete("support")
        await world.until(lambda: not world.api.get("loraadapters", "support"))
        world.stop_operator(100)
        await asyncio.sleep(30)
        await replace_all(world)
        assert all(answers(world))

    assert not any(answers(endure(story, sidecars=True)))


def test_placement_holds():
    async def story(world):
        await serve(world, replicas=2)
        before = answers(world)
        world.stop_operator(200)
        await restart_all(world)
        assert answers(world) == before
        await replace_all(world)
        assert answers(world) == [None] * 3

    endure(story, sidecars=True)


def test_a_new_pod_keeps_to_the_budget_and_stays_out_if_it_cannot_have_every_adapter():
    async def story(world):
        await serve(world)
        await serve(world, "other", source=2)
        # The pods keep what they have, and no new one may take as much.
        spec = world.api.get("tritonpools", "triton")["spec"]
        world.api.replace(
            "tritonpools", "triton", "spec", spec | {"memoryBudgets": [{"size": "1Gi"}]}
        )
        await asyncio.sleep(5)
        world.stop_operator(100)
        world.add_pod()
        await asyncio.sleep(60)
        pod = world.pods[-1]
        assert len(pod.triton.models.keys() & {"support", "other"}) == 1
        assert not pod.is_ready

    simulate(story, room=2, sidecars=True)


def test_a_pod_whose_model_fails_its_probes_stays_out(monkeypatch):
    async def story(world):
        await serve(world)
        world.stop_operator(100)
        pod = world.pods[0]
        for files in pod.folders.values():
            files["1/weights.json"] = b'{"answer": -1}'
        world.crash_triton(pod)
        await asyncio.sleep(60)
        assert not pod.is_ready
        assert "support" not in pod.triton.models

    simulate(story, sidecars=True)


def test_a_record_that_was_edited_in_the_store_is_not_followed_and_is_written_again():
    async def story(world):
        await serve(world)
        world.stop_operator(60)
        seal, body = world.bucket.data[record_key(world)].split(b"\n")
        edited = json.dumps(json.loads(body) | {"adapters": {}}).encode()
        world.bucket.data[record_key(world)] = seal + b"\n" + edited
        world.add_pod()
        await asyncio.sleep(50)
        assert not world.pods[-1].is_ready

    world = endure(story, sidecars=True)
    assert b'"support"' in world.bucket.data[record_key(world)]


def test_a_record_too_long_for_one_request_reaches_a_sidecar_in_parts(monkeypatch):
    monkeypatch.setattr(versions, "_PART_BYTES", 1)

    async def story(world):
        for name in ("support", "other", "third"):
            await serve(world, name)
        world.begin("store down", 200)
        world.crash_operator()
        world.delete("other")
        await asyncio.sleep(40)
        world.stop_operator(100)
        await restart_all(world)
        assert all(answers(world) + answers(world, "third"))
        assert not any(answers(world, "other"))

    endure(story, sidecars=True)


def test_the_record_and_the_histories_come_back_into_an_emptied_store():
    async def story(world):
        await serve(world)
        before = answers(world)
        world.bucket.data.clear()
        await asyncio.sleep(150)
        assert any(each.startswith(PREFIX + layout.HISTORIES) for each in world.bucket.data)
        world.stop_operator(100)
        await replace_all(world)
        assert answers(world) == before

    simulate(story, sidecars=True)


def test_the_record_of_a_deleted_pool_is_not_followed_since_nobody_keeps_it_current():
    async def story(world):
        await serve(world)
        world.api.delete("tritonpools", "triton")
        await asyncio.sleep(5)
        world.crash_operator()
        world.delete("support")
        await asyncio.sleep(30)
        world.crash_triton(world.pods[0])
        world.add_pod()
        await asyncio.sleep(60)
        assert not any(answers(world))

    simulate(story, sidecars=True)


def test_an_adapter_that_fails_on_one_pod_is_still_needed_on_those_that_restart():
    async def story(world):
        await serve(world)
        sick, *others = world.pods
        for files in sick.folders.values():
            files["1/weights.json"] = b"damaged"
        world.crash_triton(sick)
        await world.until(lambda: world.status("support")["replicas"][0]["state"] == "Failed")
        for pod in others:
            world.crash_triton(pod)
        for _ in range(600):
            await asyncio.sleep(0.1)
            assert b'"broken"' not in world.bucket.data[record_key(world)]
        assert all(answers(world)[1:])

    simulate(story, sidecars=True)


def test_a_new_operator_that_finds_the_record_right_writes_nothing():
    async def story(world):
        await serve(world)
        await asyncio.sleep(60)
        before = dict(world.bucket.data)
        world.crash_operator()
        await asyncio.sleep(700)
        assert world.bucket.data == before
        await serve(world, source=2)
        expected = answers(world)
        world.stop_operator(100)
        world.begin("store down", 100)
        await restart_all(world)
        assert answers(world) == expected

    simulate(story, sidecars=True)
