import asyncio

from triton_lora.controller.jobs.runner import JobOwners
from triton_lora.controller.runtime.queue import Key

OWNER = Key("LoraAdapter", "healthy", "support")


class StandInKube:
    async def pages(self, kind, namespace, labels):
        if namespace == "stuck":
            await asyncio.Future()
        yield []


def test_a_listing_that_hangs_holds_up_no_other_namespace():
    async def story():
        owners = JobOwners(StandInKube())
        stuck = asyncio.create_task(owners.token_of(OWNER._replace(namespace="stuck")))
        await asyncio.sleep(0)
        assert await asyncio.wait_for(owners.token_of(OWNER), 10) is None
        assert not stuck.done()

    asyncio.run(story())


def test_a_job_that_appears_during_an_empty_look_is_looked_for_again():
    async def story():
        owners = JobOwners(StandInKube())
        owners.add(OWNER)
        earlier = await owners.token_of(OWNER)
        owners.add(OWNER)
        owners.rule_out(OWNER, earlier)
        later = await owners.token_of(OWNER)
        assert later
        owners.rule_out(OWNER, later)
        assert await owners.token_of(OWNER) is None

    asyncio.run(story())
