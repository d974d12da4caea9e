"""What a decision can ask for."""

from dataclasses import dataclass

from triton_lora.api.adapter import Build, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.recipe import Backend, Recipe, Target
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
    """That of the pods it is for. Where NVIDIA's runtime is not the default, it gives the GPU."""


@dataclass(frozen=True)
class RunJob:
    """A Job that should exist. Any other unfinished Job of the same owner is given up."""

    name: str
    request: JobRequest
    base: BaseModel
    node: BuildNode | None = None
    background: bool = False
    """No replica that gets traffic is waiting for it."""
    rebuilds: tuple[Recipe, Target] | None = None
    """Set where it is part of a wave."""


@dataclass(frozen=True)
class ModelRef:
    name: str
    revision: Revision
    build: Build


@dataclass(frozen=True)
class Stage:
    """Load a model beside what serves, and send it its probes."""

    pod: str
    model: ModelRef


@dataclass(frozen=True)
class Switch:
    """Point the adapter's name at a staged model."""

    pod: str
    model: ModelRef
    has_served: bool = False
    """The name goes back to a model that has served on this pod, which must not need the store."""


@dataclass(frozen=True)
class Unload:
    pod: str
    model: str


@dataclass(frozen=True)
class Withdraw:
    """Take the adapter's name away: after a drain, or with nothing good to point it at."""

    pod: str
    model: str


@dataclass(frozen=True)
class MakeUnready:
    """Unload the marker, so that the pod turns unready and leaves the pool's Service."""

    pod: str
    model: str


ReplicaAction = Stage | Switch | Unload | Withdraw | MakeUnready


def model_name(action: ReplicaAction) -> str:
    return action.model if isinstance(action.model, str) else action.model.name
