"""The prediction for one namespace: its bases, its adapters, and then each pool's memory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from triton_lora.api.adapter import LoraAdapter, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import Failure
from triton_lora.api.model import Model
from triton_lora.api.pool import TritonPool
from triton_lora.backends.registry import Defaults
from triton_lora.decide import ownership
from triton_lora.decide.base import decide_base
from triton_lora.decide.capacity.memory import reservations_in, sum_of
from triton_lora.decide.observation import (
    AdapterObservation,
    BaseObservation,
    JobView,
    PoolView,
    Reservation,
    Reservations,
    Stored,
)
from triton_lora.decide.pool import PoolFacts, decide_pool
from triton_lora.decide.prediction.adapter import AdapterPrediction, predict_builds, predict_rollout
from triton_lora.decide.prediction.builds import PredictedStore
from triton_lora.decide.prediction.sources import SourceJobs, SourceRead
from triton_lora.decide.state import State
from triton_lora.identity.jobs import SnapshotStep
from triton_lora.identity.manifests import BundleKind


@dataclass(frozen=True)
class NamespaceObservation:
    """The resources as they would be after a change. Each mapping is by name."""

    pools: Mapping[str, PoolView]
    """Only those that the change affects need their replicas."""
    bases: Mapping[str, BaseModel]
    adapters: Mapping[str, LoraAdapter]
    affected: Collection[str]
    """The adapters to predict. The others keep what they have."""
    defaults: Defaults = field(default_factory=Defaults)
    uploads: Mapping[str, Mapping[str, Stored | None]] = field(default_factory=dict)
    """By pool, the answers to an earlier prediction's `questions`."""
    missing: Mapping[SourceRead, Failure] = field(default_factory=dict)
    """Those of an earlier prediction's `reads` that turned out not to exist."""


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
    """Adapters whose new size is not known. They are counted at what they take now."""


@dataclass(frozen=True)
class BasePrediction:
    base: BaseModel
    """With the status that it would get."""
    needs_snapshot: bool
    obstacle: State | None


@dataclass(frozen=True)
class Prediction:
    bases: Mapping[str, BasePrediction]
    adapters: Mapping[str, AdapterPrediction]
    memory: Sequence[PodMemory]
    questions: Mapping[str, Mapping[str, BundleKind]]
    """By pool, the keys to look up in its store for a better prediction."""
    reads: Sequence[SourceRead]
    """The sources that Jobs would read. They are taken to exist unless they are `missing`."""


def predict(seen: NamespaceObservation, now: datetime) -> Prediction:
    pools = {name: _all_ready(each) for name, each in seen.pools.items()}
    revisions = [e for each in seen.adapters.values() for e in each.status.revisions]
    sources = SourceJobs(revisions, seen.missing)
    stores = {
        name: PredictedStore(_stored_revisions(seen, each.resource), seen.uploads.get(name, {}))
        for name, each in pools.items()
    }
    bases = {n: _base(e, pools.get(e.spec.pool), sources, now) for n, e in seen.bases.items()}
    adapters = {}
    for name in seen.affected:
        adapter = seen.adapters[name]
        base = found.base if (found := bases.get(adapter.spec.base_model)) else None
        pool = pool_of(adapter, base, pools) or ""
        observation = AdapterObservation(
            adapter, base, pools.get(pool), defaults=seen.defaults, base_names=list(bases)
        )
        adapters[name] = predict_builds(observation, sources, stores.get(pool), now)
    memory = []
    for name, view in pools.items():
        held = {
            each.name: _steady(reservations_in(each.status))
            for each in seen.adapters.values()
            if each.status.pool == name
        }
        built = {
            adapter: each
            for adapter, each in adapters.items()
            if each.status.pool == name and not (each.obstacle or each.earlier_failure)
        }
        rolled_out = _roll_out(built, held, stores[name], now)
        adapters |= rolled_out
        memory += _memory(view, held, rolled_out)
    questions = {name: each.questions for name, each in stores.items() if each.questions}
    return Prediction(bases, adapters, memory, questions, list(dict.fromkeys(sources.reads)))


def pool_of(adapter: LoraAdapter, base: BaseModel | None, pools: Collection[str]) -> str | None:
    """Returns the pool that holds the adapter, or else its base's."""
    held = adapter.status.pool if adapter.status.pool in pools else None
    return held or (base.spec.pool if base else None)


