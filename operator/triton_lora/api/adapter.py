"""LoraAdapter: an adapter to serve under a name."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from triton_lora.api.addresses import parse_address
from triton_lora.api.commands import Acknowledged
from triton_lora.api.conditions import Failure, Status
from triton_lora.api.model import GROUP, Duration, Model, ObjectName, Time, duration_rule
from triton_lora.api.recipe import ANY_TARGET, LARGEST_STACK, MergeOptions, Recipe, Target
from triton_lora.api.resource import Resource
from triton_lora.api.rollout import Progress, Rollout, RolloutSpec
from triton_lora.api.serving import ServingSettings
from triton_lora.api.sources import RecordedUri, Source
from triton_lora.errors import Refusal

RESERVED_PREFIX = "triton-lora-"
PARTS_ANNOTATION = f"{GROUP}/parts"
"""Lists the text encoders that have a part of this adapter, each in a LoraAdapter of its own."""
_NAME = r"^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$"
_NAME_RULE = (
    "an adapter's name has at most 40 lower-case letters, digits and dashes, starts with a letter, "
    f"ends with no dash, holds no '--' and does not start with '{RESERVED_PREFIX}'"
)
_AT_LEAST_10S = duration_rule(">= duration('10s')", "the interval must be at least 10s")


def check_name(name: str) -> None:
    if not re.fullmatch(_NAME, name) or "--" in name or name.startswith(RESERVED_PREFIX):
        raise Refusal("InvalidName", f"{name!r} cannot be served: {_NAME_RULE}.")


class AdapterSource(Source):
    interval: Annotated[Duration, _AT_LEAST_10S] | None = None
    """How often to check a branch or prefix for changed files and roll them out, such as `10m`.
    Without it, the address is resolved once."""


Tolerance = Annotated[float, Field(gt=0, le=1)]


class Samples(Source):
    tolerance: Tolerance = 0.02
    """How far an output may differ from the sample, as a share of its magnitude, on top of rounding
    noise. For generated text, the share of samples that may differ."""


class PinnedSamples(Model):
    digest: str
    """Digest of the samples file."""
    key: str
    """Store key of the requests that were made from the file."""
    tolerance: Tolerance
    """The `samples.tolerance` that applies to this revision."""


class StackEntry(MergeOptions):
    source: Source
    """Where this adapter's files are. Its `skipComponents` default to the LoraAdapter's."""


class AdapterSpec(MergeOptions):
    base_model: ObjectName
    """The BaseModel in this namespace that the adapter was trained on."""
    source: AdapterSource
    """Where the adapter's files are."""
    mode: Literal["Merged", "Runtime"] | None = None
    """`Merged`, the default, builds a separate model with the adapter in its weights. `Runtime`
    applies the adapter per request on a shared engine, with no GPU build of its own."""
    stack: Annotated[list[StackEntry], Field(max_length=LARGEST_STACK - 1)] | None = None
    """Up to seven further adapters, whose updates are added to those of `source`. Each has its own
    `scale`."""
    scale_per_request: bool | None = None
    """Add the FP32 input `lora_scale`, by which each request multiplies every `scale`. It needs
    `mode: Runtime`, on `tensorrt` or `onnxruntime`."""
    samples: Samples | None = None
    """A JSON or safetensors file of inputs and the outputs that they gave in training. Every
    replica must reproduce them. Only samples can detect a wrong base of the same shape."""
    allow_other_base: bool | None = None
    """Serve the adapter even if its config names a different Hugging Face model as its base."""
    rollout: RolloutSpec = RolloutSpec()
    """How a new revision replaces the old one. Each field defaults to the BaseModel's."""
    replicas: Annotated[int, Field(ge=1, le=1000)] | None = None
    """How many of the pool's pods serve the adapter. The default is all of them. If it is set,
    clients must call the adapter's own Service."""
    suspend: bool | None = None
    """Start no new rollout, and hold the one in progress. The adapter keeps serving."""
    deletion_policy: Literal["Delete", "Retain", "Orphan"] = "Delete"
    """What happens when this object is deleted. `Delete` unloads the model, and removes its stored
    files after the grace period. `Retain` unloads it and keeps the files. `Orphan` keeps the files
    and leaves the model loaded."""

    @property
    def sources(self) -> list[Source]:
        """Of the adapter, its samples and its stack."""
        stacked = (each.source for each in self.stack or ())
        return [each for each in (self.source, self.samples, *stacked) if each]

    def options_of(self, entry: MergeOptions) -> MergeOptions:
        """Returns the options of this spec itself, or of an entry of its stack."""
        skipped = self.skip_components if entry.skip_components is None else entry.skip_components
        return MergeOptions(scale=entry.scale, alpha=entry.alpha, skip_components=skipped)


