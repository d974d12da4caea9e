"""A pool of simulated Tritons on the sandbox, and adapters whose artifacts are in its store.

The API server, the store, the operator and the sidecars are real. Two stand-ins keep the rest off
the cores: Triton is a container that sleeps while this process answers at its address, and a Job
is a shell command that reports the digest in its source's address.
"""

import asyncio
import hashlib
import json
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from datetime import UTC, datetime

from aiohttp import web

from tests.e2e.processes import process_of
from tests.simulation.stand_ins.backends import REQUEST, SIGNATURE, WEIGHTS, tensor_answer, weights
from tests.simulation.stand_ins.triton import SimulatedTriton
from tests.simulation.stand_ins.triton_service import TritonService, grpc_server
from triton_lora.api.adapter import LoraAdapter, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.model import Json
from triton_lora.api.pool import TritonPool
from triton_lora.api.recipe import Fit, Target
from triton_lora.backends.registry import Defaults
from triton_lora.decide.adapter import decide_adapter
from triton_lora.decide.observation import AdapterObservation, JobView, PoolView
from triton_lora.identity.jobs import REQUEST_VARIABLE, JobResult
from triton_lora.identity.keys import artifact_key
from triton_lora.identity.manifests import Artifact, Bundle, BundleKind
from triton_lora.identity.names import READINESS_MODEL
from triton_lora.kube.client import PODS, Kind, Kube
from triton_lora.sandbox import workloads
from triton_lora.sandbox.session import Session, manifest
from triton_lora.store.model_store import ModelStore
from triton_lora.verification.probes import Probe, Probes

ADAPTERS = Kind.of(LoraAdapter)
NAMESPACE = "default"
REPLICAS, COPIES = 20, 2

_POOL, _STORE = "scale", "s3://models/scale"
_TARGET = Target(image=workloads.TRITON_IMAGE, gpu="L4")
_FIT = Fit(task="text-classification")
_JOB = (
    f"digest=`printenv {REQUEST_VARIABLE} | grep -o 'bytes/[0-9a-f]*' | cut -d/ -f2`; "
    """printf '{"digest": "sha256:%s", "resolved": "s3://adapters/bytes/%s", "fit": """
    f"""{json.dumps(_FIT.to_json())}}}' $digest $digest > "$0" """
)


class CountedService(TritonService):
    calls = 0

    async def answer(self, method, request):
        self.calls += 1
        return await super().answer(method, request)


def source_of(number: int) -> Json:
    return {"uri": f"s3://adapters/bytes/{_digest(number)}"}


def _digest(number: int) -> str:
    return hashlib.sha256(str(number).encode()).hexdigest()


def name_of(number: int) -> str:
    return f"adapter-{number}"


