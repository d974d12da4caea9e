"""The plan for one namespace: each object's part, and then each pool's memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from triton_lora.api.adapter import LoraAdapter, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.pool import TritonPool
from triton_lora.api.resource import Resource
from triton_lora.backends.registry import Defaults
from triton_lora.decide.observation import AdapterObservation, PoolView
from triton_lora.decide.rollout.policy import policy_of
from triton_lora.decide.state import State
from triton_lora.plugin.plan.builds import Provision, Stock
from triton_lora.plugin.plan.foresight import (
    AdapterOutlook,
    foresee_adapter,
    foresee_base,
    is_known,
)
from triton_lora.plugin.plan.memory import Mover, overdraft, seat_adapters
from triton_lora.plugin.plan.proposal import Proposed, subject_of
from triton_lora.plugin.plan.result import PlannedObject, PodMemory, Problem
from triton_lora.plugin.text import counted


@dataclass(frozen=True)
class Namespace:
    pools: Mapping[str, Proposed[TritonPool]]
    bases: Mapping[str, Proposed[BaseModel]]
    adapters: Mapping[str, Proposed[LoraAdapter]]

    def pool_of(self, adapter: LoraAdapter) -> str | None:
        base = self.bases.get(adapter.spec.base_model)
        held = adapter.status.pool if adapter.status.pool in self.pools else None
        return held or (base.after.spec.pool if base else None)

    def is_touched(self, adapter: Proposed[LoraAdapter]) -> bool:
        base = self.bases.get(adapter.after.spec.base_model)
        pool = self.pools.get(self.pool_of(adapter.after) or "")
        return any(each and each.is_changed for each in (adapter, base, pool))

    def touched_pools(self) -> list[Proposed[TritonPool]]:
        names = {self.pool_of(e.after) for e in self.adapters.values() if self.is_touched(e)}
        return [pool for name, pool in self.pools.items() if pool.is_changed or name in names]

    def revisions(self, pool: str | None = None) -> list[Revision]:
        statuses = (each.after.status for each in self.adapters.values())
        return [
            revision
            for status in statuses
            for revision in (*status.history, status.candidate)
            if revision and pool in (None, status.pool)
        ]


@dataclass
class Findings:
    objects: list[PlannedObject] = field(default_factory=list)
    memory: list[PodMemory] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def fault(self, resource: Resource, state: State | None) -> None:
        if state:
            subject = subject_of(resource.kind, resource.namespace, resource.name)
            self.problems.append(
                Problem(subject=subject, reason=state.reason, message=state.message)
            )


def plan_namespace(
    space: Namespace,
    fleets: Mapping[str, PoolView],
    stocks: Mapping[str, Stock],
    defaults: Defaults,
    findings: Findings,
) -> None:
    """`fleets` and `stocks` are by name, for the pools that the change touches."""
    views = {name: PoolView(pool.after) for name, pool in space.pools.items()}
    views |= {name: _all_ready(view) for name, view in fleets.items()}
    bases = {n: foresee_base(e.after, views.get(e.after.spec.pool)) for n, e in space.bases.items()}
    outlooks, movers, earlier = dict[str, AdapterOutlook](), dict[str, Mover](), space.revisions()
    for name, adapter in space.adapters.items():
        if not space.is_touched(adapter):
            continue
        base, pool = (
            bases.get(adapter.after.spec.base_model),
            views.get(space.pool_of(adapter.after) or ""),
        )
        seen = AdapterObservation(
            adapter.after, base.base if base else None, pool, defaults=defaults
        )
        outlook = outlooks[name] = foresee_adapter(seen, earlier)
        findings.fault(adapter.after, _in_plan_words(outlook.obstacle))
        if pool and outlook.revision and not outlook.obstacle:
            provision = stocks[pool.resource.name].provide(name, outlook.revision, pool, defaults)
            movers[name] = Mover(outlook, provision)

    seat_notes = _seat(space, {name: views[name] for name in fleets}, movers, findings)
    findings.objects += [pool.described() for pool in space.pools.values() if pool.is_listed]
    for name, proposed in space.bases.items():
        pool_entry = space.pools.get(proposed.after.spec.pool)
        is_touched = proposed.is_changed or bool(pool_entry and pool_entry.is_changed)
        jobs = ["snapshot"] if is_touched and bases[name].needs_snapshot else []
        if is_touched:
            findings.fault(proposed.after, _in_plan_words(bases[name].obstacle))
        if proposed.is_listed or jobs:
            wave = _wave(proposed, movers)
            findings.objects.append(proposed.described(bool(jobs), jobs=jobs, notes=wave))
    for name, adapter in space.adapters.items():
        if name in outlooks:
            provided = movers[name].provision if name in movers else None
            described = _described(adapter, outlooks[name], provided, seat_notes.get(name, []))
        else:
            described = adapter.described()
        if adapter.is_listed or described.action != "unchanged":
            findings.objects.append(described)


def _all_ready(pool: PoolView) -> PoolView:
    """A plan is for the pods that there are, however they feel at this moment."""
    placed = (each for each in pool.replicas if each.target)
    return replace(pool, replicas=[replace(e, address=e.pod, pod_ready=True) for e in placed])


def _in_plan_words(state: State | None) -> State | None:
    if state and state.reason in ("BaseModelNotFound", "PoolNotFound"):
        return replace(
            state, message=f"It is neither in the files nor in the cluster. {state.message}"
        )
    return state


def _seat(
    space: Namespace, views: Mapping[str, PoolView], movers: Mapping[str, Mover], findings: Findings
) -> dict[str, list[str]]:
    notes: dict[str, list[str]] = {}
    for name, view in views.items():
        pool = space.pools[name]
        live = [each.after for each in space.adapters.values() if each.after.status.pool == name]
        moving = [each for each in movers.values() if space.pool_of(each.adapter) == name]
        seating = seat_adapters(view, live, moving)
        notes |= seating.notes
        findings.memory += seating.pods
        for adapter, obstacle in seating.obstacles.items():
            findings.fault(movers[adapter].adapter, obstacle)
        budgets = pool.before and pool.before.spec.memory_budgets
        findings.fault(
            pool.after, overdraft(seating.pods, budgets != pool.after.spec.memory_budgets)
        )
        if not view.replicas:
            findings.notes.append(
                f"The TritonPool {name} has no pod on a node, so its builds and memory are unknown."
            )
    return notes


def _wave(base: Proposed[BaseModel], movers: Mapping[str, Mover]) -> list[str]:
    count = sum(
        each.adapter.spec.base_model == base.after.name and _is_update(each.outlook)
        for each in movers.values()
    )
    if not (base.is_changed and count):
        return []
    parallel = counted(base.after.spec.build.max_parallel, "build")
    return [
        f"A wave rolls {counted(count, 'adapter')} out again, with at most {parallel} at a time."
    ]


def _is_update(outlook: AdapterOutlook) -> bool:
    candidate, current = outlook.status.under_way, outlook.status.current
    return bool(candidate and current and candidate.id != current.id)


def _described(
    adapter: Proposed[LoraAdapter],
    outlook: AdapterOutlook,
    provision: Provision | None,
    seat_notes: list[str],
) -> PlannedObject:
    status, revision = outlook.status, outlook.revision
    jobs = ["inspect"] if outlook.needs_inspection else []
    builds = provision.builds if provision else []
    notes = [*(provision.notes if provision else ()), *seat_notes]
    if provision and provision.needs_export:
        jobs.append("export")
    if not status.under_way:
        builds = [each for each in builds if not (revision and revision.model_for(each.target))]
    # The samples are read anew by each inspection, and their bytes are part of the id.
    is_open = outlook.needs_inspection and adapter.after.spec.samples
    has_id = provision and revision and is_known(revision) and not (is_open or status.failure)
    is_held_back = status.candidate and status.candidate.id != adapter.after.status.target
    return adapter.described(
        bool(jobs or builds or status.under_way or notes or is_held_back),
        revision=revision.id if revision and has_id else None,
        jobs=jobs,
        builds=builds,
        notes=[*_rollout_notes(outlook), *notes] if not outlook.obstacle else [],
    )


def _rollout_notes(outlook: AdapterOutlook) -> list[str]:
    adapter, status = outlook.seen.adapter, outlook.status
    if status.failure:
        return [f"It would stay stalled ({status.failure.reason}). {status.failure.message}"]
    notes = []
    if _is_update(outlook) and status.is_going_back:
        notes.append("It is a rollback, which skips the steps.")
    elif _is_update(outlook) and (steps := policy_of(adapter, outlook.seen.base).steps):
        is_manual = any(each.pause and each.pause.duration is None for each in steps)
        promotion = ", and waits to be promoted" if is_manual else ""
        notes.append(f"It takes {counted(len(steps), 'step')}{promotion}.")
    if status.under_way and adapter.spec.suspend:
        notes.append("It is suspended, so this waits until it is resumed.")
    return notes