class Engine(Model):
    model: str
    """The name of the Triton model that runs the engine."""
    upload: str
    """The id of the upload in the store that holds the engine's files."""
    memory: int
    """Estimated bytes that the engine uses on each of its GPUs."""


class DeviceMemory(Model):
    activations: int
    """The bytes that TensorRT reserves for each instance, at the engine's largest shapes."""
    buffers: int
    """The bytes of the largest inputs and outputs, which Triton reserves for each instance."""


class Build(Model):
    target: Target
    """The GPU type and Triton image that this build is for."""
    model: str | None = None
    """The name of the Triton model that serves this build."""
    upload: str | None = None
    """The id of the upload in the store that holds the model's files."""
    failure: Failure | None = None
    """Why the build failed."""
    inconclusive: bool | None = None
    """True if the adapter's effect is too small for the probes to tell it from rounding noise."""
    log: str | None = None
    """Where the build Job's log is in the store."""
    size: int | None = None
    """The size of the model's files, in bytes."""
    device_memory: DeviceMemory | None = None
    """For `tensorrt` and for factors: the GPU memory that the model needs on top of its files, as
    found by the build."""
    tensors: list[str] | None = None
    """The model's inputs and outputs, with their types and shapes."""
    labels: str | None = None
    """A classifier's labels, in order. A long list is truncated and given a digest."""
    engine: Engine | None = None
    """For runtime adapters and language models: the engine that this model sends its requests
    to."""
    task_id: int | None = None
    """For a language model's runtime adapter: its id in the engine's cache, derived from a digest
    of its packed weights."""
    lost: bool | None = None
    """True if the store has lost the model's files. It serves where it is loaded, until its
    replacement is built."""

    def retried(self) -> "Build | None":
        """Returns what is left of this record once its failure is forgotten."""
        return self.replace(failure=None) if self.model else None


class Origin(Model):
    """The spec fields that, with the recipe's options, reproduce a revision."""

    base_model: str
    """The name of the BaseModel."""
    source: Annotated[Source, AfterValidator(Source.recorded)]
    """The adapter's source, as the spec gave it."""
    samples: Annotated[Samples, AfterValidator(Source.recorded)] | None = None
    """The samples' source, as the spec gave it."""
    stack: list[Annotated[Source, AfterValidator(Source.recorded)]] | None = None
    """The sources of the stack, as the spec gave them."""


def _repository(uri: str) -> tuple[str, str]:
    address = parse_address(uri)
    return address.scheme, address.root


