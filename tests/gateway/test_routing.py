"""A request gets the revision that the alias leads to, however late the gateway's status is."""

import asyncio
import gc
from types import SimpleNamespace as Fields

import pytest

from triton_lora.gateway.directory import Adapter, Alias, Directory
from triton_lora.gateway.errors import Unavailable, invalid
from triton_lora.gateway.routing import Routes


class Replica:
    """STAND-IN for a Triton whose answer about an alias is slower than any work."""

    def __init__(self):
        self.serving, self.events = "old", []

    async def alias(self, adapter, known):
        serving = self.serving
        for _ in range(5):
            await asyncio.sleep(0)
        if serving is None:
            raise Unavailable("It is gone.")
        self.events.append("read")
        return Alias(f"a--{serving}", serving, None, b"")

    async def work(self, route):
        self.events.append(route.label)
        return route.label


@pytest.fixture
def replica():
    return Replica()


@pytest.fixture
def routes(replica):
    revisions = [Fields(id=id, builds=[Fields(model=f"a--{id}")]) for id in ("old", "new")]
    directory = Directory("pool")
    directory.adapters["a"] = Adapter("a", 0, ["pod"], revisions, {})
    return Routes(directory, lambda address: replica)


@pytest.mark.parametrize("eager", [False, True])
def test_the_first_request_after_a_switch_gets_the_new_revision(routes, replica, eager):
    async def story():
        for replica.serving in ("old", "old", "new", "new", "old"):
            assert await routes.call("a", replica.work, eager=eager) == replica.serving

    asyncio.run(story())


@pytest.mark.parametrize("eager", [False, True])
def test_a_read_from_before_the_switch_is_not_shared_with_a_later_request(routes, replica, eager):
    async def story():
        earlier = asyncio.create_task(routes.call("a", replica.work, eager=eager))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        replica.serving = "new"
        assert (await routes.call("a", replica.work, eager=eager), await earlier) == ("new", "old")

    asyncio.run(story())


@pytest.mark.parametrize(("eager", "order"), [(False, ["read", "old"]), (True, ["old", "read"])])
def test_only_eager_work_starts_before_the_read_ends(routes, replica, eager, order):
    async def story():
        await routes.call("a", replica.work, eager=eager)
        replica.events.clear()
        await routes.call("a", replica.work, eager=eager)

    asyncio.run(story())
    assert replica.events == order


def test_a_refusal_by_the_replaced_revision_is_neither_answered_nor_logged(routes, replica, caplog):
    async def only_new(route):
        if route.label == "old":
            raise invalid("It does not have scalePerRequest.")
        return route.label

    async def story():
        await routes.call("a", replica.work, eager=True)
        replica.serving = "new"
        assert await routes.call("a", only_new, eager=True) == "new"
        gc.collect()

    asyncio.run(story())
    assert not caplog.records


def test_an_answer_that_no_read_confirms_is_not_given(routes, replica, monkeypatch):
    monkeypatch.setattr("triton_lora.gateway.routing._PAUSES", ())

    async def story():
        await routes.call("a", replica.work, eager=True)
        replica.serving = None
        with pytest.raises(Unavailable, match="It is gone"):
            await routes.call("a", replica.work, eager=True)

    asyncio.run(story())
