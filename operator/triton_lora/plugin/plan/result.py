"""A plan, as `-o json` prints it."""

from typing import Literal

from triton_lora.api.model import Model
from triton_lora.api.recipe import Target

Action = Literal["create", "update", "affected", "unchanged"]
Need = Literal["build", "history", "store", "shared", "unknown"]


class Problem(Model):
    subject: str
    reason: str
    message: str


class Change(Model):
    field: str
    old: str
    new: str


class PlannedBuild(Model):
    target: Target
    need: Need
    message: str


class PlannedObject(Model):
    kind: str
    namespace: str
    name: str
    action: Action
    changes: list[Change] = []
    revision: str | None = None
    """Absent until the bytes are known."""
    jobs: list[str] = []
    """The snapshot, inspect and export Jobs that are sure to run."""
    builds: list[PlannedBuild] = []
    notes: list[str] = []


class PodMemory(Model):
    """In bytes."""

    namespace: str
    pool: str
    pod: str
    budget: int | None
    now: int
    after: int
    peak: int
    """With the old revision of every adapter that changes still loaded."""
    estimated: list[str] = []
    """Adapters that are counted at the size of another model of the same base and engine."""
    unknown: list[str] = []
    """Adapters that are not counted."""


class Totals(Model):
    builds: int
    cache_hits: int
    unknown_builds: int


class Plan(Model):
    ok: bool
    totals: Totals
    objects: list[PlannedObject]
    memory: list[PodMemory]
    problems: list[Problem]
    notes: list[str]
