"""Puts what the suite expects into an empty cluster: a store, and the two charts."""

import json
import secrets
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

from triton_lora.errors import Outage
from triton_lora.sandbox import workloads
from triton_lora.sandbox.kubectl import Kubectl
from triton_lora.sandbox.state import REGION, SandboxState
from triton_lora.store.s3 import Bucket

ROOT = Path(__file__).parents[2]
LOGS = ROOT / ".e2e"
OPERATOR_CHART = ROOT / "charts" / "triton-lora-operator"
OPERATOR_NAMESPACE = "triton-lora"
OPERATOR_RELEASE = "triton-lora-operator"
PODS = 3
_S3_PORT = 9000
# Twice the chart's: the load on another pod has to fit into it, on a busy machine too.
_PRE_STOP_SECONDS = 20
_STAGE_SECONDS = 180


class ClusterState(SandboxState):
    """For a process inside the cluster's network, where addresses can be fixed."""

    log_folder: Path = LOGS

    @classmethod
    def new(cls, folder, toolchain, **more):
        return cls(
            folder=folder,
            toolchain=toolchain,
            network="10.244.0",
            ports={"api": 6443, "etcd": 2379, "etcd-peer": 2380, "s3": _S3_PORT, "gateway": 8080},
            s3_secret=secrets.token_hex(16),
            **more,
        )

    @property
    def logs(self):
        return self.log_folder

    def url(self, server):
        if server == "s3":
            return f"http://minio.default.svc.cluster.local:{_S3_PORT}"
        return super().url(server)


@dataclass(frozen=True)
class Images:
    """The node has them all already, so none is pulled."""

    operator: str
    builder: str
    triton: str
    minio: str
    server_volumes: list = field(default_factory=list)
    """For Triton and MinIO, where their images lack the programs."""
    server_mounts: list = field(default_factory=list)


class Installer:
    def __init__(self, state, images):
        self._state = state
        self._images = images
        self._kubectl = Kubectl(state)
        self._began = time.monotonic()

    def start_store(self):
        state = self._state
        self._kubectl.apply(workloads.store_secret(state), *self._minio())
        self._wait("MinIO", "deployment/minio", "--for=condition=Available")
        for bucket in workloads.BUCKETS:
            self._until(f"The bucket {bucket}", Bucket(bucket, state.s3).create)

    def install_charts(self):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": OPERATOR_NAMESPACE, "labels": labels}
        self._kubectl.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        self._helm(OPERATOR_RELEASE, OPERATOR_CHART, OPERATOR_NAMESPACE, self._operator_values())
        self._wait("The CRDs", "crd", "--all", "--for=condition=Established")
        self._helm("triton", ROOT / "charts" / "triton-pool", "default", self._pool_values())
        ready = f"--for=jsonpath={{.status.readyReplicas}}={PODS}"
        self._wait("Triton's replicas", "deployment/triton", ready)
        self._wait("The gateway", "deployment/triton-gateway", "--for=condition=Available")
        self._wait("The pool", "tritonpool/triton", "--for=condition=Ready")

    def describe(self):
        """The API server's last word, for whoever reads the logs of a failed run."""
        with (self._state.logs / "objects.txt").open("w") as log:
            for kinds in ("pods,events,endpointslices", "triton-lora"):
                output = "--output=yaml" if kinds == "triton-lora" else "--output=wide"
                command = ["kubectl", "get", kinds, "-A", output, "--request-timeout=10s"]
                subprocess.run(command, stdout=log, stderr=log)

    def _minio(self):
        deployment = workloads.minio(self._state)
        pod, images = deployment["spec"]["template"]["spec"], self._images
        pod["volumes"] = [*images.server_volumes, {"name": "store", "emptyDir": {}}]
        pod["containers"][0] |= {
            "image": images.minio,
            "imagePullPolicy": "Never",
            "command": ["minio", "server", "--quiet", f"--address=:{_S3_PORT}", "/store"],
            "readinessProbe": {"tcpSocket": {"port": _S3_PORT}, "periodSeconds": 1},
            "volumeMounts": [*images.server_mounts, {"name": "store", "mountPath": "/store"}],
        }
        spec = {"selector": {"app": "minio"}, "ports": [{"port": _S3_PORT}]}
        metadata = {"name": "minio"}
        return deployment, {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": metadata,
            "spec": spec,
        }

    def _operator_values(self):
        return {
            "replicas": 2,
            "images": _image_values(operator=self._images.operator, builder=self._images.builder),
            "defaultBackend": "onnxruntime",
            "extraEnv": [{"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}],
        }

    def _pool_values(self):
        return {
            "replicas": PODS,
            "images": _image_values(triton=self._images.triton, sidecar=self._images.operator),
            "store": {
                "uri": workloads.STORE_URI,
                "endpoint": self._state.url("s3"),
                "region": REGION,
                "existingSecret": workloads.SECRET,
            },
            "allowedSources": [{"prefix": "s3://adapters/"}],
            # One small node holds them all.
            "resources": {"requests": {"cpu": "50m", "memory": "256Mi", "ephemeral-storage": "0"}},
            "gpus": 0,
            "preStopSeconds": _PRE_STOP_SECONDS,
            "readinessProbe": {"periodSeconds": 1},
            "podLabels": {"app": "triton"},
            "gateway": {"enabled": True, "replicas": 1, "resources": {"requests": {"cpu": "50m"}}},
            "extraVolumes": self._images.server_volumes,
            "extraVolumeMounts": self._images.server_mounts,
        }

    def _helm(self, release, chart, namespace, values):
        arguments = ("install", release, str(chart), f"--namespace={namespace}", "--values=-")
        self._kubectl(*arguments, text=json.dumps(values), program="helm")

    def _wait(self, what, *goal):
        self._until(what, lambda: self._kubectl("wait", *goal, "--timeout=5s"))

    def _until(self, what, attempt, seconds=_STAGE_SECONDS):
        deadline = time.monotonic() + seconds
        while True:
            self._check_cluster()
            try:
                attempt()
                print(f"{time.monotonic() - self._began:4.0f} s  {what}", flush=True)
                return
            except (Outage, FileNotFoundError) as error:
                if time.monotonic() > deadline:
                    raise Outage("NodeFailed", f"{what} did not come up: {error}") from error
            time.sleep(0.3)

    def _check_cluster(self):
        """Raises where waiting has no point any more."""


def _image_values(**images):
    parts = {name: image.rpartition(":") for name, image in images.items()}
    values = {name: {"repository": each[0], "tag": each[2]} for name, each in parts.items()}
    return values | {"pullPolicy": "Never"}
