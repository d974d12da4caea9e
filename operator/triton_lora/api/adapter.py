"""LoraAdapter: an adapter to serve under a name."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from triton_lora.api.commands import Acknowledged
from triton_lora.api.conditions import Failure, Status
from triton_lora.api.model import Duration, Model, ObjectName, Time, cel
from triton_lora.api.recipe import ANY_TARGET, MergeOptions, Recipe, Target
from triton_lora.api.resource import (
    AGE_COLUMN,
    MESSAGE_COLUMN,
    PHASE_COLUMN,
    READY_COLUMN,
    Column,
    Resource,
)
from triton_lora.api.rollout import Progress, Rollout, RolloutSpec
from triton_lora.api.serving import ServingSettings
from triton_lora.api.sources import RecordedUri, Source
from triton_lora.errors import Refusal

RESERVED_PREFIX = "triton-lora-"
_NAME = r"^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$"
_NAME_RULE = (
    "an adapter's name has at most 40 lower-case letters, digits and dashes, starts with a letter, "
    f"ends with no dash, holds no '--' and does not start with '{RESERVED_PREFIX}'"
)


def check_name(name: str) -> None:
    if not re.fullmatch(_NAME, name) or "--" in name or name.startswith(RESERVED_PREFIX):
        raise Refusal("InvalidName", f"{name!r} cannot be served: {_NAME_RULE}.")


class AdapterSource(Source):
    interval: (
        Annotated[
            Duration,
            Field(
                max_length=18,
                json_schema_extra=cel(
                    ("duration(self) >= duration('10s')", "the interval must be at least 10s")
                ),
            ),
        ]
        | None
    ) = None
    """Follow a branch or prefix: look again this often, such as `10m`, and roll out new bytes."""


Tolerance = Annotated[float, Field(gt=0, le=1)]


class Samples(Source):
    tolerance: Tolerance = 0.02
    """How far an output may be off, as a share of its size, beyond the precision's own noise."""


class PinnedSamples(Model):
    digest: str
    """Digest of the file."""
    key: str
    """Where the store has the requests that were made of it."""
    tolerance: Tolerance
    """How far an output may be off."""


class AdapterSpec(MergeOptions):
    base_model: ObjectName
    """The BaseModel in this namespace that the adapter was trained on."""
    source: AdapterSource
    """The adapter's files."""
    mode: Literal["Merged", "Runtime"] | None = None
    """Merged, the default, builds a model of its own. Runtime needs the backend `tensorrt-llm`, and
    no GPU build: one engine applies the adapter to each request."""
    samples: Samples | None = None
    """A JSON or safetensors file of inputs, and of the outputs that they gave in training. Every
    replica must reproduce them. Nothing else can reveal a wrong base of the same shape."""
    allow_other_base: bool | None = None
    """Serve the adapter although its config names another Hugging Face model than the base."""
    rollout: RolloutSpec = RolloutSpec()
    """How a new revision replaces the old one. Each field defaults to the BaseModel's."""
    replicas: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Serve on this many of the pool's pods, and not on all. Clients must then call the adapter's
    own Service."""
    suspend: bool | None = None
    """Start no rollout, and hold the one under way. What serves is kept serving."""
    deletion_policy: Literal["Delete", "Retain", "Orphan"] = "Delete"
    """What deleting this object leaves. Delete: nothing, after the store's grace period. Retain:
    its files in the store. Orphan: those, and the model on the running pods."""

    @property
    def merge_options(self) -> MergeOptions:
        return MergeOptions(**{name: getattr(self, name) for name in MergeOptions.model_fields})


class Engine(Model):
    model: str
    """The name of the Triton model that generates."""
    upload: str
    """Which upload of the engine's artifact that is."""
    memory: int
    """An estimate of the bytes that it takes on each of its GPUs."""


class DeviceMemory(Model):
    activations: int
    """The bytes that TensorRT reserves for each instance, at the engine's largest shapes."""
    buffers: int
    """The bytes of the largest inputs and outputs, which Triton reserves for each instance."""


