"""The real sidecar's filling, on a volume in memory and with calls in place of its HTTP server."""

import asyncio
from contextvars import Context

from tests.simulation.stand_ins.clock import start
from tests.simulation.stand_ins.network import Process, Unreachable
from tests.simulation.stand_ins.store import URI
from triton_lora.sidecar import protocol
from triton_lora.sidecar.filling.filler import Filler
from triton_lora.sidecar.filling.surroundings import Surroundings
from triton_lora.store.model_store import ModelStore
from triton_lora.triton.access import TritonAccess

TOKEN = b"0" * 32


class SimulatedSidecar:
    def __init__(self, pod, network):
        self._pod, self._network = pod, network
        self._notes = {}
        self._start()

    async def answer(self, path, message, answer):
        if not self.process.alive:
            raise Unreachable
        work = self.process.run(self._answer(path, message))
        await asyncio.wait([work])
        if work.cancelled():
            raise Unreachable
        return answer(**work.result())

    async def _answer(self, path, message):
        if path == protocol.DESCRIBE:
            return {"repository": await self.repository(), "store": URI}
        if path == protocol.PULL:
            await self.pull(message.model, message.order)
            self._filler.folders_changed()
            return {"whole": True}
        if path == protocol.RECORD:
            return {"version": await self._filler.update_record(message)}
        if path == protocol.TAKE_OVER:
            is_over = await self._filler.hand_over(message.at_once, protocol.PATIENCE_SECONDS)
            return {"filling": not is_over}
        await self.keep_only(message.models)
        return {}

    def _start(self):
        pod = self._pod
        surroundings = Surroundings(
            *(pod.uid, pod.node, pod.ip, URI),
            store=lambda: ModelStore(URI, None),
            fallback=pod.mounted_record,
            token=lambda: TOKEN,
            access=lambda _: TritonAccess(),
            folders=self,
            notes=self,
        )
        self.process, self._filler = Process(f"sidecar of {pod.name}"), Filler(surroundings)
        self.process.run(self._filler.run())
        start(self._restart_after(self.process), Context())

    async def _restart_after(self, process):
        while process.alive:
            await asyncio.sleep(1)
        await process.reap()
        await asyncio.sleep(5 * self._network.roll("restart", process.name))
        if not self._pod.is_terminating:
            self._start()

    async def repository(self):
        return "/models"

    async def pull(self, model, folder):
        await self._pod.pull(model, folder)

    async def keep_only(self, models):
        self._pod.keep_only(models)
        self._notes = {key: e for key, e in self._notes.items() if key[1] in (None, *models)}

    def models(self):
        return list(self._pod.folders)

    def read_note(self, name, model=None):
        return self._notes.get((name, model))

    def has_note(self, name, model=None):
        return (name, model) in self._notes

    def write_note(self, name, data, model=None):
        self._notes[name, model] = data

    def drop_note(self, name):
        self._notes.pop((name, None), None)