class Fleet:
    def __init__(self, session: Session, kube: Kube, stack: AsyncExitStack) -> None:
        self.size = 0
        self.services: dict[str, CountedService] = {}
        """By pod."""
        self.answers: dict[str, int] = {}
        """The number that each adapter should answer with."""
        self._session, self._kube, self._stack = session, kube, stack
        self._store = ModelStore(_STORE, session.state.s3)
        self._restarts = 0

    async def kubectl(self, *arguments: str) -> str:
        return await asyncio.to_thread(self._session.kubectl, *arguments)

    async def start(self) -> None:
        state = self._session.state
        await self.kubectl("delete", "tritonpool/triton", "deployment/triton")
        deployment = workloads.triton(state, _POOL, REPLICAS, _STORE, sidecar=True)
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        container["command"] = ["sleep", "infinity"]
        pool = workloads.pool(state, _POOL, _STORE, sidecar=True)
        pool["spec"] |= {"targets": {"gpu": _TARGET.gpu}, "memoryBudgets": [{"size": "20Gi"}]}
        job = {"name": "job", "command": ["sh", "-c", _JOB, "/dev/termination-log"]}
        build = {"podTemplate": {"spec": {"containers": [job]}}}
        base = manifest("BaseModel", "base", pool=_POOL, source=source_of(0), build=build)
        await asyncio.to_thread(self._store_source, "bases", 0)
        await asyncio.to_thread(self._session.kubectl.apply, deployment, pool, base)
        for pod in await self.running_pods():
            await self._serve(pod)
        await self.kubectl("wait", "basemodel/base", "--for=condition=Ready", "--timeout=120s")

    async def running_pods(self) -> list[Json]:
        running = {}
        async with asyncio.timeout(120), aclosing(self._kube.watch(PODS)) as events:
            async for event in events:
                pod = event["object"]
                if pod["metadata"]["labels"].get("app") == _POOL and any(
                    "running" in each["state"] and each["restartCount"] == self._restarts
                    for each in pod["status"].get("containerStatuses", [])
                ):
                    running[pod["metadata"]["name"]] = pod
                if len(running) == REPLICAS:
                    break
        return list(running.values())

    def _empty_triton(self, pod: Json) -> SimulatedTriton:
        repository = self._session.state.data / "pods" / pod["metadata"]["uid"] / "repository"

        def files_of(model: str) -> dict[str, bytes]:
            paths = ((name, repository / model / name) for name in ("config.pbtxt", f"1/{WEIGHTS}"))
            return {name: path.read_bytes() for name, path in paths if path.exists()}

        return SimulatedTriton(files_of)

    async def _serve(self, pod: Json) -> None:
        host, service = pod["status"]["podIP"], CountedService(self._empty_triton(pod))
        self.services[pod["metadata"]["name"]] = service
        await self._stack.enter_async_context(grpc_server(service, f"{host}:8001"))

        async def readiness(_: web.BaseRequest) -> web.Response:
            return web.Response(status=200 if READINESS_MODEL in service.triton.models else 400)

        runner = web.ServerRunner(web.Server(readiness, access_log=None))
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, host, 8000).start()

    async def restart_replicas(self) -> None:
        """All at once, so that each comes back empty and unready."""
        pods = await self.running_pods()
        self._restarts += 1
        for pod in pods:
            self.services[pod["metadata"]["name"]].triton = self._empty_triton(pod)
            process_of(self._session.state, pod).kill()
        await self.running_pods()

    async def grow(self, size: int) -> None:
        """Adds adapters whose status says that they were inspected. Stop the operator first."""
        base, pool = await self._read(BaseModel, "base"), await self._read(TritonPool, _POOL)
        turns = asyncio.Semaphore(8)

        async def add(number: int) -> None:
            spec = {"baseModel": "base", "source": source_of(number), "replicas": COPIES}
            async with turns:
                body = manifest("LoraAdapter", name_of(number), **spec)
                adapter = LoraAdapter.model_validate(
                    body := await self._kube.create(ADAPTERS, NAMESPACE, body)
                )
                body["status"] = (await self._prepare(adapter, number, base, pool)).to_json()
                await self._kube.replace_status(ADAPTERS, NAMESPACE, adapter.name, body)

        await asyncio.gather(*map(add, range(self.size + 1, size + 1)))
        self.size = size

    async def prepare_update(self, name: str, number: int) -> None:
        """Stores the artifact that the adapter will need for `source_of(number)`."""
        found = await self._kube.get(ADAPTERS, NAMESPACE, name)
        found["spec"]["source"] = source_of(number)
        base, pool = await self._read(BaseModel, "base"), await self._read(TritonPool, _POOL)
        await self._prepare(LoraAdapter.model_validate(found), number, base, pool)

    async def _read(self, kind, name: str):
        return kind.model_validate(await self._kube.get(Kind.of(kind), NAMESPACE, name))

    async def _prepare(self, adapter: LoraAdapter, number: int, base: BaseModel, pool: TritonPool):
        """Returns the status after the inspect Job."""
        seen = AdapterObservation(adapter, base, PoolView(pool), defaults=Defaults("onnxruntime"))
        (run,) = decide_adapter(seen, datetime.now(UTC)).jobs
        job = JobView(run.name, "", JobResult(digest=f"sha256:{_digest(number)}", fit=_FIT))
        status = decide_adapter(replace(seen, jobs={run.name: job}), datetime.now(UTC)).status
        await asyncio.to_thread(self._store_artifact, status.candidate, number)
        self.answers[adapter.name] = number
        return status

    def _store_source(self, kind: BundleKind, number: int) -> None:
        """Stores what the Job that stands in would have fetched."""
        upload = self._store.begin(kind, f"sha256:{_digest(number)}")
        files = {WEIGHTS: upload.add_bytes(f"files/{WEIGHTS}", weights(number))}
        upload.commit(Bundle(upload=upload.name, files=files))

    def _store_artifact(self, revision: Revision, number: int) -> None:
        self._store_source("adapters", number)
        upload = self._store.begin("artifacts", artifact_key(revision.recipe, _TARGET))
        # As many requests as the builder makes.
        probes = Probes(2 * [Probe(REQUEST, tensor_answer(0), tensor_answer(number))], {"y": 0.0})
        artifact = Artifact(
            upload=upload.name,
            files={WEIGHTS: upload.add_bytes(f"files/{WEIGHTS}", weights(number))},
            recipe=revision.recipe,
            target=_TARGET,
            signature=SIGNATURE,
            probes=upload.add_bytes("probes.safetensors", probes.to_bytes()),
            toolchain={},
        )
        upload.commit(artifact)

    def require_right_answers(self) -> None:
        """Asks the replicas themselves, whatever status says."""
        tritons = [service.triton for service in self.services.values()]
        for name, number in self.answers.items():
            holders = (each for each in tritons if name in each.models)
            given = [each.infer(name, REQUEST, counted=False)["y"].item() for each in holders]
            if given != COPIES * [number]:
                raise SystemExit(f"{name} should answer {number} on {COPIES} replicas: {given}")
