"""An adapter's place on one replica: what is there, set against what the revisions need."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from triton_lora.api.adapter import AdapterStatus, Build, Fault, Revision
from triton_lora.api.conditions import Failure
from triton_lora.api.pool import PoolSpec
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.faults import is_spent
from triton_lora.decide.observation import (
    AdapterObservation,
    Defaults,
    Holding,
    PoolView,
    ReplicaView,
)
from triton_lora.decide.targets import engine_target


@dataclass(frozen=True)
class Seat:
    replica: ReplicaView
    holding: Holding
    faults: Sequence[Fault]
    pool: PoolSpec
    defaults: Defaults

    @property
    def pod(self) -> str:
        return self.replica.pod

    @property
    def active(self) -> bool:
        """It gets traffic and does as we say, so a rollout waits for it."""
        return self.replica.in_service and self.replica.controllable

    def build(self, revision: Revision | None) -> Build | None:
        if revision is None:
            return None
        target = engine_target(self.replica.target, revision.recipe, self.pool, self.defaults)
        return revision.build_for(target)

    def model(self, revision: Revision | None) -> ModelRef | None:
        build = self.build(revision)
        if revision and build and build.model:
            return ModelRef(build.model, revision, build)
        return None

    def points_at(self, revision: Revision | None) -> bool:
        model = self.model(revision)
        return model is not None and self.holding.front == model.name

    def serves(self, revision: Revision | None) -> bool:
        """Read back, with no flip of ours that could yet change it."""
        holding = self.holding
        steady = holding.flipping in (None, holding.front) and holding.flip_state != "overdue"
        return self.replica.controllable and steady and self.points_at(revision)

    def has_staged(self, revision: Revision) -> bool:
        model = self.model(revision)
        return self.points_at(revision) or bool(model and model.name in self.holding.verified)

    def fault(self, revision: Revision | None) -> Fault | None:
        model = self.model(revision)
        return next((each for each in self.faults if model and each.model == model.name), None)

    def may_try(self, revision: Revision | None, now: datetime) -> bool:
        fault = self.fault(revision)
        return fault is None or (fault.retry_at is not None and fault.retry_at <= now)

    def obstacle(self, revision: Revision | None) -> Failure | None:
        """Why this revision cannot serve here, however long we wait."""
        if revision is None:
            return None
        if self.holding.foreign:
            return Failure(
                reason="NameTaken",
                message=f"Pod {self.pod} has a model of this name that the operator did not "
                "load: unload it, or give the adapter another name.",
            )
        if (build := self.build(revision)) and build.failure:
            return build.failure
        if (fault := self.fault(revision)) and is_spent(fault):
            return Failure(reason=fault.reason, message=fault.message)
        return None


def seats_of(seen: AdapterObservation, pool: PoolView, status: AdapterStatus) -> list[Seat]:
    return [
        Seat(
            replica,
            seen.holdings.get(replica.pod, Holding()),
            [fault for fault in status.faults if fault.pod == replica.pod],
            pool.resource.spec,
            seen.defaults,
        )
        for replica in pool.replicas
    ]
