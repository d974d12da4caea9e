"""What someone has stopped stays stopped, and stopping it works whatever else is broken."""

import asyncio

import pytest

from tests.simulation.outcome import endure
from tests.simulation.stand_ins.triton import Refused
from tests.simulation.stories import serve
from tests.simulation.world import simulate


def answers(world):
    return {world.invariants.answer(pod, "support") for pod in world.pods}


async def start_a_canary(world):
    """Returns the answers from before it."""
    await serve(world)
    before = answers(world)
    world.apply("support", source=2, has_canary=True, pause="1h")
    await world.until(lambda: world.status("support").get("progress", {}).get("passed"))
    assert len(answers(world)) == 2
    return before


@pytest.mark.parametrize("edit", [{"instances": 2}, {"source": 2}])
def test_an_aborted_revision_stays_away_when_its_base_is_edited(edit):
    async def story(world):
        before = await start_a_canary(world)
        world.command("support", "abort")
        await asyncio.sleep(10)
        world.apply_base(**edit)
        await asyncio.sleep(120)
        assert answers(world) == before
        assert world.status("support")["failure"]["reason"] == "Aborted"

    simulate(story)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("is_llm", [False, True])
@pytest.mark.parametrize("outage", ["store down", "store hidden from Triton", "Secret deleted"])
def test_an_abort_needs_no_store(outage, is_llm, restarts):
    async def story(world):
        before = await start_a_canary(world)
        if outage == "Secret deleted":
            change = {"spec": {"store": {"secretRef": {"name": "gone"}}}}
            world.api.patch("tritonpools", "triton", change)
        else:
            world.begin(outage, 600)
        if restarts:
            world.crash_operator()
        world.command("support", "abort")
        await world.until(lambda: answers(world) == before, 60)
        await asyncio.sleep(10)
        assert not [name for pod in world.pods for name in pod.triton.models if "trial" in name]

    simulate(story, is_llm=is_llm)


def test_a_rollback_within_its_window_needs_no_store():
    async def story(world):
        await serve(world)
        before = answers(world)
        await serve(world, source=2)
        world.begin("store down", 60)
        world.apply("support", source=1)
        world.crash_operator()
        await world.until(lambda: answers(world) == before, 40)

    endure(story)


def test_the_retry_of_a_base_starts_no_job_and_moves_no_adapter():
    async def story(world):
        await serve(world)
        before, lines = world.status("support")["serving"], len(world.network.trace)
        retry = {"metadata": {"annotations": {"triton-lora.dev/retry": "1"}}}
        world.api.patch("basemodels", "base", retry)
        await asyncio.sleep(60)
        assert world.status("support")["serving"] == before
        assert not [line for line in world.network.trace[lines:] if "POST jobs" in line]

    endure(story)


@pytest.mark.parametrize("reads", range(4))
def test_a_config_that_cannot_be_read_costs_no_one_the_name(monkeypatch, reads):
    """From its `reads`-th read of the name on, Triton fails one read and one probe."""
    failed = []

    async def story(world):
        await serve(world)
        pod, seen = world.pods[0], []
        answer = pod.service.answer

        async def fail(method, request):
            if (getattr(request, "model_name", None) or getattr(request, "name", "")) == "support":
                seen.append(method)
                is_due = seen.count("ModelConfig") > reads
                if is_due and method in ("ModelConfig", "ModelInfer") and method not in failed:
                    failed.append(method)
                    raise Refused("INTERNAL", "out of memory")
            return await answer(method, request)

        monkeypatch.setattr(pod.service, "answer", fail)
        await serve(world, source=2)
        await serve(world, source=3)

    endure(story)
    assert "ModelConfig" in failed
