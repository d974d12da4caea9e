"""TritonPool: a set of Triton pods, and the store that they read."""

from typing import Annotated, Literal

from pydantic import Field

from triton_lora.api.build import KubernetesObject
from triton_lora.api.conditions import Failure, Status
from triton_lora.api.memory import Size
from triton_lora.api.model import Duration, Model, ObjectName, SecretRef, Time
from triton_lora.api.recipe import Target
from triton_lora.api.resource import Resource
from triton_lora.api.selectors import LabelSelector
from triton_lora.api.sources import AllowedSource, Endpoint, Region

# Triton accepts no other characters in a path behind a custom endpoint.
_STORE_URI = r"^s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/[A-Za-z0-9_-][A-Za-z0-9._-]*)*/?$"


class StoreSpec(Model):
    uri: Annotated[str, Field(max_length=512, pattern=_STORE_URI)]
    """The store's address, as `s3://bucket/prefix`. It must match the sidecar's `--store`, or
    Triton's `--model-repository` if there is no sidecar."""
    endpoint: Endpoint | None = None
    """The S3 server, such as `http://minio.ml.svc:9000`. Include the namespace, because the
    operator calls it from its own. The default is AWS."""
    region: Region | None = None
    """The bucket's region."""
    secret_ref: SecretRef | None = None
    """A Secret with `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. Without it, the operator and
    the Jobs use their pods' cloud identities."""


Image = Annotated[str, Field(min_length=1, max_length=512, pattern=r"^[!-~]+$")]
GpuType = Annotated[
    str, Field(max_length=63, pattern=r"^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$")
]
_LABEL_KEY = r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$"


class TargetSpec(Model):
    gpu_label: Annotated[str, Field(max_length=317, pattern=_LABEL_KEY)] = "nvidia.com/gpu.product"
    """The node label that names the type of GPU. Builds select their node by it."""
    gpu: GpuType | None = None
    """The GPU type of all pods. It overrides their nodes' label."""
    image: Image | None = None
    """The Triton image to build for. It overrides the pods' own image."""


class Builder(Model):
    server_image: Image
    """A Triton image, exactly as a target or `prebuildFor` names it."""
    image: Image | None = None
    """The builder image to use for that Triton image. Both must have the same TensorRT version."""
    tensorrt_version: (
        Annotated[str, Field(max_length=32, pattern=r"^[0-9]+(\.[0-9]+)+$")] | None
    ) = None
    """The Triton image's TensorRT version, such as `10.13.3`. A builder with another version
    refuses to build."""
    llmapi: bool | None = None
    """Serve merged checkpoints with NVIDIA's `llmapi` model, for an image whose TensorRT-LLM no
    longer supports engines. The default is false, whatever the image's tag."""


class MemoryBudget(Model):
    gpu: GpuType | None = None
    """The GPU type that this budget is for. Omit it to cover all types without their own entry."""
    size: Size
    """The memory that all adapters on one pod may use together, such as `20Gi`."""


class CleanupSpec(Model):
    enabled: bool = True
    """Whether the operator deletes unused files. If false, it only records them, and `triton-lora
    gc` deletes them."""
    grace_period: Annotated[Duration, Field(max_length=18)] = "24h"
    """How long files stay in the store after their last use."""


class SidecarSpec(Model):
    port: Annotated[int, Field(ge=1, le=65535)] = 8003
    """The port that the sidecar listens on."""
    secret_ref: SecretRef
    """A Secret with `token`, which signs the operator's requests to the sidecar. The sidecar must
    have the same token."""


class RestrictedApiSpec(Model):
    header: Annotated[str, Field(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9_.]*[a-z0-9])?$")] = (
        "admin-key"
    )
    """The header that carries the key: the name before the `=` in Triton's
    `--grpc-restricted-protocol`."""
    secret_ref: SecretRef
    """A Secret with `key`: the value after the `=` in that flag. During a rotation, it may also
    hold the old key as `previousKey`."""


class TlsSpec(Model):
    ca_secret_ref: SecretRef | None = None
    """A Secret with `ca.crt`, the certificate authorities to trust. The default is the public
    ones."""
    server_name: ObjectName | None = None
    """The name to expect in Triton's certificate. The default is each pod's address."""
    client_secret_ref: SecretRef | None = None
    """A Secret with the operator's `tls.crt` and `tls.key`, for `--grpc-use-ssl-mutual`."""


