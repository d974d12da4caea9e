"""What a pod loads by itself, according to its pool's record."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from triton_lora.api.memory import parse_size
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.build.targets import engine_target
from triton_lora.decide.capacity.memory import shared_engine
from triton_lora.decide.observation import Reservation
from triton_lora.decide.pods import build_on
from triton_lora.record.format import Head, PoolRecord, RecordedPod, Served


@dataclass(frozen=True)
class Load:
    model: ModelRef
    served: Served

    @property
    def is_required(self) -> bool:
        return _is_required(self.served)

    @property
    def reservation(self) -> Reservation:
        memory, engine = self.served.memory, shared_engine(self.model.revision, self.model.build)
        own = memory[self.model.name]
        return Reservation(own, own, engines={engine: memory[engine]} if engine else {})


@dataclass(frozen=True)
class Fill:
    loads: Mapping[str, Load]
    """By adapter, in the order in which to load them."""
    missing: Mapping[str, str]
    """Why the pod cannot have an adapter that it needs to be ready."""


def newest(records: Iterable[PoolRecord], own: PoolRecord | None, uid: str) -> PoolRecord | None:
    """Chooses among the store's records and the pod's copy. Two clusters may share a store."""
    if own:
        alike = (each for each in records if each.head.installation == own.head.installation)
        return max((own, *alike), key=lambda each: each.version)

    def rank(record: PoolRecord) -> tuple[bool, int]:
        return any(each.uid == uid for each in record.head.pods), record.version

    return max(records, key=rank, default=None)


def guesses(head: Head, uid: str, node: str | None) -> Sequence[RecordedPod]:
    """Returns what a pod may be, the likeliest first. A new one does not know its own GPU type."""
    if known := [each for each in head.pods if each.uid == uid]:
        return known
    neighbours = [each for each in head.pods if node and each.node == node]
    pods = neighbours or head.pods
    # The smallest budget that it could have, since too large a one would crash Triton.
    stated = [] if neighbours else [parse_size(each.size) for each in head.spec.memory_budgets]
    budget = min((*stated, *(each.budget for each in pods if each.budget)), default=None)
    return [
        e.replace(name="", uid=uid, budget=budget) for e in {e.target: e for e in pods}.values()
    ]


def load_of(served: Served, head: Head, pod: RecordedPod) -> Load | None:
    revision = served.revision
    target = engine_target(pod.target, revision.recipe, head.spec, head.defaults)
    build = build_on(pod.target, pod.gpu_label, revision, target)
    return Load(ModelRef(build.model, revision, build), served) if build and build.model else None


def plan_fill(record: PoolRecord, pod: RecordedPod) -> Fill:
    def rank(name: str) -> tuple[bool, bool, str]:
        # A placed adapter's Service already leads here, and waits for no readiness.
        return bool(record.adapters[name].broken), record.adapters[name].placement is None, name

    loads, missing, used, engines = dict[str, Load](), dict[str, str](), 0, set[str]()
    for name in sorted(record.adapters, key=rank):
        served = record.adapters[name]
        if served.placement is not None and pod.name not in served.placement:
            continue
        cause = f"it has no build for {pod.target.image} on this GPU"
        if load := load_of(served, record.head, pod):
            wanted, cause = load.reservation, "it does not fit into the pod's memory budget"
            more = wanted.steady + sum(n for e, n in wanted.engines.items() if e not in engines)
            fits = pod.budget is None or used + more <= pod.budget
            if fits and pod.name not in (served.no_room or ()):
                loads[name], used = load, used + more
                engines |= wanted.engines.keys()
                continue
        if _is_required(served):
            missing[name] = cause
    return Fill(loads, missing)


def _is_required(served: Served) -> bool:
    return served.placement is None and not served.broken
