"""How a BaseModel's Jobs run."""

from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from triton_lora.api.model import Duration, Model, ObjectName, duration_rule

# The API server checks these when the Job is created.
KubernetesObject = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]
Quantity = Annotated[int | str, WithJsonSchema({"x-kubernetes-int-or-string": True})]


class Resources(Model):
    requests: dict[str, Quantity] = {}
    """Resource requests, as in a container. The default is 500m of CPU, and the memory and
    ephemeral-storage that each Job needs for a base of this size."""
    limits: dict[str, Quantity] = {}
    """Resource limits, as in a container. A TensorRT build gets one `nvidia.com/gpu`, unless
    another `nvidia.com/` resource, such as a MIG slice, is named here."""


class CacheVolume(Model):
    claim_name: ObjectName
    """A PersistentVolumeClaim in this namespace that every build node can mount for writing."""


class BuildSpec(Model):
    service_account_name: ObjectName | None = None
    """The Jobs' service account, for a cloud identity. The default is `default`. The pods get no
    API token."""
    resources: Resources | None = None
    """Resources for all Jobs. A request or limit replaces the computed request for that resource.
    Only export and build Jobs get devices such as GPUs."""
    tolerations: Annotated[list[KubernetesObject], Field(max_length=32)] | None = None
    """Tolerations for all Jobs. A TensorRT build also tolerates the taint `nvidia.com/gpu`."""
    pod_template: KubernetesObject | None = None
    """Pod `metadata` and `spec` to merge into every Job's pod. The Job's container is named
    `job`."""
    cache_volume: CacheVolume | None = None
    """A volume on which export, build and pack Jobs cache bases and ONNX exports, so that each is
    downloaded once."""
    queue_name: Annotated[ObjectName, Field(max_length=63)] | None = None
    """The Kueue LocalQueue of the build Jobs."""
    max_parallel: Annotated[int, Field(ge=1, le=1000)] = 4
    """The most build Jobs of this base that run at once. Inspect Jobs have a separate limit of the
    same size."""
    max_failures: Annotated[int, Field(ge=1, le=100000)] = 3
    """When a change rebuilds all adapters, stop once this many have failed, unless successes
    outnumber failures."""
    timeout: Annotated[Duration, duration_rule("> duration('0s')", "must be above zero")] = "4h"
    """The time limit for one attempt of a Job, counted from when its pod is on a node."""
