"""The Jobs and the actions on replicas that a decision can ask for."""

from dataclasses import dataclass

from triton_lora.api.adapter import Build, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.recipe import Backend, Recipe, Target
from triton_lora.backends.registry import rules_of
from triton_lora.identity.jobs import JobRequest


@dataclass(frozen=True)
class BuildNode:
    """Where a build runs that needs its backend's builder image."""

    backend: Backend | None
    image: str | None
    """None for the operator's own builder."""
    release: str | None
    node_selector: dict[str, str]
    needs_gpu: bool = True
    runtime_class: str | None = None
    """The Triton pods' own. Where NVIDIA's runtime is not the default, it provides the GPU."""


@dataclass(frozen=True)
class RunJob:
    """A Job that should exist. The owner's other unfinished Jobs are cancelled."""

    name: str
    request: JobRequest
    base: BaseModel
    node: BuildNode | None = None
    background: bool = False
    """No replica that gets traffic is waiting for it."""
    rebuilds: tuple[Recipe, Target] | None = None
    """Set if it rebuilds an adapter that already serves. Failures of these can halt the rest."""


@dataclass(frozen=True)
class ModelRef:
    name: str
    revision: Revision
    build: Build

    @property
    def generates_text(self) -> bool:
        return rules_of(self.revision.recipe.engine.backend).generates_text


@dataclass(frozen=True)
class Stage:
    """Load a model beside what serves, and send it its probes."""

    pod: str
    model: ModelRef


@dataclass(frozen=True)
class Switch:
    """Point the adapter's alias at a verified model."""

    pod: str
    model: ModelRef
    has_served: bool = False
    """The model has served on this pod before, so the switch must work without the store."""


@dataclass(frozen=True)
class Unload:
    pod: str
    model: str


@dataclass(frozen=True)
class Withdraw:
    """Unload the adapter's alias: after a drain, or when no good revision is left."""

    pod: str
    model: str


@dataclass(frozen=True)
class MakeUnready:
    """Unload the readiness model, so that the pod leaves the pool's Service."""

    pod: str
    model: str


ReplicaAction = Stage | Switch | Unload | Withdraw | MakeUnready


def model_name(action: ReplicaAction) -> str:
    return action.model if isinstance(action.model, str) else action.model.name
