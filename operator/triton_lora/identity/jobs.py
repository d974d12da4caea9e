"""What the operator asks of a Job, and what the Job answers.

The request travels in an environment variable and the result in the container's termination
message, so that a Job needs no API token and can report that the store is down.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from triton_lora.api.conditions import Failure
from triton_lora.api.model import Model
from triton_lora.api.pool import StoreSpec
from triton_lora.api.recipe import (
    ONNX_BACKENDS,
    EngineSettings,
    Fit,
    MergeOptions,
    Recipe,
    Stacked,
    Target,
    Task,
)
from triton_lora.api.sources import Source, SourceAccess

JOB_FORMAT = 2
REQUEST_VARIABLE = "TRITON_LORA_REQUEST"
NAME_VARIABLE = "TRITON_LORA_JOB"
CACHE_VARIABLE = "TRITON_LORA_CACHE"
# Not 1 or 2, with which Python and its argument parsers report their own failures.
REFUSED_EXIT_CODE = 3
# The kubelet cuts a termination message off here.
RESULT_BYTES = 4096


Role = str
"""What a Secret or a volume is for: `store`, `source`, `samples`, or an entry of the stack."""


def stack_role(number: int) -> Role:
    return f"stack{number}"


def secret_prefix(role: Role) -> str:
    """Returns the prefix of a Secret's variables, which keeps a key from setting LD_PRELOAD."""
    return f"TRITON_LORA_{role.upper()}_"


def volume_variable(role: Role) -> str:
    return f"TRITON_LORA_VOLUME_{role.upper()}"


class Fetch(Model):
    source: Source
    access: SourceAccess
    allowed: list[str] | None = None
    """The prefixes that a redirect must stay in."""


class SnapshotStep(Model):
    """Copy a base model into the store."""

    name: Literal["snapshot"] = "snapshot"
    fetch: Fetch
    completes: str | None = None
    """The digest of a snapshot from a lower SOURCE_RULES. It stays unless files are missing."""
    room: int | None = None
    """The bytes that it may download. For a larger source it answers with `needs_room`."""


class HubModel(Model):
    uri: str
    endpoint: str | None = None


class StackedFetch(Model):
    fetch: Fetch
    pinned: str | None = None
    pinned_at: Source | None = None
    options: MergeOptions


class InspectStep(Model):
    """Check an adapter against its base and copy it into the store."""

    name: Literal["inspect"] = "inspect"
    fetch: Fetch
    pinned: str | None = None
    """The digest that this source is already pinned to."""
    pinned_at: Source | None = None
    """Where to fetch the pinned files if the store has lost them."""
    completion: Fetch | None = None
    """The source of files pinned under a lower SOURCE_RULES, which may have missed some."""
    rejected: list[str] | None = None
    """Rejected digests from a lower SOURCE_RULES. The Job reports one that the source extends."""
    samples: Fetch | None = None
    keeps_samples: bool | None = None
    """The revision has samples in the store, so none are fetched."""
    base: str
    must_be_trained_on: HubModel | None = None
    """The base, if it is on a Hub and the manifest requires an adapter that was trained on it."""
    options: MergeOptions
    task: Task | None = None
    engine: EngineSettings
    mode: Literal["Runtime"] | None = None
    stack: list[StackedFetch] | None = None
    scale_per_request: bool | None = None

    @property
    def packs(self) -> bool:
        """Whether the Job also packs the factors, so that an update takes a single Job."""
        return self.mode is not None and self.engine.backend in ONNX_BACKENDS

    def recipe(self, result: "JobResult") -> Recipe:
        assert result.digest
        assert result.fit
        pairs = zip(result.stack or (), self.stack or (), strict=True)
        return Recipe(
            base=self.base,
            adapter=result.digest,
            options=self.options,
            fit=result.fit,
            engine=self.engine,
            mode=self.mode,
            stack=[Stacked(adapter=digest, options=e.options) for digest, e in pairs] or None,
            scale_per_request=self.scale_per_request,
        )


class ExportStep(Model):
    """Export a base to ONNX, for all adapters that need the same graph."""

    name: Literal["export"] = "export"
    recipe: Recipe


class BuildStep(Model):
    name: Literal["build"] = "build"
    recipe: Recipe
    target: Target


Step = SnapshotStep | InspectStep | ExportStep | BuildStep


def _format_for(given: dict[str, Any]) -> int:
    """Returns 2 only for a stack or for factors, which an earlier builder would leave out."""
    step = given.get("step")
    if isinstance(step, InspectStep):
        return 2 if step.stack or step.packs else 1
    return (
        2 if isinstance(step, BuildStep) and (step.recipe.stack or step.recipe.takes_factors) else 1
    )


class JobRequest(Model):
    store: StoreSpec
    step: Annotated[Step, Field(discriminator="name")]
    format: int = Field(default_factory=_format_for)


class JobResult(Model):
    format: int = 1
    failure: Failure | None = None
    digest: str | None = None
    resolved: str | None = None
    completed_from: str | None = None
    unconfirmed: bool | None = None
    fit: Fit | None = None
    stack: list[str] | None = None
    """The digests of the stack."""
    pins: dict[str, str] | None = None
    """The commits that the stack and the samples were fetched from, by digest."""
    packed: bool | None = None
    """An inspect Job has stored an artifact, which names its log."""
    samples_digest: str | None = None
    samples_key: str | None = None
    size: int | None = None
    parameters: int | None = None
    needs_room: int | None = None
    notes: list[str] = []
