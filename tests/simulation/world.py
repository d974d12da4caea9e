"""The real operator in a simulated cluster, and what users and faults can do to that."""

import asyncio
import base64
import logging
import random
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest

from tests.simulation.desired import DesiredAdapter, DesiredBase
from tests.simulation.invariants import Invariants, Violation
from tests.simulation.stand_ins.api_server import ApiServer
from tests.simulation.stand_ins.channels import SimulatedChannel, call_sidecar
from tests.simulation.stand_ins.clock import VirtualLoop, seconds, start, use_virtual_time
from tests.simulation.stand_ins.jobs import JobController
from tests.simulation.stand_ins.kube import SimulatedKube
from tests.simulation.stand_ins.network import Network, Process, owned_task
from tests.simulation.stand_ins.pods import Pod
from tests.simulation.stand_ins.sidecar import TOKEN
from tests.simulation.stand_ins.store import URI, SimulatedBucket
from triton_lora.api.commands import annotation_of
from triton_lora.controller.manager import Manager
from triton_lora.controller.runtime import queue
from triton_lora.controller.runtime.health import Health
from triton_lora.controller.settings import Settings
from triton_lora.sidecar.client import Sidecar

GRACE_SECONDS = 20
_SETTINGS = Settings(builder_image="builder", tensorrt_image="tensorrt")