class Build(Model):
    target: Target
    """What the engine is tied to."""
    model: str | None = None
    """The name of the Triton model that holds it."""
    upload: str | None = None
    """Which upload of the artifact that model is a copy of."""
    failure: Failure | None = None
    """Why there is no such model."""
    inconclusive: bool | None = None
    """The adapter's effect is below the precision's noise, so probes cannot show it."""
    log: str | None = None
    """Where the store keeps the log of the Job."""
    size: int | None = None
    """The bytes of the model's files."""
    device_memory: DeviceMemory | None = None
    """For `tensorrt`: what the engine takes on a GPU besides those, as its build found."""
    tensors: list[str] | None = None
    """Its inputs and outputs, with their types and shapes."""
    labels: str | None = None
    """A classifier's labels in order. A long list is cut short, and has a digest."""
    engine: Engine | None = None
    """For `tensorrt-llm`: what the model passes its requests to."""
    task_id: int | None = None
    """For a runtime adapter: its id in the engine's cache, from a digest of its packed weights."""


class Origin(Model):
    """With the recipe's options, the spec that leads back to a revision."""

    base_model: str
    """The BaseModel."""
    source: Annotated[Source, AfterValidator(Source.recorded)]
    """The adapter's files."""
    samples: Annotated[Samples, AfterValidator(Source.recorded)] | None = None
    """The samples."""


class Revision(Model):
    id: str
    """Short digest of the recipe, the serving settings and the samples."""
    request: str
    """Fingerprint of the settings that asked for this revision. A match needs no Job."""
    source: RecordedUri
    """The address in the spec, with a digest in place of its query."""
    resolved: RecordedUri
    """That address, pinned to a commit where it has one."""
    origin: Origin | None = None
    """What the spec said."""
    recipe: Recipe
    """Everything that determines the model's bytes."""
    serving: ServingSettings = ServingSettings()
    """How Triton runs it."""
    samples: PinnedSamples | None = None
    """The user's samples that it has to reproduce."""
    rules: int | None = None
    """The version of the rules that inspected it. After an upgrade, it is inspected again."""
    completed_from: str | None = None
    """The adapter's digest under an earlier release, which read fewer of its files."""
    unconfirmed: bool | None = None
    """Its source could not be checked for such files. A retry or an edit checks again."""
    notes: list[str] = []
    """What the merge had to assume."""
    builds: list[Build] = []
    """One for each kind of replica."""
    serving_since: Time | None = None
    """When it last took over on all replicas."""
    undone: bool | None = None
    """The adapter went back from it to an earlier revision, so it takes the steps again."""

    @property
    def first_digest(self) -> str:
        """What identifies the adapter's files across upgrades."""
        return self.completed_from or self.recipe.adapter

    def build_for(self, target: Target | None) -> Build | None:
        exact = next((build for build in self.builds if build.target == target), None)
        if exact is None and target == ANY_TARGET:
            # 0.2 stored such files under the name of one target.
            return next((build for build in self.builds if build.model), None)
        return exact

    def model_for(self, target: Target | None) -> str | None:
        build = self.build_for(target)
        return build.model if build else None


class Fault(Failure):
    pod: str
    """The pod on which a step failed."""
    incarnation: str
    """The pod's uid and restart count at the time."""
    model: str
    """The Triton model that the step was about."""
    attempts: int
    """Failures in a row, leaving out those that the store caused."""
    retry_at: Time | None = None
    """When the step is tried again. Absent where it would only fail again."""
    loaded_models: int | None = None
    """After running out of memory: the most models on the pod since. It is tried with fewer."""


class Rejection(Failure):
    revision: str
    """The revision that was put back."""
    request: str
    """Fingerprint of the settings that asked for it."""
    adapter_digest: str | None = None
    """Digest of its adapter's files. Other revisions of those files are held back too."""
    rules: int | None = None
    """The version of the rules that inspected it."""
    adapter_source: RecordedUri | None = None
    """The address that gave those files."""
    changes: dict[str, str] | None = None
    """Where those files were serving already: the settings that it changed, with their new values.
    Only revisions that keep one of these are held back."""


