"""What the pipeline asks of a backend's `build.py`, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from triton_lora.api.adapter import DeviceMemory
from triton_lora.api.recipe import (
    EngineSettings,
    Fit,
    MergeOptions,
    Precision,
    Recipe,
    Target,
    Task,
)
from triton_lora.builder.bases import Base
from triton_lora.identity.manifests import EngineFacts
from triton_lora.identity.names import Member
from triton_lora.identity.signature import Signature
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.precision.survival import Survival
from triton_lora.lora.stack import Entry, plan_stack
from triton_lora.verification.generations import judge_generations
from triton_lora.verification.probes import Probe, Probes


@dataclass(frozen=True)
class Candidate:
    """An adapter that has not been checked yet, and how its user wants it served."""

    base: Base
    adapter: Path
    options: MergeOptions
    engine: EngineSettings
    task: Task | None = None
    """Detected if None."""
    mode: Literal["Runtime"] | None = None
    further: Sequence[Entry] = ()
    """The rest of its stack."""
    scale_per_request: bool = False

    @property
    def stack(self) -> list[Entry]:
        return [Entry(self.adapter, self.options), *self.further]

    def plan(self) -> MergePlan:
        return plan_stack(self.stack, self.base.index)


@dataclass(frozen=True)
class BuildInputs:
    """What one artifact is made from. The callables run only if the backend needs them."""

    recipe: Recipe
    target: Target
    base: Base
    adapter: Callable[[str], Path]
    """Returns the files of the adapter with this digest."""
    export: Callable[[], Path]
    """Returns the folder of the base's ONNX export."""
    read_timings: Callable[[], bytes] = bytes
    """Returns the compiler's cache from earlier builds of this base and target."""
    write_timings: Callable[[bytes], None] = lambda timings: None

    def plan(self) -> MergePlan:
        named = (self.recipe, *(self.recipe.stack or ()))
        return plan_stack(
            [Entry(self.adapter(e.adapter), e.options) for e in named], self.base.index
        )


@dataclass(frozen=True)
class Built:
    files: dict[str, Path]
    """By their names in Triton's version folder. An unchanged one lies in the export or base."""
    signature: Signature
    probes: Probes
    toolchain: dict[str, str] = field(default_factory=dict)
    """The versions of the libraries that made it."""
    from_base: str | None = None
    """A subfolder of the base that also belongs in the version folder. A Job never downloads it."""
    survival: Survival | None = None
    """How much of a merged update is left after rounding."""
    device_memory: DeviceMemory | None = None
    llm: EngineFacts | None = None
    task_id: int | None = None
    members: dict[Member, Signature] | None = None

    @property
    def inconclusive(self) -> bool:
        """Whether it has probes that cannot show the adapter. A shared engine has none."""
        right = [probe.expected for probe in self.probes.requests]
        return bool(right) and not judge_generations(self.probes, right).conclusive


class Launch(NamedTuple):
    """What goes before `tritonserver` on its command line, and the variables that it needs."""

    launcher: Sequence[str] = ()
    environment: Mapping[str, str] = {}


class Builder:
    """A backend's build steps. Those that run in NVIDIA's images must not load torch."""

    def require_precision(self, stated: Precision | None, setting: str) -> None:
        """Refuses a type that the backend cannot compute in. `setting` is where it was given."""

    def require_toolchain(self, target: Target) -> None:
        """Refuses, before any download or export, if this machine cannot build for the target."""

    def check_fit(self, candidate: Candidate) -> tuple[Fit, list[str]]:
        """Returns what the adapter needs of its base, and notes for the user, or refuses it."""
        raise NotImplementedError

    def read_samples(self, candidate: Candidate, fit: Fit, path: Path) -> list[Probe]:
        """Reads the user's samples, and refuses those that the built model could not be sent."""
        raise NotImplementedError

    def build(self, inputs: BuildInputs, out: Path) -> Built:
        """Makes one artifact, with its new files in the empty folder `out`."""
        raise NotImplementedError

    def launch(self, engines: Sequence[EngineFacts]) -> Launch:
        """Returns how to start a Triton that serves these engines without the operator."""
        return Launch()


def files_in(parent: Path, folder: str) -> dict[str, Path]:
    """Returns a subfolder's files by their paths from `parent`, as `Built.files` has them."""
    paths = sorted((parent / folder).rglob("*"))
    return {path.relative_to(parent).as_posix(): path for path in paths if path.is_file()}