class World:
    def __init__(self, seed, pods, room, is_llm, sidecars):
        self.base, self.desired = DesiredBase(is_llm=is_llm), {}
        self.names = set()
        """Of every adapter that was ever applied."""
        self.fallbacks = {}
        """What may serve if the spec cannot: the last one that was Ready, or a valid one since."""
        self.has_sidecars, self.room = is_llm or sidecars, room
        self.network, self.api = Network(seed), ApiServer()
        self.bucket = SimulatedBucket(self.network)
        self.jobs = JobController(self.api, self.network)
        self.invariants = Invariants(self)
        self.operator = Process("operator")
        self.pods, self._pods_made, self._first_pods = [], 0, pods
        self.failure = asyncio.get_running_loop().create_future()

    def apply(self, name, **changes):
        """Does nothing while the adapter is being deleted."""
        found = self.api.get("loraadapters", name)
        if found and name not in self.desired:
            return
        new = DesiredAdapter(is_runtime=self.base.is_llm)
        desired = self.desired[name] = replace(self.desired.get(name, new), **changes)
        self.network.note(f"* apply {name}: {desired}")
        self.names.add(name)
        self.fallbacks.setdefault(name, [None]).append((self.base, desired))
        if found:
            self.api.replace("loraadapters", name, "spec", desired.spec())
        else:
            self.api.create("loraadapters", {"metadata": {"name": name}, "spec": desired.spec()})

    def apply_base(self, **changes):
        self.base = replace(self.base, **changes)
        self.network.note(f"* apply {self.base}")
        self.invariants.excuse("base")
        for name, desired in self.desired.items():
            self.fallbacks[name].append((self.base, desired))
        self.api.replace("basemodels", "base", "spec", self.base.spec())

    def delete(self, name):
        if self.desired.pop(name, None):
            self.network.note(f"* delete {name}")
            del self.fallbacks[name]
            self.api.delete("loraadapters", name)

    def command(self, name, command):
        if name in self.desired and (target := self.status(name).get("target")):
            self.network.note(f"* {command} {name}")
            annotations = {annotation_of(command): f"{target}/{self.api.version}"}
            self.api.patch("loraadapters", name, {"metadata": {"annotations": annotations}})

    def status(self, name):
        return self.api.get("loraadapters", name).get("status", {})

    def has_served(self, name):
        self.fallbacks[name] = [(self.base, self.desired[name])]

    @property
    def live_pods(self):
        return [each for each in self.pods if not each.is_terminating]

    def add_pod(self):
        self.pods.append(Pod(self._pods_made, self))
        self._pods_made += 1

    def replace_pod(self, pod):
        with self._meddling(pod, "delete"):
            pod.delete()
        self.add_pod()

    def evacuate(self, pod, value="true"):
        with self._meddling(pod, f"evacuate={value}"):
            annotations = {"triton-lora.dev/evacuate": value}
            self.api.patch("pods", pod.name, {"metadata": {"annotations": annotations}})

    def crash_triton(self, pod):
        with self._meddling(pod, "crash"):
            pod.crash()

    def unload(self, pod, model):
        with self._meddling(pod, f"unload {model} from"):
            pod.triton.unload(model)

    def freeze(self, pod, duration):
        """To the operator only: its clients are still answered."""
        with self._meddling(pod, f"for {duration} s, freeze"):
            self.network.begin(f"{pod.ip} frozen", duration)

    def begin(self, spell, duration):
        self.network.note(f"* {spell} for {duration} s")
        self.network.begin(spell, duration)

    def crash_operator(self):
        self.network.note("* crash the operator")
        self.operator.kill()

    def stop_operator(self, duration):
        self.begin("operator stopped", duration)
        self.operator.kill()

    def crash_sidecar(self, pod):
        if pod.sidecar:
            self.network.note(f"* crash the sidecar of {pod.name}")
            pod.sidecar.process.kill()

    def evict_jobs(self):
        for pod, process in self.jobs.running.items():
            self.network.note(f"* evict {pod}")
            process.kill()

    def fail(self, error):
        if not self.failure.done():
            self.network.note(f"FAILED {error}")
            self.failure.set_result(error)

    async def until(self, condition, limit=120):
        deadline = seconds() + limit
        while not condition():
            assert seconds() < deadline, "the story does not get that far"
            await asyncio.sleep(0.1)

    @contextmanager
    def _meddling(self, pod, verb):
        self.network.note(f"* {verb} {pod.name}")
        self.invariants.excuse(pod.name)
        self.invariants.is_meddling = True
        yield
        self.invariants.is_meddling = False

    def install(self, patch):
        use_virtual_time(patch)
        self.bucket.install(patch)
        patch.setattr("grpc.aio.insecure_channel", partial(SimulatedChannel, self))
        patch.setattr(Sidecar, "_call", lambda *arguments: call_sidecar(self, *arguments))
        patch.setattr(queue, "random", random.Random(self.network.roll("jitter")))
        log = logging.getLogger("triton_lora")
        patch.setattr(log, "propagate", False)
        patch.setattr(log, "handlers", [_Errors(self)])

        self.api.create("namespaces", {"metadata": {"name": "kube-system"}})
        token = {"token": base64.b64encode(TOKEN).decode()}
        self.api.create("secrets", {"metadata": {"name": "sidecar"}, "data": token})
        self.api.create("tritonpools", {"metadata": {"name": "triton"}, "spec": self._pool_spec()})
        self.api.create("basemodels", {"metadata": {"name": "base"}, "spec": self.base.spec()})
        for _ in range(self._first_pods):
            self.add_pod()

    def _pool_spec(self):
        return {
            "selector": {"matchLabels": {"app": "triton"}},
            "allowedSources": [{"prefix": "hf://"}, {"prefix": "s3://"}],
            "store": {"uri": URI},
            "cleanup": {"gracePeriod": f"{GRACE_SECONDS}s"},
            "sidecar": {"secretRef": {"name": "sidecar"}} if self.has_sidecars else None,
            "memoryBudgets": [{"size": f"{self.room}Gi"}] if self.room else [],
        }

    async def keep_operator_running(self):
        while True:
            kube = SimulatedKube(self.api, self.network)
            work = self.operator.run(Manager(_SETTINGS, Health())._operate(kube))
            work.add_done_callback(self._operator_ended)
            while self.operator.alive:
                await asyncio.sleep(0.5)
                self.invariants.tick()
            await self.operator.reap()
            await asyncio.sleep(0.5 + 15 * self.network.roll("takeover") ** 4)
            while self.network.has("operator stopped"):
                await asyncio.sleep(0.5)
                self.invariants.tick()
            self.invariants.tick()
            self.network.note("* the operator starts")
            self.operator = Process("operator")

    def _operator_ended(self, work):
        if self.operator.alive:
            self.fail(Violation("error", f"the operator ended: {work}"))


class _Errors(logging.Handler):
    """No fault that is injected here is a reason for a stack trace."""

    def __init__(self, world):
        super().__init__(logging.WARNING)
        self._world = world

    def emit(self, record):
        if record.levelno >= logging.ERROR and self._world.operator.alive:
            self._world.fail(Violation("error", self.format(record)))
        elif not hasattr(record, "reason"):
            self._world.network.note(f"  log {record.getMessage()}")


def simulate(story, seed=0, pods=3, room=None, is_llm=False, sidecars=False):
    """Returns what `story(world)` does. `room` is how many revisions fit on a pod."""

    async def run(patch):
        world = World(seed, pods, room, is_llm, sidecars)
        world.install(patch)
        parts = [start(story(world)), start(world.keep_operator_running()), world.failure]
        try:
            await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
            if world.failure.done():
                raise world.failure.result()
            return next(each for each in parts if each.done()).result()
        except Exception:
            print("\n".join(world.network.trace))
            raise
        finally:
            world.operator.kill()
            for pod in (each for each in world.pods if each.sidecar):
                pod.sidecar.process.kill()
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.sleep(0)

    with pytest.MonkeyPatch.context() as patch, asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.get_loop().set_task_factory(owned_task)
        return runner.run(run(patch))