class PoolSpec(Model):
    """Which pods run Triton, and where they read models."""

    selector: LabelSelector
    """Selects the Triton pods in this namespace."""
    store: StoreSpec
    """The model store. The operator writes it, and Triton or its sidecar reads it."""
    allowed_sources: Annotated[list[AllowedSource], Field(max_length=64)] | None = None
    """The only places that adapters may come from, unless their BaseModel has its own list. The
    longest matching prefix supplies the credentials. The default is public hf:// repositories."""
    sidecar: SidecarSpec | None = None
    """Set this if each pod runs `triton-lora sidecar`, which downloads models into a local
    repository for Triton. The backends `vllm` and `tensorrt-llm` require it."""
    restricted_api: RestrictedApiSpec | None = None
    """Set this if Triton runs with `--grpc-restricted-protocol`."""
    tls: TlsSpec | None = None
    """Set this if Triton runs with `--grpc-use-ssl`."""
    cleanup: CleanupSpec = CleanupSpec()
    """How unused files are deleted from the store."""
    grpc_port: Annotated[int, Field(ge=1, le=65535)] = 8001
    """Triton's gRPC port."""
    http_port: Annotated[int, Field(ge=1, le=65535)] = 8000
    """Triton's HTTP port, for the adapters' Services."""
    memory_budgets: Annotated[list[MemoryBudget], Field(max_length=32)] = []
    """How much memory adapters may use on each pod, by GPU type. The default is 90% of the node's
    label `nvidia.com/gpu.memory`, less what Triton's CUDA pool has beyond 512 MiB. If the GPU's
    memory is unknown, there is no limit."""
    targets: TargetSpec = TargetSpec()
    """How a pod's GPU type and image are found. The pod annotations `triton-lora.dev/gpu` and
    `triton-lora.dev/image` override them for single pods."""
    builders: Annotated[list[Builder], Field(max_length=32)] = []
    """Which builder to use for which Triton image. Needed if the image's tag names no NVIDIA
    release, or if the default builder does not fit."""
    prebuild_for: Annotated[list[Image], Field(max_length=4)] = []
    """Triton images that you plan to upgrade to. Every adapter is built for them on each of the
    pool's GPU types. The condition `Prebuilt` turns true when that is done."""

    def builder_for(self, image: str) -> Builder | None:
        return next((each for each in self.builders if each.server_image == image), None)


class PoolReplica(Model):
    pod: str
    """The pod's name."""
    state: str
    """Ready, Filling (loading the pool's adapters), Starting, Unreachable, Misconfigured, or Taken
    (by another pool)."""
    target: Target | None = None
    """The GPU type and Triton image that the pod's engines are built for."""
    message: str | None = None
    """Why the replica is not ready."""


class StorePlace(Model):
    uri: str
    """The bucket and the prefix."""
    endpoint: str | None = None
    """The S3 server."""


class Collected(Model):
    time: Time
    """When the clean-up ended."""
    count: int
    """How many items it removed: models, stored sources and builds, uploads, logs and caches."""
    size: int
    """The size of the removed items, in bytes."""


class CleanupStatus(Model):
    last: Collected | None = None
    """The operator's last clean-up that removed anything."""
    blocked: Failure | None = None
    """Why clean-up cannot run."""


class PendingDeletion(Model):
    adapter: str
    """The deleted adapter's name."""
    uid: str
    """Its uid."""
    deletion_policy: Literal["Delete", "Retain", "Orphan"]
    """The policy that it was deleted under."""
    pods: list[str] = []
    """The pods that have yet to unload it."""
    models: list[str] = []
    """Its models that those pods may still have been loading."""
    unrecorded: bool | None = None
    """True until the store has been told of the deletion."""
    retained: KubernetesObject | None = None
    """Until then, the part of its status that the store is to keep."""


class PoolStatus(Status):
    pods: str | None = None
    """Ready replicas out of all that the selector matches."""
    replicas: list[PoolReplica] = []
    """Each pod that the selector matches."""
    store: StorePlace | None = None
    """The store that this pool owns. No other pool in the cluster may use it."""
    cleanup: CleanupStatus | None = None
    """The state of the store's clean-up."""
    deletions: list[PendingDeletion] | None = None
    """Deleted adapters that a pod or the store was out of reach for. The operator finishes each
    when they are back."""


class TritonPool(Resource):
    """A set of Triton pods and their model store. Only admins should be allowed to write it."""

    kind = "TritonPool"
    plural = "tritonpools"

    spec: PoolSpec
    """Which pods run Triton, and where they read models."""
    status: PoolStatus = PoolStatus()
    """What the operator has read back from the pods and the store."""
