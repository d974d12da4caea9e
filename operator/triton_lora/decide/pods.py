"""An adapter on one pod: what is loaded there, set against what its revisions need."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from triton_lora.api.adapter import AdapterReplica, AdapterStatus, Build, Drain, Fault, Revision
from triton_lora.api.conditions import Failure
from triton_lora.api.pool import PoolSpec
from triton_lora.api.recipe import ANY_TARGET, Target
from triton_lora.backends.registry import Defaults, rules_of
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.build.targets import engine_target
from triton_lora.decide.capacity.gpus import GKE_LABEL
from triton_lora.decide.capacity.memory import memory_by_model, shared_engine
from triton_lora.decide.observation import (
    AdapterObservation,
    LoadedModels,
    PoolView,
    ReplicaView,
    Reservation,
)
from triton_lora.decide.rollout.faults import is_for_memory, is_spent

Role = Literal["unchosen", "standby", "silent", "active"]
"""What a pod is to an adapter, whatever it has loaded.

unchosen: `spec.replicas` has put the adapter on other pods.
standby: the adapter belongs here, but the pod gets no traffic yet.
silent: it gets traffic, but does not answer the operator.
active: it gets traffic, or is out of it only for our drain. A rollout waits for these.
"""

PodState = Literal["unreachable", "unbuilt", "serving", "busy", "verified", "unverified"]
"""How far a revision has come on a pod. It determines the next action there.

unreachable: Triton cannot be read or controlled.
unbuilt: the store has no model for this pod's target.
serving: the alias was read back, and no switch of ours could still change it.
busy: an action that concerns it is under way.
verified: it is loaded and has passed its probes, so the alias may switch to it.
unverified: it has to be loaded, or probed again.
"""

_NOTHING_LOADED, _NOTHING_RESERVED = LoadedModels(), Reservation()


class _Entry(NamedTuple):
    revision: Revision
    """Held so that Python cannot reuse its `id()`, which is the cache's key."""
    target: Target | None
    build: Build | None
    model: ModelRef | None


class Catalog:
    """What all pods have in common for one decision, such as each revision's model by target."""

    def __init__(self, seen: AdapterObservation, pool: PoolView, status: AdapterStatus) -> None:
        self.status = status
        self.is_store_down = pool.store_problem is not None
        self.memory = memory_by_model(seen, pool, status)
        users = Counter(m for _, m in {(r.id, b.model) for r in status.revisions for b in r.builds})
        self.reused = {model for model, count in users.items() if count > 1}
        """The models of revisions that differ only in their samples."""
        self._pool: PoolSpec = pool.resource.spec
        self._defaults: Defaults = seen.defaults
        self._entries: dict[tuple[int, int], _Entry] = {}

    def entry(self, revision: Revision, replica: ReplicaView) -> _Entry:
        # A decision asks hundreds of times, and comparing revisions costs more than it saves.
        key = (id(revision), id(replica.target))
        if key not in self._entries:
            target = engine_target(replica.target, revision.recipe, self._pool, self._defaults)
            build = build_on(replica.target, replica.gpu_label, revision, target)
            model = ModelRef(build.model, revision, build) if build and build.model else None
            self._entries[key] = _Entry(revision, target, build, model)
        return self._entries[key]


def build_on(
    server: Target | None, gpu_label: str | None, revision: Revision, target: Target | None
) -> Build | None:
    """What 0.2 stored under another target goes on serving where it did."""
    build = revision.build_for(target)
    if target == ANY_TARGET:
        builds = (revision.build_for(server), *revision.builds)
        return next((each for each in builds if each and each.model), build)
    if build is None and target and gpu_label == GKE_LABEL:
        # 0.2 knew no GPU type on GKE. Its engine serves until the one for the type is built.
        untyped = revision.build_for(target.replace(gpu=None))
        return untyped if untyped and untyped.model else None
    return build


