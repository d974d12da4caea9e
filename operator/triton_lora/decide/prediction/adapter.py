"""Takes one adapter through `decide_adapter`, with every Job and every action succeeding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from triton_lora.api.adapter import AdapterStatus, Revision
from triton_lora.api.commands import annotation_of
from triton_lora.api.conditions import Failure
from triton_lora.api.rollout import RolloutStep
from triton_lora.decide.adapter import AdapterDecision, decide_adapter
from triton_lora.decide.build.targets import coming_targets, engine_target, present_targets
from triton_lora.decide.capacity.reservations import room_for
from triton_lora.decide.observation import (
    AdapterObservation,
    JobView,
    LoadedModels,
    PoolView,
    Reservations,
)
from triton_lora.decide.pods import AdapterPod, adapter_pods
from triton_lora.decide.prediction.builds import PlannedBuild, PredictedStore
from triton_lora.decide.prediction.sources import SourceJobs
from triton_lora.decide.revision.rejections import rejections_of_candidate
from triton_lora.decide.rollout.policy import policy_of
from triton_lora.decide.state import State
from triton_lora.identity.jobs import InspectStep

# Once a revision is loaded its placement may change, and the next round loads it there.
_ROUNDS = 3


@dataclass
class AdapterPrediction:
    """`predict_builds` fills in the first half, and `predict_rollout` the second."""

    seen: AdapterObservation
    """With the status that the adapter has once its Jobs have ended."""
    obstacle: State | None = None
    """What the change would stall on."""
    earlier_failure: Failure | None = None
    """A failure from before the change, which the change does not end."""
    revision: str | None = None
    """The id that the spec leads to, where that is certain."""
    jobs: list[str] = field(default_factory=list)
    builds: list[PlannedBuild] = field(default_factory=list)
    not_prebuilt: list[Failure] = field(default_factory=list)
    """Why it cannot be built for an image of `prebuildFor`. That holds up no rollout."""
    is_update: bool = False
    """Another revision replaces the one that serves."""
    reuses_model: bool = False
    steps: Sequence[RolloutStep] = ()

    placement: list[str] | None = None
    drained: list[str] = field(default_factory=list)
    """The pods that have no room for two copies, and leave the traffic to switch."""
    during: Reservations = field(default_factory=Reservations)
    after: Reservations = field(default_factory=Reservations)
    estimated: set[str] = field(default_factory=set)
    """The pods on which its size is taken from another model."""
    unknown: set[str] = field(default_factory=set)
    """The pods on which its size is not known."""

    @property
    def status(self) -> AdapterStatus:
        return self.seen.adapter.status


def predict_builds(
    seen: AdapterObservation, sources: SourceJobs, store: PredictedStore | None, now: datetime
) -> AdapterPrediction:
    """Runs the decisions as far as the rollout. A suspended adapter is predicted as resumed."""
    before, pool = seen.adapter.status, seen.pool
    seen = replace(seen, adapter=seen.adapter.replace(spec=seen.adapter.spec.replace(suspend=None)))
    if pool:
        revisions = {each.id: each for each in before.revisions}
        serving = {each.pod: revisions.get(each.revision or "") for each in before.replicas}
        seen = _with_loaded(_with_status(seen, before.replace(faults=[])), pool, serving)
    decision, jobs, is_inspected = decide_adapter(seen, now), [], True
    for run in decision.jobs:
        # The state names no Job that only looks at a followed source again.
        if run.name == decision.state.job and isinstance(step := run.request.step, InspectStep):
            jobs, is_inspected = ["inspect"], sources.inspected(step) is not None
            done = JobView(run.name, "", sources.inspect(run.base.spec.pool, step))
            decision = decide_adapter(replace(seen, jobs={run.name: done}), now)
    # Pods are chosen later, against the memory of the other adapters.
    status = decision.status.replace(placement=before.placement, drains=[])
    result = AdapterPrediction(_with_status(seen, status), jobs=jobs)
    # An edit of the base or pool is not to blame for an adapter that fails as it did before.
    is_unedited = before.acknowledged.edits == status.acknowledged.edits
    earlier = before.failure.reason if before.failure and is_unedited else None
    if status.failure and (status.failure.reason == earlier or rejections_of_candidate(status)):
        result.earlier_failure = status.failure
    elif not (pool and store and status.target):
        result.obstacle = decision.state
    else:
        result.seen = _with_status(seen, store.provide(result.seen, pool))
        _describe_builds(result, before, pool, store, is_inspected)
    return result


def _describe_builds(
    result: AdapterPrediction,
    before: AdapterStatus,
    pool: PoolView,
    store: PredictedStore,
    is_inspected: bool,
) -> None:
    seen, status, name = result.seen, result.status, result.seen.adapter.name
    revision, current = status.revisions[0], status.current
    # Each inspection reads the samples anew, and their bytes are part of the id.
    if is_inspected and not (result.jobs and seen.adapter.spec.samples):
        result.revision = revision.id
    result.is_update = current is not None and current.id != revision.id
    if result.is_update and not status.is_going_back:
        result.steps = policy_of(seen.adapter, seen.base).steps
    if is_inspected and store.exports(name, revision.recipe):
        result.jobs.append("export")

    servers, spec = present_targets(pool), pool.resource.spec
    images = {each.image for each in servers}
    targets = (
        engine_target(each, revision.recipe, spec, seen.defaults)
        for each in servers + coming_targets(pool)
    )
    for target in dict.fromkeys(filter(None, targets)):
        build = revision.build_for(target)
        had_it = not status.candidate and before.current and before.current.build_for(target)
        if build is None or had_it:
            continue
        if build.failure:
            result.not_prebuilt += [] if target.image in images else [build.failure]
        elif result.is_update and current and build.model == current.model_for(target):
            result.reuses_model = True
        else:
            # The build's own target differs where 0.2 stored it.
            planned = store.describe(name, revision.recipe, build.target, is_inspected)
            result.builds.append(planned.replace(target=target))


def predict_rollout(
    built: AdapterPrediction, others: Reservations, store: PredictedStore, now: datetime
) -> AdapterPrediction:
    """Runs the decisions to the end of the rollout, as if someone promoted it past its steps."""
    seen, pool, revision = replace(built.seen, others=others), built.seen.pool, built.status.target
    assert pool
    wanted, first = built.status.revisions[0], _decide(seen, now)
    pods = _chosen(seen, pool, first.status)
    decision = first
    for _ in range(_ROUNDS):
        if decision.state.kind != "progressing":
            break
        chosen = {pod.name: wanted for pod in _chosen(seen, pool, decision.status)}
        seen = _with_loaded(_with_status(seen, decision.status), pool, chosen)
        decision = _decide(seen, now)

    state, obstacle = decision.state, None
    if state.kind in ("stalled", "troubled") and pool.replicas:
        # An id that was made from a placeholder will never exist.
        shown = built.revision or "(new)"
        obstacle = replace(state, message=state.message.replace(revision or shown, shown))
    result = replace(built, obstacle=obstacle, estimated=set(), unknown=set())
    result.placement = decision.status.placement
    result.during, result.after = first.reservations, decision.reservations
    result.drained = [e.name for e in pods if room_for(e, first.status.under_way) == "instead"]
    for pod in pods:
        if not (model := pod.model(wanted)):
            continue
        if not pod.memory[pod.shared_engine(wanted) or model.name]:
            result.unknown.add(pod.name)
        elif store.is_estimated(wanted.recipe, model.build.target):
            result.estimated |= set() if seen.base and seen.base.spec.memory else {pod.name}
    return result


def _decide(seen: AdapterObservation, now: datetime) -> AdapterDecision:
    """Decides with a full promotion, where the rollout has steps left."""
    status, metadata = seen.adapter.status, seen.adapter.metadata
    if status.under_way and status.progress and status.progress.step:
        command = {annotation_of("promote"): f"{status.under_way.id}/full/prediction"}
        metadata = metadata.replace(annotations=metadata.annotations | command)
    return decide_adapter(replace(seen, adapter=seen.adapter.replace(metadata=metadata)), now)


def _chosen(seen: AdapterObservation, pool: PoolView, status: AdapterStatus) -> list[AdapterPod]:
    return [pod for pod in adapter_pods(seen, pool, status) if pod.role != "unchosen"]


def _with_status(seen: AdapterObservation, status: AdapterStatus) -> AdapterObservation:
    return replace(seen, adapter=seen.adapter.replace(status=status))


def _with_loaded(
    seen: AdapterObservation, pool: PoolView, serving: Mapping[str, Revision | None]
) -> AdapterObservation:
    """Returns the observation in which each pod serves the given revision, and holds no other."""
    loaded, replicas = {}, []
    for pod in adapter_pods(seen, pool, seen.adapter.status):
        if model := pod.model(serving.get(pod.name)):
            loaded[pod.name] = LoadedModels(
                model.name, model.revision.id, "settled", loaded=frozenset({model.name})
            )
        engines = [model.build.engine.model] if model and model.build.engine else []
        replicas.append(replace(pod.replica, serves=frozenset(engines)))
    return replace(seen, pool=replace(pool, replicas=replicas), loaded_models=loaded)
