"""The operator's two ways to the simulated API server: its client's calls, and kopf's watches."""

import asyncio
import re
from urllib.parse import unquote

from tests.simulation.stand_ins.api_server import as_sent, copied, matches
from tests.simulation.stand_ins.clock import seconds
from tests.simulation.stand_ins.network import Unreachable
from triton_lora.api.crds import KINDS
from triton_lora.controller.runtime.scope import ScopedKube
from triton_lora.kube.client import ApiError, Gone

_PATH = re.compile(
    r"/(?:api|apis/[^/]+)/[^/]+(?:/namespaces/default(?=/))?/([^/]+)(?:/([^/]+))?(/status)?"
)
_OURS = {kind.plural for kind in KINDS}
_STALEST_SECONDS = 5


class SimulatedKube(ScopedKube):
    def __init__(self, api, network):
        super().__init__(None)
        self.api, self.network = api, network

    async def call(self, method, path, body=None, query=None, content_type=None):
        plural, name, status = _PATH.fullmatch(unquote(path)).groups()
        if plural == "events":
            self.network.note(f"  event {body['reason']}: {body['message']}")
            return body
        body, query = as_sent(body), query or {}

        def perform():
            if method == "GET":
                return self._get(plural, name) if name else self._list(plural, query)
            if method == "POST":
                return self.api.create(plural, body)
            if method == "PATCH":
                return self.api.patch(plural, name, body)
            if method == "DELETE":
                return self.api.delete(plural, name, body.get("preconditions"))
            assert status, f"the operator replaces {path}"
            return self.api.replace(plural, name, "status", body["status"], body["metadata"])

        subject = name or (body or {}).get("metadata", {}).get("name") or query.get("labelSelector")
        try:
            what = f"{method} {plural} {subject or ''}"
            return copied(await self.network.call("api", what, perform, method != "GET"))
        except Unreachable:
            raise ApiError(0, f"The API server did not answer {method} {path}.") from None

    def _get(self, plural, name):
        found = self.api.get(plural, name)
        if self.network.has("api stale") and plural in _OURS:
            age = _STALEST_SECONDS * self.network.roll("age", plural, name) ** 2
            found = self.api.as_of(seconds() - age, plural, name)
        if found is None:
            raise Gone(404, f"{plural} {name} not found")
        return found

    def _list(self, plural, query):
        found = self.api.list(plural, query.get("labelSelector", ""))
        if fields := query.get("fieldSelector"):
            assert fields == "status.successful=0", f"the field selector {fields} is not simulated"
            found = [each for each in found if not each.get("status", {}).get("succeeded")]
        return {"items": found, "metadata": {"resourceVersion": str(self.api.version)}}

    async def run_kopf(self, registry, settings, **_):
        selectors = {
            selector.any_name or selector.plural: labels
            for selector, labels in settings.watching.label_selectors.items()
        }
        async with asyncio.TaskGroup() as watches:
            for handler in registry._watching.get_all_handlers():
                plural = handler.selector.any_name or handler.selector.plural
                watches.create_task(self._watch(plural, selectors.get(plural, ""), handler.fn))

    async def _watch(self, plural, labels, handle):
        """One that breaks loses its events. It then lists anew, which tells of no deletion."""
        network, events = self.network, asyncio.Queue()

        def listen(type, changed, body):
            if changed == plural and matches(body, labels):
                events.put_nowait((seconds(), {"type": type, "object": body}))

        def is_broken():
            return network.has("events dropped") or network.has("api down")

        self.api.listeners.append(listen)
        try:
            while True:
                while is_broken():
                    await asyncio.sleep(1)
                events = asyncio.Queue()
                for each in self.api.list(plural, labels):
                    listen(None, plural, each)
                while True:
                    sent, event = await events.get()
                    if is_broken():
                        break
                    lag = network.roll("lag", plural) * (5 if network.has("events late") else 0.01)
                    await asyncio.sleep(sent + lag - seconds())
                    await handle(event=copied(event))
                    if network.has("events repeated"):
                        await asyncio.sleep(network.roll("repeat", plural) * 0.1)
                        await handle(event=copied(event))
        finally:
            self.api.listeners.remove(listen)