@dataclass(frozen=True)
class AdapterPod:
    replica: ReplicaView
    role: Role
    models: LoadedModels
    faults: Sequence[Fault]
    others: Reservation
    """What the pool's other adapters reserve here."""
    report: AdapterReplica | None
    """As stored in status, like `drain`. Only what is stored survives a crash."""
    drain: Drain | None
    engines: Mapping[str, int]
    """The shared engines that the adapter's models here lead to. `others` includes them."""
    catalog: Catalog

    @property
    def name(self) -> str:
        return self.replica.pod

    @property
    def placed(self) -> bool:
        """Whether the adapter has `spec.replicas`, and so is called through its own Service."""
        return self.catalog.status.placement is not None

    @property
    def memory(self) -> Mapping[str, int]:
        """The bytes that each of the adapter's models takes."""
        return self.catalog.memory

    def state(self, revision: Revision | None) -> PodState:
        model, models = self.model(revision), self.models
        if not self.replica.controllable:
            return "unreachable"
        if model is None:
            return "unbuilt"
        is_steady = models.switching_to in (None, models.alias) and models.alias_state != "overdue"
        if is_steady and models.answers and self.points_at(revision) and self._has_engine(model):
            return "serving"
        if models.switching_to or model.name in models.busy:
            return "busy"
        return "verified" if self.has_verified(model.revision) else "unverified"

    def serves(self, revision: Revision | None) -> bool:
        return self.state(revision) == "serving"

    def build(self, revision: Revision | None) -> Build | None:
        return self.catalog.entry(revision, self.replica).build if revision else None

    def model(self, revision: Revision | None) -> ModelRef | None:
        return self.catalog.entry(revision, self.replica).model if revision else None

    def points_at(self, revision: Revision | None) -> bool:
        model, current = self.model(revision), self.catalog.status.current
        if model is None or self.models.alias != model.name:
            return False
        named = self.models.alias_revision or (current and current.id)
        return model.name not in self.catalog.reused or named == model.revision.id

    def has_verified(self, revision: Revision) -> bool:
        if (model := self.model(revision)) is None or not self._has_engine(model):
            return False
        # A restarted operator probes again, but the probes are in the store, and a failed canary
        # must not keep its traffic until that is back.
        is_new = all(each.id != revision.id for each in self.catalog.status.history)
        has_new_samples = is_new and model.name in self.catalog.reused
        is_trusted = bool(self.catalog.is_store_down or model.build.lost) and not has_new_samples
        is_probed = (model.name, revision.id) in self.models.verified
        return is_probed or (is_trusted and self.can_go_back_to(revision))

    def has_staged(self, revision: Revision) -> bool:
        return (self.points_at(revision) and not self.lacks_engine) or self.has_verified(revision)

    @property
    def served(self) -> frozenset[str]:
        """The loaded models that have answered to the name in this Triton process."""
        recorded = (self.report and self.report.served) or ()
        return self.models.loaded & {*recorded, self.models.alias}

    def can_go_back_to(self, revision: Revision) -> bool:
        model = self.model(revision)
        return model is not None and self.models.answers and model.name in self.served

    def shared_engine(self, revision: Revision | None) -> str | None:
        build = self.build(revision) if revision and revision.recipe.mode else None
        return shared_engine(revision, build) if revision and build else None

    def fault(self, revision: Revision | None) -> Fault | None:
        model = self.model(revision)
        return next((each for each in self.faults if model and each.model == model.name), None)

    @property
    def is_out_of_memory(self) -> bool:
        """A load has failed for that, whatever the budget says."""
        return any(map(is_for_memory, self.faults))

    def may_try(self, revision: Revision | None, now: datetime) -> bool:
        if revision and self._awaits_rebuild(revision):
            return False
        fault = self.fault(revision)
        is_due = fault is None or (fault.retry_at is not None and fault.retry_at <= now)
        return is_due and not (revision and self.unloadable(revision))

    def _awaits_rebuild(self, revision: Revision) -> bool:
        """A model that the store has lost cannot be loaded or probed, only switched back to."""
        is_lost = (build := self.build(revision)) is not None and build.lost
        return bool(is_lost) and not (self.can_go_back_to(revision) and self.has_verified(revision))

    def unloadable(self, revision: Revision) -> Failure | None:
        recipe, container = revision.recipe, self.replica.container
        target = self.catalog.entry(revision, self.replica).target
        if target is None or container is None:
            return None
        return rules_of(recipe.engine.backend).unloadable(recipe, target, self.name, container)

    def obstacle(self, revision: Revision | None) -> Failure | None:
        """Returns why this revision cannot serve here, however long we wait."""
        if revision is None:
            return None
        if self.models.alias_state == "foreign":
            return Failure(
                reason="NameTaken",
                message=f"Pod {self.name} has a model of this name that the operator did not "
                "load: unload it, or give the adapter another name.",
            )
        if (build := self.build(revision)) and build.failure:
            return build.failure
        if (fault := self.fault(revision)) and is_spent(fault):
            return Failure(reason=fault.reason, message=fault.message)
        return self.unloadable(revision)

    @property
    def lacks_engine(self) -> bool:
        """Whether the alias leads to a model whose engine has gone."""
        models = filter(None, map(self.model, self.catalog.status.revisions))
        return any(e.name == self.models.alias and not self._has_engine(e) for e in models)

    def _has_engine(self, model: ModelRef) -> bool:
        """Triton does not know that a revision needs it, and lets anyone unload it."""
        engine = model.build.engine
        return engine is None or engine.model in self.replica.serves


def with_role(pods: Sequence[AdapterPod], *roles: Role) -> list[AdapterPod]:
    return [pod for pod in pods if pod.role in roles]


def adapter_pods(
    seen: AdapterObservation, pool: PoolView, status: AdapterStatus
) -> list[AdapterPod]:
    catalog = Catalog(seen, pool, status)
    reports = {(each.pod, each.incarnation): each for each in seen.adapter.status.replicas}
    drains = {each.pod: each for each in seen.adapter.status.drains}
    engines = {
        build.model: engine
        for revision in status.revisions
        for build in revision.builds
        if (engine := shared_engine(revision, build))
    }

    def on(replica: ReplicaView) -> AdapterPod:
        models = seen.loaded_models.get(replica.pod, _NOTHING_LOADED)
        names = filter(None, map(engines.get, models.loaded | models.busy))
        held = {name: catalog.memory[name] for name in names}
        others = seen.others.by_pod.get(replica.pod, _NOTHING_RESERVED)
        return AdapterPod(
            replica,
            _role(replica, status.placement, replica.pod in drains),
            models,
            [fault for fault in status.faults if fault.pod == replica.pod],
            others.with_engines(held) if held else others,
            reports.get((replica.pod, replica.incarnation)),
            drains.get(replica.pod),
            held,
            catalog,
        )

    return [on(replica) for replica in pool.replicas]


def _role(replica: ReplicaView, placement: Sequence[str] | None, is_drained: bool) -> Role:
    if placement is not None and replica.pod not in placement:
        return "unchosen"
    # A placed adapter's own Service also leads to pods that are not ready.
    is_routable = placement is not None and replica.controllable
    if not (replica.in_service or is_routable or is_drained):
        return "standby"
    return "active" if replica.controllable else "silent"
