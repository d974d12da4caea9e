"""Wires the operator together and runs it."""

import asyncio
import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.crds import KINDS
from triton_lora.api.pool import TritonPool
from triton_lora.clients.kube import Gone, Kind, Kube
from triton_lora.controller.jobs import Jobs
from triton_lora.controller.pools import Pools
from triton_lora.controller.queue import Reconcile, WorkQueue
from triton_lora.controller.reconcile_adapter import AdapterReconciler
from triton_lora.controller.reconcile_base import BaseReconciler
from triton_lora.controller.reconcile_pool import PoolReconciler
from triton_lora.controller.services import Services
from triton_lora.controller.settings import Settings
from triton_lora.controller.slots import Slots
from triton_lora.controller.status import StatusWriter
from triton_lora.controller.watches import watch

log = logging.getLogger(__name__)

# Store calls wait in threads, and Python's default of cores + 4 would let a few copies block all.
_THREADS = 64


def run_operator(settings: Settings) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("triton_lora").setLevel(logging.INFO)
    # Without it kopf looks the user up, and crashes where the pod's uid has no name.
    os.environ.setdefault("POD_ID", socket.gethostname())
    asyncio.run(_run(settings))


async def _run(settings: Settings) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    kube, queue = await Kube.connect(), WorkQueue()
    writer = StatusWriter(kube)
    pools = Pools(kube, queue, writer)
    jobs, slots, services = Jobs(kube, settings, writer), Slots(kube, queue), Services(kube)
    reconcilers: dict[str, Reconcile] = {
        TritonPool.kind: PoolReconciler(kube, pools, writer, settings.defaults),
        BaseModel.kind: BaseReconciler(kube, pools, jobs, writer),
        LoraAdapter.kind: AdapterReconciler(
            kube, queue, pools, jobs, slots, services, writer, settings.defaults
        ),
    }
    try:
        await _await_crds(kube)
        async with asyncio.TaskGroup() as tasks:
            workers = tasks.create_task(queue.run(lambda key: reconcilers[key.kind](key)))
            await watch(queue, pools, slots, services)
            workers.cancel()
    finally:
        await kube.close()


async def _await_crds(kube: Kube) -> None:
    """kopf looks for them once, and would never watch one that came later."""
    for kind in KINDS:
        while True:
            try:
                await kube.call("GET", Kind.of(kind).path(None), query={"limit": "1"})
                break
            except Gone:
                log.warning("Waiting for the CRD of %s to be installed.", kind.kind)
                await asyncio.sleep(5)
