"""A program that puts the controller's parts together with the first release's arguments."""

import asyncio

from tests.simulation.outcome import endure
from tests.simulation.stories import serve
from triton_lora.controller.jobs import Jobs
from triton_lora.controller.pools import Pools
from triton_lora.controller.queue import WorkQueue
from triton_lora.controller.reconcile_adapter import AdapterReconciler
from triton_lora.controller.reconcile_base import BaseReconciler
from triton_lora.controller.reconcile_pool import PoolReconciler
from triton_lora.controller.scope import ScopedKube
from triton_lora.controller.services import Services
from triton_lora.controller.slots import Slots
from triton_lora.controller.status import StatusWriter
from triton_lora.controller.watches import watch
from triton_lora.controller.work import Work


def test_it_sees_an_edit_at_once_and_rolls_it_out(monkeypatch):
    async def operate(work, kube):
        async def connect():
            return kube

        monkeypatch.setattr(ScopedKube, "connect", connect)
        monkeypatch.setattr(kube, "close", connect)
        settings, queue, writer = work._settings, WorkQueue(), StatusWriter(kube)
        pools = Pools(kube, queue, writer)
        jobs, slots, services = Jobs(kube, settings, writer), Slots(kube, queue), Services(kube)
        reconcilers = {
            "TritonPool": PoolReconciler(kube, pools, writer, settings.defaults),
            "BaseModel": BaseReconciler(kube, pools, jobs, writer),
            "LoraAdapter": AdapterReconciler(
                kube, queue, pools, jobs, slots, services, writer, settings.defaults
            ),
        }
        await asyncio.gather(
            queue.run(lambda key: reconcilers[key.kind](key)), watch(queue, pools, slots, services)
        )

    async def story(world):
        await serve(world)
        world.apply("support", source=2)
        await world.until(lambda: world.status("support")["observedGeneration"] == 2, limit=5)

    monkeypatch.setattr(Work, "_operate", operate)
    endure(story)
