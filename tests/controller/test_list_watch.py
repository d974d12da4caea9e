"""The list-and-watch loop, with the real client, against a server whose answers are scripted."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from kubernetes.aio import client

from tests.controller.test_health import AN_HOUR, Clock
from triton_lora.controller.runtime import list_watch
from triton_lora.controller.runtime.health import Health
from triton_lora.controller.runtime.list_watch import ListWatch
from triton_lora.kube.client import PODS, Kube, Selection

SELECTION = Selection(PODS, "default", "app=triton")
STUCK = ["The watch of /api/v1/namespaces/default/pods (app=triton) is stuck."]


def pod(name, version):
    return {"metadata": {"name": name, "uid": name, "resourceVersion": str(version)}}


def listing(version, *items, more=""):
    metadata = {"resourceVersion": str(version), "continue": more}
    return web.json_response({"metadata": metadata, "items": items})


def events(*pairs):
    lines = (json.dumps({"type": type, "object": found}) + "\n" for type, found in pairs)
    return web.Response(text="".join(lines))


class ScriptedServer:
    def __init__(self):
        self.requests = asyncio.Queue()

    async def handle(self, request):
        answer = asyncio.Future()
        self.requests.put_nowait((request.query, answer))
        if (response := await answer) is None:
            request.transport.write(b"not HTTP\r\n\r\n")
            request.transport.close()
        return response or web.Response()

    async def asked(self):
        """Waits for the next request. Returns the version to watch from, or None for a listing."""
        query, self._answer = await self.requests.get()
        return query.get("resourceVersion")

    async def answer(self, response):
        self._answer.set_result(response)
        return await self.asked()


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(list_watch, "_SHORTEST_PAUSE_SECONDS", 0)


@asynccontextmanager
async def connected(handle):
    app = web.Application()
    app.router.add_get("/{path:.*}", handle)
    async with Server(app) as server:
        configuration = client.Configuration(f"http://{server.host}:{server.port}")
        configuration.proxy, configuration.client_session_kwargs = None, {"trust_env": False}
        kube = Kube(client.ApiClient(configuration))
        try:
            async with asyncio.timeout(60):
                yield kube
        finally:
            await kube.close()


@asynccontextmanager
async def watching(handle=lambda *_: None, health=None):
    server = ScriptedServer()
    async with connected(server.handle) as kube:
        task = asyncio.create_task(ListWatch(kube, health or Health(), SELECTION, handle).run())
        try:
            assert await server.asked() is None
            yield server
        finally:
            task.cancel()
            await asyncio.wait([task])


def test_it_resumes_after_the_last_event_or_bookmark_and_lists_again_only_when_it_must():
    async def story():
        async with watching() as server:
            assert await server.answer(listing(3, pod("a", 1))) == "3"
            assert await server.answer(events(("MODIFIED", pod("a", 4)))) == "4"
            bookmark = {"metadata": {"resourceVersion": "9"}}
            assert await server.answer(events(("BOOKMARK", bookmark))) == "9"
            assert await server.answer(web.Response(status=429)) == "9"
            assert await server.answer(None) == "9"
            assert await server.answer(events(("ERROR", {"code": 410}))) is None

    asyncio.run(story())


def test_a_new_listing_tells_what_changed_in_the_gap_and_nothing_else():
    told = []

    async def story():
        async with watching(lambda change, e: told.append((change, e["metadata"]["name"]))) as api:
            await api.answer(listing(3, pod("edited", 1), pod("gone", 2), pod("same", 3)))
            told.clear()
            await api.answer(web.Response(status=410))
            await api.answer(listing(7, pod("edited", 5), more="token"))
            await api.answer(listing(7, pod("new", 6), pod("same", 3)))

    asyncio.run(story())
    assert told == [("LISTED", "edited"), ("LISTED", "new"), ("DELETED", "gone")]


def test_an_object_that_its_handler_fails_on_hides_no_other(caplog):
    told = []

    def handle(_, found):
        told.append(1 / int(found["metadata"]["name"]))

    async def story():
        async with watching(handle) as server:
            await server.answer(listing(3, pod("0", 1), pod("1", 2)))

    asyncio.run(story())
    assert told == [1]
    assert "An event of 0 in" in caplog.text


def test_a_watch_is_stuck_when_it_gets_no_answer_and_not_when_it_is_refused_or_stopped():
    clock = Clock()
    health = Health(clock)

    async def story():
        async with watching(health=health) as server:
            await server.answer(listing(1))
            for answer, faults in [(None, STUCK), (web.Response(status=429), []), (events(), [])]:
                clock.time += AN_HOUR
                assert health.faults() == STUCK
                await server.answer(answer)
                assert health.faults() == faults
        clock.time += AN_HOUR
        assert health.faults() == []

    asyncio.run(story())


def test_any_number_of_open_watches_leaves_the_calls_their_connections():
    async def story():
        opened = asyncio.Semaphore(0)

        async def handle(request):
            if "watch" not in request.query:
                return listing(1)
            opened.release()
            return await asyncio.Future()

        async with connected(handle) as kube:
            watches = [ListWatch(kube, Health(), SELECTION, print) for _ in range(120)]
            tasks = [asyncio.create_task(each.run()) for each in watches]
            for _ in tasks:
                await opened.acquire()
            assert await kube.list(PODS, "default") == []
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    asyncio.run(story())