class Revision(Model):
    id: str
    """The revision's id: a short digest of its recipe, serving settings and samples."""
    request: str
    """Fingerprint of the settings that produced this revision. A spec with the same fingerprint
    reuses the revision without a Job."""
    source: RecordedUri
    """The source address from the spec. A query string is replaced by its digest."""
    resolved: RecordedUri
    """The source address, pinned to a commit if the scheme has commits."""
    pins: dict[str, RecordedUri] | None = None
    """The addresses of the stack and the samples, pinned to a commit, by the files' digest."""
    origin: Origin | None = None
    """The spec fields that produced this revision, kept for rollbacks."""
    recipe: Recipe
    """Everything that determines the model's bytes."""
    serving: ServingSettings = ServingSettings()
    """The settings with which Triton runs the model."""
    samples: PinnedSamples | None = None
    """The samples that this revision must reproduce."""
    rules: int | None = None
    """The version of the inspection rules that checked this revision. If an operator upgrade raises
    the version, the revision is inspected again."""
    completed_from: str | None = None
    """The adapter's digest under an earlier operator release, which read fewer of its files."""
    unconfirmed: bool | None = None
    """True if the source could not be checked for files that an earlier operator release skipped. A
    retry or an edit checks again."""
    notes: list[str] = []
    """Assumptions that were made when the adapter was merged."""
    builds: list[Build] = []
    """One build for each target, which is a GPU type with a Triton image."""
    serving_since: Time | None = None
    """When the latest rollout of this revision completed."""
    undone: bool | None = None
    """True if the adapter was rolled back from this revision. Applying it again then runs the
    rollout steps."""

    @property
    def first_digest(self) -> str:
        """The digest that identifies the adapter's files across operator upgrades."""
        return self.completed_from or self.recipe.adapter

    def pin(self, source: Source, digest: str) -> Source:
        """Returns one of this revision's sources, so that it gives the same files or none."""
        resolved = self.resolved if digest == self.recipe.adapter else (self.pins or {}).get(digest)
        # The same files may have come from a server that this source's credentials are not for.
        if resolved and _repository(resolved) == _repository(source.uri):
            source = source.at(resolved)
        return source.replace(digest=digest)

    def build_for(self, target: Target | None) -> Build | None:
        exact = next((build for build in self.builds if build.target == target), None)
        if exact is None and target == ANY_TARGET:
            # Release 0.2 recorded files that suit every replica under one specific target.
            return next((build for build in self.builds if build.model), None)
        return exact

    def model_for(self, target: Target | None) -> str | None:
        build = self.build_for(target)
        return build.model if build else None


class Fault(Failure):
    pod: str
    """The pod on which the operation failed."""
    incarnation: str
    """The pod's uid and restart count at the time."""
    model: str
    """The Triton model that the operation was for."""
    attempts: int
    """Consecutive failures, not counting those that the store caused."""
    retry_at: Time | None = None
    """When the operation is retried. Absent if a retry would fail the same way."""
    loaded_models: int | None = None
    """After an out-of-memory error: the highest number of models on the pod since then. The load is
    retried when the pod has fewer."""


class Loss(Failure):
    paths: list[str]
    """What was last found missing, relative to the store."""
    stalled: bool | None = None
    """True if it cannot be brought back without a person."""


class Rejection(Failure):
    revision: str
    """The id of the revision that was rolled back."""
    request: str
    """Fingerprint of the settings that produced the rejected revision."""
    adapter_digest: str | None = None
    """Digest of the rejected adapter files. Other revisions with these files are blocked too."""
    rules: int | None = None
    """The version of the inspection rules that checked the rejected revision."""
    adapter_source: RecordedUri | None = None
    """The address that the rejected files came from."""
    changes: dict[str, str] | None = None
    """The settings that the rejected revision changed, with their new values. Set if the same files
    were already serving. Only revisions that keep one of these values are then blocked."""


class Drain(Model):
    pod: str
    """The pod's name."""
    out_since: Time | None = None
    """When the operator first saw that the pod gets no new connections."""


ReplicaState = Literal[
    "Serving", "Loading", "AwaitingBuild", "NoRoom", "Draining", "Failed", "Unreachable"
]


class AdapterReplica(Model):
    pod: str
    """The pod's name."""
    incarnation: str
    """The pod's uid and restart count."""
    address: str
    """The address of the pod's Triton, kept so that the adapter can be unloaded after the pool is
    deleted."""
    state: ReplicaState
    """The adapter's state on this pod."""
    revision: str | None = None
    """The revision that serves on this pod, as Triton reports it."""
    served: list[str] | None = None
    """The loaded models that have served under the adapter's name on this pod. Switching back to
    one of them does not need the store."""
    routed: bool | None = None
    """Whether the adapter's Service sends requests to this pod."""
    memory: int | None = None
    """The bytes that the adapter uses on this pod between rollouts."""
    peak_memory: int | None = None
    """The bytes that the adapter uses or has reserved on this pod now."""
    engines: dict[str, int] | None = None
    """The bytes of each engine that the adapter shares with other runtime adapters on this pod."""


