"""A plan, as `-o json` prints it."""

from typing import Literal

from triton_lora.api.model import Model
from triton_lora.decide.prediction.builds import PlannedBuild
from triton_lora.decide.prediction.namespace import PodMemory

Action = Literal["create", "update", "affected", "unchanged"]


class Problem(Model):
    subject: str
    reason: str
    message: str


class Change(Model):
    field: str
    old: str
    new: str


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
