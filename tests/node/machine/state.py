"""A node's folder and addresses. Its network is its own, so they can be fixed."""

import secrets
from pathlib import Path

from tests.node.machine.programs import Programs
from triton_lora.sandbox.state import SandboxState

NODE = "node"
SERVICE_RANGE = "10.96.0.0/24"
API_SERVICE_ADDRESS = "10.96.0.1"


class NodeState(SandboxState):
    programs: Programs
    log_folder: Path

    @classmethod
    def new(cls, folder, toolchain, programs, logs):
        return cls(
            folder=folder,
            toolchain=toolchain,
            programs=programs,
            log_folder=logs,
            network="10.244.0",
            ports={"api": 6443, "etcd": 2379, "etcd-peer": 2380, "s3": 9000},
            s3_secret=secrets.token_hex(16),
        )

    @property
    def logs(self):
        return self.log_folder

    @property
    def pod_range(self):
        return f"{self.network}.0/24"

    def url(self, server):
        if server == "s3":
            return f"http://minio.default.svc.cluster.local:{self.ports['s3']}"
        return super().url(server)
