"""What a reconcile has observed. Decisions depend on this and on the time alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from triton_lora.api.adapter import DeviceMemory, LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import Failure
from triton_lora.api.model import Json
from triton_lora.api.pool import TritonPool
from triton_lora.api.recipe import Target
from triton_lora.api.rollout import Counters
from triton_lora.backends.registry import Defaults
from triton_lora.decide.actions import ReplicaAction
from triton_lora.decide.capacity.demand import Wait
from triton_lora.identity.jobs import JobResult
from triton_lora.identity.manifests import Artifact, Bundle, EngineFacts


@dataclass(frozen=True)
class JobView:
    name: str
    attempt: str
    """The attempt of this owner that last asked for it."""
    result: JobResult | None = None
    """Set once it is final: a success, a refusal, or the last of the Job's tries."""
    waiting: Failure | None = None
    """Why its pod does not run."""
    running: bool = False
    gave_up: bool = False
    """It has used up its retries, which does not mean that its input is wrong."""
    uid: str = ""
    step: str = ""


@dataclass(frozen=True)
class ReplicaView:
    """One pod, whatever adapters it holds."""

    pod: str
    incarnation: str
    address: str | None = None
    """None until Triton's container runs."""
    target: Target | None = None
    """None until the pod is on a node."""
    pod_ready: bool = False
    problem: Failure | None = None
    """Why its Triton cannot be read or controlled."""
    admitted: bool = False
    filling: bool = False
    """Its sidecar is loading the pool's record, so the operator leaves it alone."""
    serves: frozenset[str] = frozenset()
    """The names of all that is loaded, as last read."""
    node: str | None = None
    budget: int | None = None
    """The bytes that all adapters may take together."""
    runtime_class: str | None = None
    evacuating: bool = False
    container: Json | None = None
    """Triton's container, if the pod could be read. Its command can limit what loads."""
    gpu_label: str | None = None
    """The node's label that names its GPU."""
    asks_for_gpu: bool = False
    on_cpu: bool = False
    """It asks for a GPU, and its Triton has put one of our models on the CPU."""
    other_http_port: int | None = None
    """Where its Triton takes HTTP calls, if the pod shows that nothing listens on the pool's."""

    @property
    def uid(self) -> str:
        return self.incarnation.partition("/")[0]

    @property
    def controllable(self) -> bool:
        return self.address is not None and self.problem is None

    @property
    def in_service(self) -> bool:
        """It gets traffic, or is about to."""
        return self.pod_ready or (self.admitted and self.controllable)


AliasState = Literal["unknown", "settled", "overdue", "withdrawing", "foreign"]
"""How sure it is where an adapter's name leads on a replica.

unknown: this process has not switched it, so a switch by the previous leader could still land.
settled: our last switch has returned.
overdue: our last switch got no answer, and could still land.
withdrawing: it is being unloaded.
foreign: a model that we did not load has the name.
"""


@dataclass(frozen=True)
class LoadedModels:
    """What one replica has loaded of one adapter."""

    alias: str | None = None
    """The model that the adapter's name leads to. It stays as it was until a switch has ended."""
    alias_revision: str | None = None
    alias_state: AliasState = "unknown"
    switching_to: str | None = None
    switched_at: datetime | None = None
    loaded: frozenset[str] = frozenset()
    verified: frozenset[tuple[str, str]] = frozenset()
    """Each model with the id of the revision whose probes and samples it has passed."""
    busy: frozenset[str] = frozenset()
    """Models with an action under way."""
    counters: Counters = field(default_factory=Counters)
    called_at: datetime | None = None
    """When the count of requests to the adapter's name was last seen to move."""
    read_at: datetime | None = None

    @property
    def answers(self) -> bool:
        return self.alias is not None and self.alias_state != "withdrawing"


@dataclass(frozen=True)
class Reservation:
    """Bytes of one pod's budget."""

    steady: int = 0
    """The bytes for one revision of each adapter."""
    peak: int = 0
    """The bytes with the second copies of rollouts and rollback windows."""
    short: bool = False
    """An adapter is waiting for others to unload their second copies."""
    engines: Mapping[str, int] = field(default_factory=dict)
    """The bytes of each shared engine. A sum over adapters counts each engine once."""

    def with_engines(self, engines: Mapping[str, int]) -> "Reservation":
        """Adds to a sum the engines that it does not count yet."""
        more = sum(size for name, size in engines.items() if name not in self.engines)
        return Reservation(
            self.steady + more, self.peak + more, self.short, {**engines, **self.engines}
        )


