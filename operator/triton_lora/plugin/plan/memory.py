"""Puts the changed adapters on a pool's pods by the operator's rules, and adds up their memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from triton_lora.api.adapter import AdapterStatus, LoraAdapter, Revision
from triton_lora.api.memory import format_size
from triton_lora.decide.capacity.memory import reservations_in, sum_of
from triton_lora.decide.capacity.placement import place, shortfall
from triton_lora.decide.capacity.reservations import need, room_for, shortage
from triton_lora.decide.observation import LoadedModels, PoolView, Reservation, Reservations
from triton_lora.decide.pods import AdapterPod, adapter_pods
from triton_lora.decide.rollout.gates import closed_gate
from triton_lora.decide.rollout.policy import policy_of
from triton_lora.decide.state import State, some
from triton_lora.plugin.plan.builds import Provision
from triton_lora.plugin.plan.foresight import AdapterOutlook, is_known
from triton_lora.plugin.plan.result import PodMemory

# What a placeholder must not show up as.
_UNKNOWN_REVISION = "The new revision"


@dataclass(frozen=True)
class Seating:
    pods: list[PodMemory]
    obstacles: dict[str, State]
    notes: dict[str, list[str]]


@dataclass(frozen=True)
class Mover:
    """An adapter that the change touches."""

    outlook: AdapterOutlook
    provision: Provision

    @property
    def adapter(self) -> LoraAdapter:
        return self.outlook.seen.adapter

    @property
    def status(self) -> AdapterStatus:
        status, built = self.outlook.status, self.provision.revision
        if status.under_way:
            return status.replace(candidate=built)
        return status.replace(history=[built, *status.history[1:]])

    def seats(
        self, pool: PoolView, others: Reservations, placement: list[str] | None
    ) -> list[AdapterPod]:
        status = self.status.replace(placement=placement)
        seen = replace(self.outlook.seen, others=others)
        served = {each.pod for each in self.adapter.status.replicas if each.revision}
        seats = []
        for seat in adapter_pods(seen, pool, status):
            model = seat.model(status.current) if seat.name in served else None
            held = (
                LoadedModels(model.name, loaded=frozenset({model.name}))
                if model
                else LoadedModels()
            )
            seats.append(replace(seat, models=held))
        return seats


def seat_adapters(pool: PoolView, live: Sequence[LoraAdapter], movers: Sequence[Mover]) -> Seating:
    now = {adapter.name: _steady(reservations_in(adapter.status)) for adapter in live}
    after, placements = dict(now), {}

    def others(mover: Mover) -> Reservations:
        return sum_of(
            reservations for name, reservations in after.items() if name != mover.adapter.name
        )

    def meanwhile(mover: Mover) -> Reservations:
        """A shared engine stays until its successor serves."""
        sharing = {name: each for name, each in now.items() if _has_engines(each)}
        rest = after | sharing
        del rest[mover.adapter.name]
        own = sharing.get(mover.adapter.name, Reservations()).by_pod
        engines = Reservations(
            {pod: Reservation(engines=each.engines) for pod, each in own.items()}
        )
        return sum_of([engines, *rest.values()])

    # Those that have no choice of pods go first, and newcomers last.
    for mover in sorted(
        movers, key=lambda e: (bool(e.adapter.spec.replicas), not e.status.current)
    ):
        name, status = mover.adapter.name, mover.status
        seats = mover.seats(pool, others(mover), status.placement)
        placements[name] = place(mover.adapter, seats, status)
        seats = mover.seats(pool, others(mover), placements[name])
        after[name] = Reservations(
            {seat.name: _claim(seat, mover) for seat in seats if seat.role != "unchosen"}
        )

    seated = {
        e.adapter.name: e.seats(pool, meanwhile(e), placements[e.adapter.name]) for e in movers
    }
    obstacles = {e.adapter.name: _obstacle(e, seated, placements[e.adapter.name]) for e in movers}
    return Seating(
        [_pod(pool, index, now, after, movers, seated) for index in range(len(pool.replicas))],
        {name: state for name, state in obstacles.items() if state},
        {e.adapter.name: _notes(e, seated[e.adapter.name]) for e in movers},
    )


def _steady(reservations: Reservations) -> Reservations:
    """Rollback windows that are open now will have closed."""
    return Reservations(
        {pod: replace(each, peak=each.steady) for pod, each in reservations.by_pod.items()}
    )


def _has_engines(reservations: Reservations) -> bool:
    return any(each.engines for each in reservations.by_pod.values())


def _claim(seat: AdapterPod, mover: Mover) -> Reservation:
    if engine := seat.shared_engine(mover.provision.revision):
        return Reservation(engines={engine: seat.memory[engine]})
    size = need(seat, mover.provision.revision)
    return Reservation(size, size)


def _obstacle(
    mover: Mover, seated: Mapping[str, list[AdapterPod]], placement: list[str] | None
) -> State | None:
    adapter, seats, revision = mover.adapter, seated[mover.adapter.name], mover.provision.revision
    status = mover.status.replace(placement=placement)
    state = (
        _unsupported([seat for seat in seats if seat.role != "unchosen"], revision)
        or closed_gate(seats, status, policy_of(adapter, mover.outlook.seen.base), Reservations())
        or shortage([seat for seat in seats if seat.role != "unchosen"], revision)
        or shortfall(adapter.spec.replicas, seats, status)
    )
    if state is None or not seats:
        return None
    if is_known(revision):
        return state
    return replace(
        state, message=state.message.replace(f"Revision {revision.id}", _UNKNOWN_REVISION)
    )


def _unsupported(seats: Sequence[AdapterPod], revision: Revision) -> State | None:
    for seat in seats:
        build = seat.build(revision)
        if build and (failure := build.failure or seat.unloadable(revision)):
            return State.stalled_by(failure)
    return None


def _notes(mover: Mover, seats: Sequence[AdapterPod]) -> list[str]:
    chosen = [seat for seat in seats if seat.role != "unchosen"]
    pods, notes = [seat.name for seat in chosen], []
    if mover.adapter.spec.replicas and pods and pods != mover.adapter.status.placement:
        notes.append(f"It would be placed on {some(pods)}.")
    if tight := [
        seat.name for seat in chosen if room_for(seat, mover.status.under_way) == "instead"
    ]:
        notes.append(f"Two copies do not fit on {some(tight)}, so each leaves the traffic to swap.")
    return notes


def _pod(
    pool: PoolView,
    index: int,
    now: Mapping[str, Reservations],
    after: Mapping[str, Reservations],
    movers: Sequence[Mover],
    seated: Mapping[str, list[AdapterPod]],
) -> PodMemory:
    replica, second_copies, estimated, unknown = pool.replicas[index], 0, [], []
    for mover in movers:
        name, base = mover.adapter.name, mover.outlook.seen.base
        seat, revision = seated[name][index], mover.provision.revision
        if seat.role == "unchosen":
            continue
        if seat.models.alias and not seat.points_at(revision) and room_for(seat, revision) == "now":
            second_copies += seat.memory[seat.models.alias]
        build, engine = seat.build(revision), seat.shared_engine(revision)
        if not (seat.memory[engine] if engine else need(seat, revision)):
            unknown.append(name)
        elif (
            build and build.target in mover.provision.estimated and not (base and base.spec.memory)
        ):
            estimated.append(name)

    first, last = (
        sum_of(each.values()).by_pod.get(replica.pod, Reservation()) for each in (now, after)
    )
    return PodMemory(
        namespace=pool.resource.namespace,
        pool=pool.resource.name,
        pod=replica.pod,
        budget=replica.budget,
        now=first.steady,
        after=last.steady,
        peak=last.with_engines(first.engines).steady + second_copies,
        estimated=estimated,
        unknown=unknown,
    )


def overdraft(pods: Sequence[PodMemory], budget_changed: bool) -> State | None:
    """A pod that is over its budget already is not this change's fault, unless it adds to that."""
    over = [
        e for e in pods if e.budget and e.after > e.budget and (budget_changed or e.after > e.now)
    ]
    if not over:
        return None
    message = (
        f"Adapters would take {format_size(over[0].after)} of a budget of "
        f"{format_size(over[0].budget or 0)} on {some([each.pod for each in over])}."
    )
    return State("stalled", "NoRoom", message)