class AdapterStatus(Status):
    serving: str | None = None
    """The id of the last revision whose rollout completed."""
    target: str | None = None
    """The id of the revision that the spec asks for, once the source is resolved."""
    task_id: int | None = None
    """The `lora_task_id` of the serving revision, for a language model's runtime adapter."""
    pods: str | None = None
    """Replicas that run the serving revision, out of all that should."""
    ready_replicas: int | None = None
    """The number of replicas that serve any revision."""
    service: str | None = None
    """The name of the adapter's own Service, which routes to the replicas that serve it."""
    placement: list[str] | None = None
    """The pods that were chosen for `spec.replicas`."""
    pool: str | None = None
    """The TritonPool on which the adapter is loaded."""
    store: str | None = None
    """The store that holds the revisions in `history`."""
    attempt: str | None = None
    """Identifies the current attempt. A change of the spec, the base or the retry annotation starts
    a new attempt, which clears earlier failures."""
    secrets: str | None = None
    """Identifies the versions of the Jobs' Secrets when this attempt began. If access was denied,
    a change of one starts a new attempt."""
    acknowledged: Acknowledged = Acknowledged()
    """The commands and spec edits that the operator has already acted on."""
    wave: str | None = None
    """Identifies the latest change to the base or its builders that this adapter has seen. Adapters
    with the same value rebuild as one wave."""
    failure: Failure | None = None
    """Why the current attempt has stopped."""
    rejection: Rejection | None = None
    """The latest rollout that was aborted or failed a step. Its revision is blocked until a retry,
    or until the spec asks for another revision and that one serves."""
    earlier_rejections: list[Rejection] | None = None
    """Earlier rejections that still block their revisions, newest first."""
    resolved_at: Time | None = None
    """When the source was last checked."""
    source_failure: Failure | None = None
    """Why the last check of a source with an `interval` failed."""
    background: Failure | None = None
    """Why work for new pods or for the pool's `prebuildFor` is unfinished or has failed."""
    lost: Loss | None = None
    """Set while files that the store has lost are fetched and built again."""
    candidate: Revision | None = None
    """The revision that is being built or rolled out."""
    progress: Progress | None = None
    """The progress of the candidate's rollout."""
    history: list[Revision] = []
    """Revisions that have served, newest first."""
    rollouts: list[Rollout] = []
    """The latest rollouts with their outcomes, newest first."""
    replicas: list[AdapterReplica] = []
    """The adapter's state on each running pod that has it or should have it."""
    memory: dict[str, int] = {}
    """The bytes that each wanted or loaded Triton model counts against a pod's memory budget."""
    drains: list[Drain] = []
    """Pods that are taken out of traffic, either to unload the adapter or to update it where two
    revisions do not fit in memory."""
    faults: list[Fault] = []
    """Operations, such as a load, that failed on a pod."""

    @property
    def current(self) -> Revision | None:
        return self.history[0] if self.history else None

    @property
    def revisions(self) -> list[Revision]:
        return [each for each in (self.candidate, *self.history) if each]

    @property
    def rejections(self) -> list[Rejection]:
        return [each for each in (self.rejection, *(self.earlier_rejections or ())) if each]

    @property
    def under_way(self) -> Revision | None:
        """The candidate, unless it has failed."""
        return None if self.failure else self.candidate

    @property
    def is_going_back(self) -> bool:
        """Whether the candidate is a rollback: it has served before, and was not undone."""
        candidate = self.candidate
        return any(candidate and e.id == candidate.id and not e.undone for e in self.history)


class LoraAdapter(Resource):
    """A LoRA adapter, served on Triton as a model with this object's name."""

    kind = "LoraAdapter"
    plural = "loraadapters"
    short_names = ("lora",)
    scales = True
    name_rules = (
        (
            f"self.metadata.name.matches('{_NAME}') && !self.metadata.name.contains('--')"
            f" && !self.metadata.name.startsWith('{RESERVED_PREFIX}')",
            _NAME_RULE,
        ),
    )

    spec: AdapterSpec
    """The adapter to serve."""
    status: AdapterStatus = AdapterStatus()
    """What Triton reports as serving, and the progress of the rollout."""
