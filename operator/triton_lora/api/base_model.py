"""BaseModel: the model that adapters were trained on, and how to build them."""

from typing import Annotated

from pydantic import AfterValidator, Field

from triton_lora.api.build import BuildSpec
from triton_lora.api.conditions import Failure, Status
from triton_lora.api.memory import Size
from triton_lora.api.model import Model, ObjectName, cel
from triton_lora.api.recipe import EngineSettings, Task
from triton_lora.api.resource import Resource
from triton_lora.api.rollout import RolloutSpec
from triton_lora.api.serving import ServingSettings
from triton_lora.api.sources import AllowedSource, BaseSource, Source

_RANGES = [
    (f"{low}{size}", f"{high}{size}")
    for size in ("SequenceLength", "ImageSize")
    for low, high in (("min", "opt"), ("opt", "max"), ("min", "max"))
]
_RANGE_RULES = [
    (f"!has(self.{low}) || !has(self.{high}) || self.{low} <= self.{high}", f"{low} exceeds {high}")
    for low, high in (("optBatchSize", "maxBatchSize"), *_RANGES)
]
_BATCH_RULE = (
    "self.serving.dynamicBatching.preferredBatchSizes.all(n, n <= self.engine.maxBatchSize)",
    "a preferred batch size exceeds engine.maxBatchSize",
)


class BaseModelSpec(Model):
    pool: ObjectName
    """The TritonPool in this namespace that serves this model's adapters."""
    source: BaseSource
    """Where the base model's files are."""
    task: Task | None = None
    """The task to build the model for, which sets its inputs and outputs. By default it is
    detected from the base and the adapter."""
    engine: Annotated[EngineSettings, Field(json_schema_extra=cel(*_RANGE_RULES))] = (
        EngineSettings()
    )
    """How the model is built. A change rebuilds every adapter of this base."""
    serving: ServingSettings = ServingSettings()
    """How Triton runs the models. A change rolls every adapter out again, with no build."""
    memory: Size | None = None
    """The memory that one loaded revision counts against a pod's budget, with all its instances,
    such as `7Gi`. The default is an estimate from the build."""
    rollout: RolloutSpec | None = None
    """Rollout defaults for this base's adapters."""
    load_all_at_once: bool = False
    """Load a new revision on all replicas at once. By default, one replica loads it first. This
    saves the time of one load, but a model that crashes Triton, for example by running out of
    memory, then crashes every replica."""
    allowed_sources: Annotated[list[AllowedSource], Field(max_length=64)] | None = None
    """The only places that adapters may come from. The longest matching prefix supplies the
    credentials. The default is the pool's `allowedSources`."""
    build: BuildSpec = BuildSpec()
    """How the Jobs for this base and its adapters run."""


class Snapshot(Model):
    request: str
    """Fingerprint of the source and the store that this snapshot was made for."""
    source: Annotated[Source, AfterValidator(Source.recorded)] | None = None
    """The source as the spec gave it. The base keeps these files until that changes."""
    resolved: str
    """The source address, pinned to a commit if the scheme has commits."""
    digest: str
    """Digest of the files."""
    size: int | None = None
    """The size of the files, in bytes. The Jobs' disk requests are computed from it."""
    parameters: int | None = None
    """The model's parameter count. The Jobs' memory requests are computed from it."""
    rules: int | None = None
    """The version of the rules that chose the files. If an operator upgrade raises the version,
    missing files are added."""
    completed_from: str | None = None
    """The digest under an earlier operator release, which read fewer of the files."""
    note: str | None = None
    """Why the source could not be checked for files that an earlier operator release skipped. A
    retry checks again."""
    lost: bool | None = None
    """True if the store has lost the files, until they are fetched again."""


class BaseModelStatus(Status):
    attempt: str | None = None
    """Identifies the current attempt. A change of the spec or the retry annotation starts a new
    attempt, which clears `failure`."""
    failure: Failure | None = None
    """Why the current attempt has stopped."""
    secrets: str | None = None
    """Identifies the versions of the Jobs' Secrets when this attempt began. If access was denied,
    a change of one starts a new attempt."""
    source_size: int | None = None
    """The size of the source in bytes, as this attempt found it. The next snapshot Job requests
    disk for it."""
    snapshots: list[Snapshot] = []
    """Copies of the source in the store, newest first."""


class BaseModel(Resource):
    """A model that adapters were trained on. Only admins should be allowed to write it."""

    kind = "BaseModel"
    plural = "basemodels"

    spec: Annotated[BaseModelSpec, Field(json_schema_extra=cel(_BATCH_RULE))]
    """The base model's source, and how its adapters are built and served."""
    status: BaseModelStatus = BaseModelStatus()
    """The files that the source resolved to."""
