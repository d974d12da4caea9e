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
# A Secret's keys arrive behind these prefixes, so that none can pose as PATH or LD_PRELOAD.
STORE_SECRET_PREFIX = "TRITON_LORA_STORE_"
SOURCE_SECRET_PREFIX = "TRITON_LORA_SOURCE_"
SOURCE_VOLUME_VARIABLE = "TRITON_LORA_VOLUME"
# Not 1 or 2, with which Python and its argument parsers report their own failures.
REFUSED_EXIT_CODE = 3
# The kubelet cuts a termination message off here.
RESULT_BYTES = 4096


class Fetch(Model):
    source: Source
    access: SourceAccess
    allowed: list[str] | None = None
    """The prefixes that a redirect must stay in."""


class SnapshotStep(Model):
    """Copy a base model into the store."""

    name: Literal["snapshot"] = "snapshot"
    fetch: Fetch


class InspectStep(Model):
    """Check an adapter against its base and copy it into the store."""

    name: Literal["inspect"] = "inspect"
    fetch: Fetch
    pinned: str | None = None
    """The digest that this source already stands for."""
    base: str
    options: MergeOptions
    task: Task | None = None
    engine: EngineSettings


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
    fit: Fit | None = None
    notes: list[str] = []
