"""Inside the enclosure: starts the cluster, runs a command on the node, and ends with it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.node.machine import borrowed, daemons, images, surroundings, workloads
from tests.node.machine.state import API_SERVICE_ADDRESS, NODE, NodeState
from triton_lora.clients.model_store import ModelStore
from triton_lora.clients.store import Bucket
from triton_lora.errors import Outage, TritonLoraError
from triton_lora.sandbox import control_plane
from triton_lora.sandbox.kubectl import Kubectl
from triton_lora.sandbox.pki import create_pki
from triton_lora.sandbox.processes import log_tail
from triton_lora.sandbox.workloads import BUCKETS, STORE_URI, pool

_STAGE_SECONDS = 180
_BUILD_SECONDS = 1200


class Node:
    def __init__(self, state):
        self._state = state
        self._kubectl = Kubectl(state)
        self._daemons = {}
        self._began = time.monotonic()

    def start(self):
        self._start_kubernetes()
        self._start_store()
        self._kubectl.apply(*workloads.triton(self._state))
        self._install_chart()
        self._kubectl.apply(pool(self._state))
        ready = f"--for=jsonpath={{.status.readyReplicas}}={workloads.REPLICAS}"
        self._wait("Triton's replicas", "deployment/triton", ready)
        self._wait("The pool", "tritonpool/triton", "--for=condition=Ready")

    def describe(self):
        """The API server's last word, for whoever reads the logs of a failed run."""
        with (self._state.logs / "objects.txt").open("w") as log:
            for kinds in ("pods,events,endpointslices", "triton-lora"):
                output = "--output=yaml" if kinds == "triton-lora" else "--output=wide"
                command = ["kubectl", "get", kinds, "-A", output, "--request-timeout=10s"]
                subprocess.run(command, stdout=log, stderr=log)

    def _start_kubernetes(self):
        state, kubectl = self._state, self._kubectl
        create_pki(state, daemons.USERS, [API_SERVICE_ADDRESS])
        self._keep(control_plane.etcd(state), daemons.api_server(state), daemons.containerd(state))
        self._until("The API server", lambda: kubectl("get", "--raw=/readyz"))
        self._keep(daemons.controller_manager(state), control_plane.scheduler(state))
        # Before the kubelet, or containerd would try to pull the first pod's pause image.
        self._import(images.PAUSE, images.SERVERS, images.JOBS)
        self._keep(daemons.kubelet(state), daemons.proxy(state), daemons.dns(state))
        self._wait("The node", f"node/{NODE}", "--for=condition=Ready")

    def _start_store(self):
        state = self._state
        self._kubectl.apply(*workloads.minio(state))
        self._wait("MinIO", "deployment/minio", "--for=condition=Available")
        for bucket in BUCKETS:
            self._until(f"The bucket {bucket}", Bucket(bucket, state.s3).create)
        ModelStore(STORE_URI, state.s3).check()

    def _install_chart(self):
        self._import(images.OPERATOR)
        self._kubectl.apply(workloads.chart_namespace())
        self._kubectl(
            *("install", "triton-lora-operator", str(workloads.CHART), "--values=-"),
            f"--namespace={workloads.CHART_NAMESPACE}",
            text=json.dumps(workloads.CHART_VALUES),
            program="helm",
        )
        self._wait("The CRDs", "crd", "--all", "--for=condition=Established")

    def _import(self, *names):
        for name in names:
            archive = images.archive_of(self._state, name)
            self._until(f"The image {name}", archive.stat, _BUILD_SECONDS)
            command = ["ctr", f"--address={daemons.CONTAINERD_SOCKET}", "--namespace=k8s.io"]
            subprocess.run(
                [*command, "images", "import", archive], check=True, stdout=subprocess.DEVNULL
            )
            archive.unlink()

    def _keep(self, *commands):
        for command in commands:
            log = self._state.logs / f"{Path(command[0]).name}.log"
            with log.open("w") as output:
                self._daemons[log] = subprocess.Popen(command, stdout=output, stderr=output)

    def _wait(self, what, *goal):
        self._until(what, lambda: self._kubectl("wait", *goal, "--timeout=5s"))

    def _until(self, what, attempt, seconds=_STAGE_SECONDS):
        deadline = time.monotonic() + seconds
        while True:
            for log, daemon in self._daemons.items():
                if daemon.poll() is not None:
                    raise Outage("NodeFailed", f"{log.stem} has ended:\n{log_tail(log)}")
            try:
                attempt()
                print(f"{time.monotonic() - self._began:4.0f} s  {what}", flush=True)
                return
            except (Outage, FileNotFoundError) as error:
                if time.monotonic() > deadline:
                    raise Outage("NodeFailed", f"{what} did not come up: {error}") from error
            time.sleep(0.3)


def main(state, command):
    surroundings.prepare(state)
    os.environ.update(state.environment())
    os.environ["E2E_JOB_TEMPLATE"] = json.dumps(borrowed.for_jobs())
    node = Node(state)
    try:
        node.start()
        return subprocess.run(command).returncode
    except TritonLoraError as error:
        return f"The node did not start: {error}"
    finally:
        node.describe()


if __name__ == "__main__":
    sys.exit(main(NodeState.load(Path(sys.argv[1])), sys.argv[2:]))
