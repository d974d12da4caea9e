"""What a user does with a running cluster: upload files, apply, watch, and find the replicas."""

import json
import threading
from collections.abc import Iterator
from pathlib import Path

from triton_lora.api.conditions import READY, STALLED
from triton_lora.api.model import API_VERSION, Json
from triton_lora.sandbox.kubectl import Kubectl
from triton_lora.sandbox.state import SandboxState
from triton_lora.store.s3 import Bucket, Connection


def manifest(kind: str, name: str, **spec: object) -> Json:
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}


def condition(resource: Json, type: str) -> Json:
    """Returns the condition, or {} if it is absent or describes an earlier generation."""
    generation = resource["metadata"]["generation"]
    conditions = resource["status"].get("conditions", [])
    current = (c for c in conditions if (c["type"], c["observedGeneration"]) == (type, generation))
    return next(current, {})


def holds(resource: Json, type: str) -> bool:
    return condition(resource, type).get("status") == "True"


def has_settled(resource: Json) -> bool:
    return holds(resource, READY) or holds(resource, STALLED)


class ClusterSession:
    def __init__(self, kubectl: Kubectl, s3: Connection) -> None:
        self.kubectl = kubectl
        self.adapters = Bucket("adapters", s3)

    def upload(self, folder: Path, prefix: str) -> str:
        for path in folder.rglob("*"):
            if path.is_file():
                self.adapters.upload(path, f"{prefix}/{path.relative_to(folder).as_posix()}")
        return f"s3://{self.adapters.name}/{prefix}"

    def claim(self, name: str, folder: Path) -> None:
        """Creates a PersistentVolumeClaim that is bound to a local folder."""
        size = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = size | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
        claim = size | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": name}
        for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
            self.kubectl.apply(
                {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
            )

    def ready_replicas(self, app: str = "triton") -> dict[str, str]:
        """Returns the addresses that a Service would send traffic to, by pod name."""
        return {
            pod["metadata"]["name"]: pod["status"]["podIP"]
            for pod in self.kubectl.get("pods", f"--selector=app={app}")["items"]
            if "deletionTimestamp" not in pod["metadata"]
            and any(
                (each["type"], each["status"]) == ("Ready", "True")
                for each in pod["status"].get("conditions", [])
            )
        }

    def watch(self, target: str, seconds: float = 240) -> Iterator[Json]:
        """Yields each version of `kind/name`. Raises TimeoutError after `seconds`."""
        latest = None
        kind, _, name = target.partition("/")
        # Given a name, kubectl drops the watch's first event, and with it a change since its GET.
        selector = f"--field-selector=metadata.name={name}"
        command = ("get", kind, selector, "--watch", '--output=jsonpath={@}{"\\n"}')
        with self.kubectl.stream(*command) as watch:
            timer = threading.Timer(seconds, watch.kill)
            timer.start()
            try:
                for line in watch.stdout or ():
                    latest = json.loads(line)
                    yield latest
            finally:
                timer.cancel()
                watch.kill()
        status = json.dumps(latest and latest.get("status"), indent=1)
        raise TimeoutError(f"{target} did not get there within {seconds} s. Its status: {status}")


class Session(ClusterSession):
    def __init__(self, state: SandboxState) -> None:
        super().__init__(Kubectl(state), state.s3)
        self.state = state
