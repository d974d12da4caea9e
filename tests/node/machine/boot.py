"""Inside the enclosure: starts the cluster, runs a command on the node, and ends with it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.node.installation import Images, Installer
from tests.node.machine import borrowed, daemons, images, surroundings
from tests.node.machine.state import API_SERVICE_ADDRESS, NODE, NodeState
from triton_lora.errors import Outage, TritonLoraError
from triton_lora.sandbox import control_plane
from triton_lora.sandbox.pki import create_pki
from triton_lora.sandbox.processes import log_tail

_BUILD_SECONDS = 1200


class Node(Installer):
    def __init__(self, state):
        names = (images.OPERATOR, images.JOBS, images.SERVERS, images.SERVERS)
        tagged = (f"{name}:{images.TAG}" for name in names)
        super().__init__(state, Images(*tagged, *borrowed.for_servers(state.toolchain)))
        self._daemons = {}

    def start(self):
        self._start_kubernetes()
        self.start_store()
        self._import(images.OPERATOR)
        self.install_charts()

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

    def _check_cluster(self):
        for log, daemon in self._daemons.items():
            if daemon.poll() is not None:
                raise Outage("NodeFailed", f"{log.stem} has ended:\n{log_tail(log)}")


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
