"""The harness can fail: each of these bugs in the real operator breaks a promise."""

import asyncio
from dataclasses import replace

import pytest

from tests.simulation.invariants import Violation
from tests.simulation.stand_ins.network import Trap
from tests.simulation.stories import STORIES, applying
from tests.simulation.test_crashes import spring
from tests.simulation.test_stopped_rollouts import start_a_canary
from tests.simulation.world import simulate
from triton_lora.controller.record import fallback, recorder
from triton_lora.controller.replicas import actions
from triton_lora.decide import pods
from triton_lora.decide.revision import rejections
from triton_lora.decide.rollout import switch
from triton_lora.record import contents
from triton_lora.serving import alias, verification
from triton_lora.store.gc import garbage
from triton_lora.verification.probes import Verdict

pytestmark = pytest.mark.release


def test_a_verdict_that_nobody_heeds(monkeypatch):
    async def approve(*_):
        return Verdict(0.0, True)

    story = replace(STORIES["update"], when=applying(source="wrong"))
    story.run()
    for module in (alias, verification):
        monkeypatch.setattr(module, "probe", approve)
    with pytest.raises(Violation, match=r"^unverified"):
        story.run()


def test_an_unload_that_does_not_wait_for_requests_under_way(monkeypatch):
    monkeypatch.setattr(switch, "UNLOAD_GRACE", 0 * switch.UNLOAD_GRACE)
    monkeypatch.setattr(switch, "_kept", lambda _, status, *__: [status.current, status.under_way])
    with pytest.raises(Violation, match=r"^in use: .* requests under way"):
        STORIES["update"].run()


def test_a_collector_that_overlooks_what_is_used(monkeypatch):
    monkeypatch.setattr(garbage, "used_items", lambda *_: set())
    with pytest.raises(Violation, match=r"^in use: .* is lost"):
        STORIES["clean-up"].run()


def test_ready_as_soon_as_a_revision_is_verified(monkeypatch):
    monkeypatch.setattr(pods.AdapterPod, "serves", pods.AdapterPod.has_verified)
    with pytest.raises(Violation, match=r"^lie"):
        STORIES["update"].run()


def test_a_revision_that_is_never_unloaded(monkeypatch):
    monkeypatch.setattr(switch, "_retiring", lambda *_: ())
    with pytest.raises(Violation, match=r"^outcome: .* keeps"):
        STORIES["update"].run()


def test_an_abort_that_binds_to_the_revisions_id(monkeypatch):
    async def story(world):
        await start_a_canary(world)
        world.command("support", "abort")
        await asyncio.sleep(10)
        world.apply_base(instances=2)
        await asyncio.sleep(60)

    monkeypatch.setattr(rejections, "_applies", lambda old, new, _: old.revision == new.id)
    with pytest.raises(Violation, match=r"^stopped"):
        simulate(story)


def test_trust_in_a_loaded_model_shows_only_after_a_crash(monkeypatch):
    stage = actions.stage

    async def unless_loaded(replica, store, model):
        if not await replica.triton.is_loaded(model.name):
            return await stage(replica, store, model)
        return Verdict(0.0, True)

    story = STORIES["update"]
    monkeypatch.setattr(actions, "stage", unless_loaded)
    effects = enumerate(story.run().network.effects)
    crashes = [Trap(number, "crash-after") for number, each in effects if "ModelLoad" in each]
    with pytest.raises(Violation, match=r"^unverified"):
        spring(story, crashes)


def test_a_record_that_names_the_candidate(monkeypatch):
    async def story(world):
        await start_a_canary(world)
        world.add_pod()
        await asyncio.sleep(30)

    monkeypatch.setattr(contents, "_revision_to_load", lambda _, e: e.candidate or e.current)
    with pytest.raises(Violation, match=r"^widened"):
        simulate(story, sidecars=True)


def test_a_record_that_misses_a_deletion(monkeypatch):
    async def forget(*_):
        pass

    monkeypatch.setattr(recorder.Recorder, "remove", forget)
    with pytest.raises(Violation, match=r"^stopped: .* back"):
        STORIES["filling-after-a-deletion"].run()


def test_a_deletion_that_only_the_running_pods_hear_of(monkeypatch):
    async def forget(*_):
        pass

    monkeypatch.setattr(fallback.Fallback, "put", forget)
    with pytest.raises(Violation, match=r"^stopped: .* back"):
        STORIES["filling-after-an-outage"].run()