@dataclass(frozen=True)
class Reservations:
    """One adapter's reservations, or the sum of several."""

    by_pod: Mapping[str, Reservation] = field(default_factory=dict)
    waiting: Wait | None = None
    """Set while it is waiting for memory, or for its turn to drain a pod."""
    unreadies: bool = False
    """It has taken a pod out of the pool's traffic."""


@dataclass(frozen=True)
class PoolView:
    resource: TritonPool
    replicas: Sequence[ReplicaView] = ()
    store_problem: Failure | None = None
    selector_problem: Failure | None = None
    terminating: Sequence[ReplicaView] = ()
    """Pods that are being deleted, and answer until they stop."""


Blame = Literal["artifact", "unclear", "store", "stale", "memory"]
"""What a failure is put down to. `stale`: the store has lost the upload that the model is named
after. `artifact`: the model itself, so the failure is final."""


@dataclass(frozen=True)
class ActionResult:
    """How an action on a replica ended. An action reports in no other way."""

    action: ReplicaAction
    incarnation: str
    failure: Failure | None = None
    blame: Blame = "unclear"
    alias_state: AliasState | None = None
    """Set where the action has reloaded or unloaded the alias."""

    @property
    def succeeded(self) -> bool:
        return self.failure is None and self.blame != "stale"


@dataclass(frozen=True)
class Stored:
    """An export or an artifact that the store has."""

    upload: str
    inconclusive: bool = False
    job: str | None = None
    size: int | None = None
    tensors: tuple[str, ...] | None = None
    llm: EngineFacts | None = None
    task_id: int | None = None
    labels: str | None = None
    device_memory: DeviceMemory | None = None

    @classmethod
    def of(cls, bundle: Bundle) -> "Stored":
        if not isinstance(bundle, Artifact):
            return cls(bundle.upload)
        return cls(
            bundle.upload,
            bundle.inconclusive,
            bundle.job,
            sum(file.size for file in bundle.files.values()),
            bundle.signature.describe(),
            bundle.llm,
            bundle.task_id,
            bundle.signature.describe_labels(),
            bundle.device_memory,
        )


@dataclass(frozen=True)
class Wave:
    """The Jobs and the other adapters of an adapter's base."""

    running: Mapping[str, str]
    """The step of each Job that has not ended."""
    adapters: Sequence[LoraAdapter] = ()


@dataclass(frozen=True)
class BaseObservation:
    base: BaseModel
    pool: PoolView | None
    jobs: Mapping[str, JobView] = field(default_factory=dict)
    stored: frozenset[str] = frozenset()
    """The digests of bases that were looked up in the store, and found."""
    secrets: str | None = None
    """Changes with any of the Jobs' Secrets."""
    missing: frozenset[str] | None = None
    """The paths of its needs that the store lacks. None if the store was not asked."""


@dataclass(frozen=True)
class AdapterObservation:
    adapter: LoraAdapter
    base: BaseModel | None
    pool: PoolView | None
    """The pool that holds the adapter, or else its base's."""
    loaded_models: Mapping[str, LoadedModels] = field(default_factory=dict)
    """By pod."""
    jobs: Mapping[str, JobView] = field(default_factory=dict)
    uploads: Mapping[str, Stored | Failure | None] = field(default_factory=dict)
    """By artifact or export key: the upload in the store, why it is unreadable, or None where
    there is none. A key that is absent was not looked up."""
    results: Sequence[ActionResult] = ()
    defaults: Defaults = field(default_factory=Defaults)
    wave: Wave | None = None
    """Looked up only where a Job is about to be started."""
    others: Reservations = field(default_factory=Reservations)
    """The sum over the pool's other adapters."""
    service_problem: Failure | None = None
    base_names: Sequence[str] = ()
    """Those of the namespace. They are looked up only where the adapter's own is missing."""
    missing: frozenset[str] | None = None
    """The paths of its needs that the store lacks. None if the store was not asked."""
    secrets: str | None = None
    """Changes with any of the Jobs' Secrets."""