def predict_ownership(
    pool: TritonPool,
    labels: Mapping[str, Mapping[str, str]],
    others: Sequence[TritonPool],
    now: datetime,
) -> tuple[Collection[str], State | None]:
    """Returns the pods that other pools keep, and the conflict that the pool would report.

    `labels` are those of each pod that the pool selects.
    """
    ours, theirs = ownership.holdings_of(pool), [ownership.holdings_of(each) for each in others]
    owners = {pod: ownership.pod_owner(pod, each, ours, theirs) for pod, each in labels.items()}
    if taken := {pod: owner.pool.name for pod, owner in owners.items() if owner is not ours}:
        return taken, decide_pool(PoolView(pool), [], Defaults(), now, PoolFacts(taken)).state
    for rival in ownership.store_rivals(ours, theirs):
        if ownership.place_of(rival.pool).endpoint == ownership.place_of(pool).endpoint:
            message = ownership.store_taken(pool, rival.pool)
            return (), State("stalled", ownership.STORE_TAKEN, message)
    return (), None


def _all_ready(pool: PoolView) -> PoolView:
    """Counts every pod that is on a node as ready, whatever its state at this moment."""
    placed = (each for each in pool.replicas if each.target)
    return replace(pool, replicas=[replace(e, address=e.pod, pod_ready=True) for e in placed])


def _stored_revisions(seen: NamespaceObservation, pool: TritonPool) -> list[Revision]:
    statuses = (each.status for each in seen.adapters.values())
    uri = ownership.place_of(pool).uri
    return [revision for each in statuses if each.store == uri for revision in each.revisions]


def _base(
    base: BaseModel, pool: PoolView | None, sources: SourceJobs, now: datetime
) -> BasePrediction:
    in_use = pool.resource.status.store if pool else None
    has_moved = pool and in_use and in_use.uri != ownership.place_of(pool.resource).uri
    stored = frozenset(() if has_moved else (each.digest for each in base.status.snapshots))
    decision = first = decide_base(BaseObservation(base, pool, stored=stored), now)
    for run in first.jobs:
        assert isinstance(run.request.step, SnapshotStep)
        done = JobView(run.name, "", sources.snapshot(base.spec.pool, run.request.step))
        decision = decide_base(BaseObservation(base, pool, {run.name: done}), now)
    obstacle = None if decision.state.kind == "ready" else decision.state
    return BasePrediction(base.replace(status=decision.status), bool(first.jobs), obstacle)


def _roll_out(
    built: Mapping[str, AdapterPrediction],
    held: Mapping[str, Reservations],
    store: PredictedStore,
    now: datetime,
) -> dict[str, AdapterPrediction]:
    """Rolls out one adapter after the other, each against what the others then hold."""
    held, done = dict(held), dict[str, AdapterPrediction]()
    # Those that have no choice of pods go first, and new adapters last.
    names = sorted(
        built,
        key=lambda e: (bool(built[e].seen.adapter.spec.replicas), not built[e].status.current),
    )
    # One that stalls gets a second try, because a later one may have freed the memory.
    for name in names * 2:
        if name not in done or done[name].obstacle:
            others = sum_of(each for other, each in held.items() if other != name)
            done[name] = predict_rollout(built[name], others, store, now)
            held[name] = _steady(done[name].after)
    return done


def _steady(reservations: Reservations) -> Reservations:
    """Returns the reservations once all rollback windows have closed."""
    by_pod = reservations.by_pod
    return Reservations({pod: replace(e, peak=e.steady, short=False) for pod, e in by_pod.items()})


def _memory(
    pool: PoolView, held: Mapping[str, Reservations], changed: Mapping[str, AdapterPrediction]
) -> list[PodMemory]:
    def after(name: str, adapter: AdapterPrediction) -> Reservations:
        # A model of unknown size must not look as if it freed the old one's memory.
        old = held.get(name, Reservations()).by_pod
        kept = {pod: old[pod] for pod in adapter.unknown if pod in old}
        return Reservations({**adapter.after.by_pod, **kept})

    totals = [
        sum_of({**held, **changes}.values()).by_pod
        for changes in (
            {},
            {name: after(name, each) for name, each in changed.items()},
            {name: each.during for name, each in changed.items()},
        )
    ]
    pods = []
    for replica in pool.replicas:
        first, last, during = (each.get(replica.pod, Reservation()) for each in totals)
        memory = PodMemory(
            namespace=pool.resource.namespace,
            pool=pool.resource.name,
            pod=replica.pod,
            budget=replica.budget,
            now=first.steady,
            after=last.steady,
            peak=max(during.with_engines(first.engines).peak, last.steady),
            estimated=sorted(name for name, e in changed.items() if replica.pod in e.estimated),
            unknown=sorted(name for name, e in changed.items() if replica.pod in e.unknown),
        )
        pods.append(memory)
    return pods
