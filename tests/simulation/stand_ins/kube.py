"""The operator's client of the simulated API server: its calls and its watches."""

import asyncio
import re
from contextlib import asynccontextmanager
from urllib.parse import unquote

from tests.simulation.stand_ins.api_server import as_sent, copied, matches, name_of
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
            if "fieldManager" in query:
                # A server-side apply, by the one manager that a simulated ConfigMap has.
                if not self.api.get(plural, name):
                    return self.api.create(plural, body)
                return self.api.replace(plural, name, "binaryData", body["binaryData"])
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
        labels, fields = query.get("labelSelector", ""), query.get("fieldSelector", "")
        found = [each for each in self.api.list(plural) if _is_selected(each, labels, fields)]
        return {"items": found, "metadata": {"resourceVersion": str(self.api.version)}}

    @asynccontextmanager
    async def changes(self, selection, version, timeout):
        """It stays open until it breaks. Its events are then lost, and it has to list anew."""
        plural, events = selection.kind.plural, asyncio.Queue()

        def listen(type, changed, body):
            if changed != plural:
                return
            before = self.api.before(body)
            was, is_now = (
                each and _is_selected(each, selection.labels, selection.fields)
                for each in (before, type != "DELETED" and body)
            )
            if is_now:
                events.put_nowait((seconds(), "MODIFIED" if was else "ADDED", body))
            elif was:
                # As for a deletion, an object that leaves the selection is sent as it last matched.
                stamp = {"resourceVersion": body["metadata"]["resourceVersion"]}
                last = before | {"metadata": before["metadata"] | stamp}
                events.put_nowait((seconds(), "DELETED", last))

        for each in self.api.events_after(version):
            listen(*each)
        self.api.listeners.append(listen)
        try:
            yield self._deliver(plural, events)
        finally:
            self.api.listeners.remove(listen)

    async def _deliver(self, plural, events):
        network = self.network

        def is_broken():
            return network.has("events dropped") or network.has("api down")

        while True:
            sent, type, body = await events.get()
            if is_broken():
                break
            lag = network.roll("lag", plural) * (5 if network.has("events late") else 0.01)
            await asyncio.sleep(sent + lag - seconds())
            self.api.delivered[plural, name_of(body)] += 1
            yield {"type": type, "object": copied(body)}
            if network.has("events repeated"):
                await asyncio.sleep(network.roll("repeat", plural) * 0.1)
                yield {"type": type, "object": copied(body)}
        while is_broken():
            await asyncio.sleep(1)
        raise ApiError(410, "too old resource version")


def _is_selected(found, labels, fields):
    if fields.startswith("metadata.name="):
        return fields == f"metadata.name={name_of(found)}" and matches(found, labels)
    assert fields in ("", "status.successful=0"), f"the field selector {fields} is not simulated"
    return matches(found, labels) and not (fields and found.get("status", {}).get("succeeded"))
