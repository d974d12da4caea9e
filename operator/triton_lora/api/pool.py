"""TritonPool: which Triton pods, and the store that they read."""

from typing import Annotated

from pydantic import Field

from triton_lora.api.conditions import Status
from triton_lora.api.model import Model, SecretRef
from triton_lora.api.resource import (
    AGE_COLUMN,
    MESSAGE_COLUMN,
    PHASE_COLUMN,
    READY_COLUMN,
    Column,
    Resource,
)
from triton_lora.api.selectors import LabelSelector
from triton_lora.api.sources import Endpoint, Region

# Triton accepts no other characters in a path behind a custom endpoint.
_STORE_URI = r"^s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/[A-Za-z0-9_-][A-Za-z0-9._-]*)*/?$"


class StoreSpec(Model):
    uri: Annotated[str, Field(max_length=512, pattern=_STORE_URI)]
    """`s3://bucket/prefix`: the same place as Triton's `--model-repository`."""
    endpoint: Endpoint | None = None
    """The S3 server, such as `http://minio:9000`. The default is AWS."""
    region: Region | None = None
    """The bucket's region."""
    secret_ref: SecretRef | None = None
    """Holds `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. Without it, the operator and the Jobs
    use their pods' own identities."""


class PoolSpec(Model):
    """Which pods run Triton, and where they read models."""

    selector: LabelSelector
    """Selects the Triton pods in this namespace."""
    store: StoreSpec
    """The model store. The operator writes it and Triton reads it."""
    grpc_port: Annotated[int, Field(ge=1, le=65535)] = 8001
    """Triton's gRPC port."""


class PoolReplica(Model):
    pod: str
    """The pod's name."""
    state: str
    """Ready, Filling, Starting, Unreachable or Misconfigured."""
    message: str | None = None
    """Why the replica is not ready."""


class PoolStatus(Status):
    pods: str | None = None
    """Ready replicas out of all that the selector matches."""
    replicas: list[PoolReplica] = []
    """Each pod that the selector matches."""


class TritonPool(Resource):
    """A set of Triton pods and the model store that they read. Writing it is an admin's right."""

    kind = "TritonPool"
    plural = "tritonpools"
    columns = (
        READY_COLUMN,
        PHASE_COLUMN,
        Column("Pods", ".status.pods"),
        Column("Store", ".spec.store.uri"),
        AGE_COLUMN,
        MESSAGE_COLUMN,
    )

    spec: PoolSpec
    """Which pods run Triton, and where they read models."""
    status: PoolStatus = PoolStatus()
    """What the operator has read back from the pods and the store."""
