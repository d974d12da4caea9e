"""What the operator asks of a Job, and what the Job answers.

The request travels in an environment variable and the result in the container's termination
message, so that a Job needs no API token and can report that the store is down.
"""

from typing import Annotated, Literal

from pydantic import Field

from triton_lora.api.conditions import Failure
from triton_lora.api.model import Model
from triton_lora.api.pool import StoreSpec
from triton_lora.api.recipe import EngineSettings, Fit, MergeOptions, Recipe, Target, Task
from triton_lora.api.sources import Source, SourceAccess

JOB_FORMAT = 1
REQUEST_VARIABLE = "TRITON_LORA_REQUEST"
NAME_VARIABLE = "TRITON_LORA_JOB"
CACHE_VARIABLE = "TRITON_LORA_CACHE"
# Not 1 or 2, with which Python and its argument parsers report their own failures.
REFUSED_EXIT_CODE = 3
# The kubelet cuts a termination message off here.
RESULT_BYTES = 4096


Role = Literal["store", "source", "samples"]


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


class InspectStep(Model):
    """Check an adapter against its base and copy it into the store."""

    name: Literal["inspect"] = "inspect"
    fetch: Fetch
    pinned: str | None = None
    """The digest that this source is already pinned to."""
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


class ExportStep(Model):
    """Export a base to ONNX, for all adapters that need the same graph."""

    name: Literal["export"] = "export"
    recipe: Recipe


class BuildStep(Model):
    name: Literal["build"] = "build"
    recipe: Recipe
    target: Target


Step = SnapshotStep | InspectStep | ExportStep | BuildStep


class JobRequest(Model):
    format: int = JOB_FORMAT
    store: StoreSpec
    step: Annotated[Step, Field(discriminator="name")]


class JobResult(Model):
    format: int = JOB_FORMAT
    failure: Failure | None = None
    digest: str | None = None
    resolved: str | None = None
    completed_from: str | None = None
    unconfirmed: bool | None = None
    fit: Fit | None = None
    samples_digest: str | None = None
    samples_key: str | None = None
    size: int | None = None
    parameters: int | None = None
    needs_room: int | None = None
    notes: list[str] = []