class Drain(Model):
    pod: str
    """The pod's name."""
    out_since: Time | None = None
    """When it was first seen to get no new connections."""


ReplicaState = Literal[
    "Serving", "Loading", "AwaitingBuild", "NoRoom", "Draining", "Failed", "Unreachable"
]


class AdapterReplica(Model):
    pod: str
    """The pod's name."""
    incarnation: str
    """The pod's uid and restart count."""
    address: str
    """Where its Triton listens, for unloading after the pool is gone."""
    state: ReplicaState
    """Whether the pod answers to the adapter's name."""
    revision: str | None = None
    """The revision that answers, as Triton reports it."""
    served: list[str] | None = None
    """The loaded models that have answered to the adapter's name here. Going back to one of them
    needs no store."""
    routed: bool | None = None
    """Whether the adapter's Service sends requests here."""
    memory: int | None = None
    """The bytes that the adapter takes here between rollouts."""
    peak_memory: int | None = None
    """The bytes that it takes or has reserved here now."""
    engines: dict[str, int] | None = None
    """The bytes of each engine that it shares with other runtime adapters here."""


class AdapterStatus(Status):
    serving: str | None = None
    """The revision that last took over on all replicas."""
    target: str | None = None
    """The revision that the spec asks for, once that is known."""
    task_id: int | None = None
    """The `lora_task_id` of the serving revision, for a runtime adapter."""
    pods: str | None = None
    """Replicas that answer with the serving revision, out of all that should."""
    ready_replicas: int | None = None
    """Replicas that answer with any revision."""
    service: str | None = None
    """The Service that leads to those replicas."""
    placement: list[str] | None = None
    """The pods that were chosen for `spec.replicas`."""
    pool: str | None = None
    """The TritonPool on which the adapter is loaded."""
    store: str | None = None
    """The store that has the revisions of its history."""
    attempt: str | None = None
    """Changes with the spec, the base and the retry annotation, and with it failures are
    forgotten."""
    acknowledged: Acknowledged = Acknowledged()
    """What the operator has already acted on."""
    wave: str | None = None
    """The same for all adapters that have seen the latest change to their base and its builders."""
    failure: Failure | None = None
    """Why this attempt has stopped."""
    rejection: Rejection | None = None
    """The latest abort or failed step. It stands until a retry, or until the spec asks for
    another revision and that serves."""
    earlier_rejections: list[Rejection] | None = None
    """Those before it that still stand, newest first."""
    resolved_at: Time | None = None
    """When the source was last looked at."""
    source_failure: Failure | None = None
    """Why the last look at a followed source came to nothing."""
    background: Failure | None = None
    """How it stands with the builds for new pods and for `prebuildFor`."""
    candidate: Revision | None = None
    """The revision on its way to traffic."""
    progress: Progress | None = None
    """How far the candidate has come."""
    history: list[Revision] = []
    """Revisions that have served, newest first."""
    rollouts: list[Rollout] = []
    """The latest rollouts with their outcomes, newest first."""
    replicas: list[AdapterReplica] = []
    """What each running pod that should have the adapter, or still has it, serves."""
    memory: dict[str, int] = {}
    """The bytes that each Triton model counts as, while it is wanted or loaded."""
    drains: list[Drain] = []
    """Pods that are out of the traffic, to be unloaded or to swap without room for two copies."""
    faults: list[Fault] = []
    """Steps that failed on a pod."""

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
        """The candidate has served before, and was not undone."""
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
    columns = (
        Column("Base", ".spec.baseModel"),
        READY_COLUMN,
        PHASE_COLUMN,
        Column("Serving", ".status.serving"),
        Column("Target", ".status.target"),
        Column("Pods", ".status.pods"),
        AGE_COLUMN,
        Column("Digest", ".status.history[0].recipe.adapter", wide=True),
        MESSAGE_COLUMN,
    )

    spec: AdapterSpec
    """The adapter to serve."""
    status: AdapterStatus = AdapterStatus()
    """What Triton reports as serving, and how the rollout stands."""
