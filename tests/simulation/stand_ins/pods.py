"""Triton's pods: the server, the sidecar's local repository, and what the kubelet reports."""

import asyncio
import base64
from contextvars import Context

from tests.simulation.stand_ins.clock import seconds, start
from tests.simulation.stand_ins.network import Process
from tests.simulation.stand_ins.sidecar import SimulatedSidecar
from tests.simulation.stand_ins.store import PREFIX, URI
from tests.simulation.stand_ins.triton import SimulatedTriton
from tests.simulation.stand_ins.triton_service import TritonService
from triton_lora.errors import Outage, StoreError
from triton_lora.identity import layout
from triton_lora.identity.manifests import Artifact
from triton_lora.identity.names import READINESS_MODEL
from triton_lora.record.format import FALLBACK_CONFIG_MAP, fallback_key

_PROBE_SECONDS = 1
_PRE_STOP_SECONDS = 20
_MOUNT_SECONDS = 60


class Pod:
    def __init__(self, number, world):
        self.name, self.ip = f"triton-{number}", f"10.0.0.{number + 1}"
        self.process = self.service = None
        """Of its Triton, while that runs."""
        self.is_ready = self.is_terminating = False
        self.folders = {}
        """The local repository, where the pool has sidecars."""
        self._world = world
        self._restarts, self._created_at = 0, seconds()
        container = {"name": "triton", "image": "tritonserver:1"}
        metadata = {"name": self.name, "labels": {"app": "triton"}, "finalizers": ["kubelet"]}
        self.node = f"node-{number}"
        spec = {"nodeName": self.node, "containers": [container]}
        self.uid = world.api.create("pods", {"metadata": metadata, "spec": spec})["metadata"]["uid"]
        self.sidecar = SimulatedSidecar(self, world.network) if world.has_sidecars else None
        self._start()

    @property
    def triton(self):
        return self.service and self.service.triton

    def crash(self):
        if self.service:
            self._stop()
            start(self._restart(), Context())

    def delete(self):
        self.is_terminating = True
        self._world.api.delete("pods", self.name)
        start(self._terminate(), Context())

    async def pull(self, model, order):
        if model in self.folders:
            return
        network, data = self._world.network, self._world.bucket.data
        await asyncio.sleep(network.roll("pull", self.name, model))
        files = {f"1/{name}": text.encode() for name, text in order.texts.items()}
        if order.artifact:
            if network.has("store down"):
                raise StoreError("StoreUnreachable", "The sidecar cannot reach the store.")
            manifest = data.get(PREFIX + layout.manifest_key("artifacts", order.artifact))
            artifact = manifest and Artifact.from_bytes(manifest, model)
            if not artifact or artifact.upload != order.upload:
                raise Outage("ArtifactMissing", f"The artifact of {model} is missing.")
            files |= {f"1/{name}": data[PREFIX + e.key] for name, e in artifact.files.items()}
        self.folders[model] = files | {"config.pbtxt": order.config.encode()}

    def mounted_record(self):
        """The kubelet reads a ConfigMap when the pod starts, and follows it with a delay."""
        time = max(self._created_at, seconds() - _MOUNT_SECONDS)
        found = self._world.api.as_of(time, "configmaps", FALLBACK_CONFIG_MAP) or {}
        return base64.b64decode(found.get("binaryData", {}).get(fallback_key(URI, None), ""))

    def keep_only(self, models):
        self.folders = {name: files for name, files in self.folders.items() if name in models}
        self._changed()

    def _start(self):
        has_sidecar, bucket = self._world.has_sidecars, self._world.bucket
        repository = (lambda name: self.folders.get(name)) if has_sidecar else bucket.folder
        self.process, self.started_at = Process(self.name), seconds()
        self.service = TritonService(SimulatedTriton(repository, self._changed), self._load_seconds)
        self._report()

    def _stop(self):
        self.process.kill()
        self.process = self.service = None
        self._changed()

    async def _restart(self):
        # It is back before the kubelet's word has got round, or long after.
        await asyncio.sleep(1 + 9 * self._world.network.roll("restart", self.name) ** 2)
        if not self.is_terminating:
            self._restarts += 1
            self._start()

    async def _terminate(self):
        await asyncio.sleep(_PRE_STOP_SECONDS)
        if self.service:
            self._stop()
        if self.sidecar:
            self.sidecar.process.kill()
        self._world.pods.remove(self)
        self._world.api.patch("pods", self.name, {"metadata": {"finalizers": None}})

    def _load_seconds(self, name, is_inline):
        network = self._world.network
        share = network.roll("load", self.name, name)
        if network.has("loads stuck") and name != READINESS_MODEL:
            return 90 * share
        return 0.05 * share if is_inline else 0.5 + 3 * share

    def _changed(self):
        self._world.invariants.replica_changed(self)
        asyncio.get_running_loop().call_later(_PROBE_SECONDS, self._report, context=Context())

    def _report(self):
        if self._world.api.get("pods", self.name) is None:
            return
        self.is_ready = bool(self.triton) and READINESS_MODEL in self.triton.models
        state = {"running" if self.service else "waiting": {}}
        status = {
            "podIP": self.ip,
            "conditions": [{"type": "Ready", "status": str(self.is_ready)}],
            "containerStatuses": [
                {"name": "triton", "restartCount": self._restarts, "state": state}
            ],
        }
        self._world.api.replace("pods", self.name, "status", status)
