"""A plan as `-o json` prints it, and how a namespace's prediction is put into one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.memory import format_size
from triton_lora.api.model import Model
from triton_lora.api.pool import TritonPool
from triton_lora.api.resource import Resource
from triton_lora.decide.prediction.adapter import AdapterPrediction
from triton_lora.decide.prediction.builds import PlannedBuild
from triton_lora.decide.prediction.namespace import PodMemory, Prediction
from triton_lora.decide.state import State, some
from triton_lora.plugin.plan.proposal import Namespace, Problem, Proposed, spec_of, subject_of
from triton_lora.plugin.text import changes, counted

Action = Literal["create", "update", "affected", "unchanged"]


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


@dataclass
class Report:
    objects: list[PlannedObject] = field(default_factory=list)
    memory: list[PodMemory] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_problem(self, resource: Resource, state: State | None) -> None:
        if state is None:
            return
        if state.reason in ("BaseModelNotFound", "PoolNotFound"):
            message = f"It is neither in the files nor in the cluster. {state.message}"
            state = replace(state, message=message)
        subject = subject_of(resource.kind, resource.namespace, resource.name)
        self.problems.append(Problem(subject=subject, reason=state.reason, message=state.message))

    def add_prediction(self, space: Namespace, prediction: Prediction) -> None:
        self.memory += prediction.memory
        self.objects += [_planned(pool) for pool in space.pools.values() if pool.is_listed]
        for name, base in space.bases.items():
            pool, predicted = space.pools.get(base.after.spec.pool), prediction.bases[name]
            is_affected = base.is_changed or bool(pool and pool.is_changed)
            jobs = ["snapshot"] if is_affected and predicted.needs_snapshot else []
            self.add_problem(base.after, predicted.obstacle if is_affected else None)
            if base.is_listed or jobs:
                notes = _wave(base, prediction)
                self.objects.append(_planned(base, bool(jobs), notes).replace(jobs=jobs))
        for name, adapter in space.adapters.items():
            described = _planned(adapter)
            if found := prediction.adapters.get(name):
                self.add_problem(adapter.after, found.obstacle)
                described = _described(adapter, found)
            if adapter.is_listed or described.action != "unchanged":
                self.objects.append(described)
        for pool in space.affected_pools():
            pods = [each for each in prediction.memory if each.pool == pool.after.name]
            self.add_problem(pool.after, _over_budget(pool, pods))
            if not pods:
                self.notes.append(
                    f"The TritonPool {pool.after.name} has no pod on a node, so its builds and "
                    "memory are unknown."
                )

    def plan(self) -> Plan:
        needs = [build.need for each in self.objects for build in each.builds]
        return Plan(
            ok=not self.problems,
            totals=Totals(
                builds=needs.count("build"),
                cache_hits=needs.count("history") + needs.count("store"),
                unknown_builds=needs.count("unknown"),
            ),
            objects=self.objects,
            memory=self.memory,
            problems=self.problems,
            notes=self.notes,
        )


def _over_budget(pool: Proposed[TritonPool], pods: list[PodMemory]) -> State | None:
    """Finds a budget that the change makes too small for what is loaded.

    The operator unloads nothing for that, so no decision reports it.
    """
    before = pool.before and pool.before.spec.memory_budgets
    has_new_budget = before != pool.after.spec.memory_budgets
    over = [
        e for e in pods if e.budget and e.after > e.budget and (has_new_budget or e.after > e.now)
    ]
    if not over:
        return None
    message = (
        f"Adapters would take {format_size(over[0].after)} of a budget of "
        f"{format_size(over[0].budget or 0)} on {some([each.pod for each in over])}."
    )
    return State("stalled", "NoRoom", message)


def _wave(base: Proposed[BaseModel], prediction: Prediction) -> list[str]:
    count = sum(
        each.is_update and each.seen.adapter.spec.base_model == base.after.name
        for each in prediction.adapters.values()
    )
    if not (base.is_changed and count):
        return []
    parallel = counted(base.after.spec.build.max_parallel, "build")
    return [
        f"A wave rolls {counted(count, 'adapter')} out again, with at most {parallel} at a time."
    ]


def _planned(
    proposed: Proposed[Any], is_affected: bool = False, notes: Sequence[str] = ()
) -> PlannedObject:
    after, before = proposed.after, proposed.before
    action: Action = "affected" if is_affected else "unchanged"
    if proposed.is_changed:
        action = "update" if before else "create"
    differences = changes(spec_of(before), spec_of(after)) if before else []
    return PlannedObject(
        kind=after.kind,
        namespace=after.namespace,
        name=after.name,
        action=action,
        changes=[Change(field=field, old=old, new=new) for field, old, new in differences],
        notes=[*proposed.notes, *notes],
    )


def _described(adapter: Proposed[LoraAdapter], found: AdapterPrediction) -> PlannedObject:
    status, notes = found.status, list(_notes(adapter.after, found))
    has_new_target = status.candidate and status.candidate.id != adapter.after.status.target
    has_work = found.jobs or found.builds or status.under_way or has_new_target
    planned = _planned(adapter, bool(has_work or (notes and not found.earlier_failure)), notes)
    return planned.replace(revision=found.revision, jobs=found.jobs, builds=found.builds)


def _notes(adapter: LoraAdapter, found: AdapterPrediction) -> Iterator[str]:
    if failure := found.earlier_failure:
        yield f"It would stay stalled ({failure.reason}). {failure.message}"
    if found.reuses_model:
        yield "Only the samples change, so they are checked on the model that is already loaded."
    if found.steps:
        is_manual = any(each.pause and each.pause.duration is None for each in found.steps)
        promotion = ", and waits to be promoted" if is_manual else ""
        yield f"It takes {counted(len(found.steps), 'step')}{promotion}."
    elif found.is_update and found.status.is_going_back:
        yield "It is a rollback, which skips the steps."
    if found.status.under_way and adapter.spec.suspend:
        yield "It is suspended, so this waits until it is resumed."
    for failure in dict.fromkeys(found.not_prebuilt):
        yield f"It cannot be prebuilt ({failure.reason}). {failure.message}"
    if found.placement and found.placement != adapter.status.placement:
        yield f"It would be placed on {some(found.placement)}."
    if found.drained:
        yield f"Two copies do not fit on {some(found.drained)}, so each is drained for the switch."
