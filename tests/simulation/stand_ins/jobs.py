"""Kubernetes' Job controller, and the pods that it runs."""

import asyncio
import itertools
from contextvars import Context

from tests.simulation.stand_ins.api_server import name_of
from tests.simulation.stand_ins.builder import run_step
from tests.simulation.stand_ins.clock import in_thread, stamp, start
from tests.simulation.stand_ins.network import Process
from triton_lora.decide.state import failure_of
from triton_lora.errors import Refusal, TritonLoraError
from triton_lora.identity.jobs import REFUSED_EXIT_CODE, REQUEST_VARIABLE, JobRequest, JobResult
from triton_lora.identity.labels import JOB_UID_LABEL
from triton_lora.store.model_store import ModelStore
from triton_lora.store.s3 import Connection

_EVICTED = {"phase": "Failed", "conditions": [{"type": "DisruptionTarget", "status": "True"}]}


class JobController:
    def __init__(self, api, network):
        self.running = {}
        """The process of each Job's pod."""
        self.exit_seconds = 0.3
        """From a step's last write to the end of its process."""
        self.changed_sources = {}
        """By address, what a source holds now in place of what its name says."""
        self._api, self._network = api, network
        self._controllers = {}
        api.listeners.append(self._notice)

    def _notice(self, event, plural, job):
        if plural == "jobs" and event == "ADDED":
            self._controllers[name_of(job)] = start(self._control(job), Context())
        elif plural == "jobs" and event == "DELETED":
            self._controllers.pop(name_of(job)).cancel()

    async def _control(self, job):
        name, spec, failures = name_of(job), job["spec"], 0
        for number in itertools.count():
            await asyncio.sleep(0.8)
            code = await self._run_pod(job, f"{name}-{number}")
            failures += code is not None
            if code in (0, REFUSED_EXIT_CODE) or failures > spec["backoffLimit"]:
                break
            await asyncio.sleep(5 * 2**failures)
        await asyncio.sleep(1)
        end = {"type": "Failed" if code else "Complete", "status": "True"}
        end["lastTransitionTime"] = stamp()
        self._api.replace("jobs", name, "status", {"conditions": [end], "succeeded": int(not code)})
        await asyncio.sleep(spec["ttlSecondsAfterFinished"])
        self._api.delete("jobs", name)

    async def _run_pod(self, job, pod):
        """Returns the exit code, or None for an eviction."""
        template, uid = job["spec"]["template"], job["metadata"]["uid"]
        labels = template["metadata"]["labels"] | {JOB_UID_LABEL: uid}
        metadata = {"name": pod, "labels": labels, "ownerReferences": [{"uid": uid}]}
        body = {"metadata": metadata, "spec": template["spec"], "status": _state("running", {})}
        self._api.create("pods", body)
        process = self.running[pod] = Process(pod)
        try:
            work = process.run(self._work(template["spec"]["containers"][0], pod))
            await asyncio.wait([work])
        finally:
            del self.running[pod]
            process.kill()
        if work.cancelled():
            self._api.replace("pods", pod, "status", _EVICTED)
            return None
        code, result = work.result()
        exit = {"exitCode": code, "message": result.model_dump_json(by_alias=True)}
        self._api.replace("pods", pod, "status", _state("terminated", exit))
        return code

    async def _work(self, container, pod):
        text = next(e["value"] for e in container["env"] if e["name"] == REQUEST_VARIABLE)
        request = JobRequest.model_validate_json(text)
        await asyncio.sleep(0.2 + self._network.roll("job", pod))
        try:
            store = ModelStore(request.store.uri, Connection())
            result = await in_thread(run_step, request.step, store, self.changed_sources)
            await asyncio.sleep(self.exit_seconds)
            return 0, result
        except TritonLoraError as error:
            code = REFUSED_EXIT_CODE if isinstance(error, Refusal) else 1
            return code, JobResult(failure=failure_of(error))


def _state(name, details):
    return {"containerStatuses": [{"name": "job", "state": {name: details}}]}
