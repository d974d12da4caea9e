"""Estimates the memory that an adapter's models take on a pod."""

from collections.abc import Iterable

from triton_lora.api.adapter import AdapterStatus, Build, DeviceMemory, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.memory import parse_size
from triton_lora.decide.base import snapshot_of
from triton_lora.decide.build.targets import engine_settings
from triton_lora.decide.observation import AdapterObservation, PoolView, Reservation, Reservations

# Where a build has recorded no figures: the weights, and half as much again for activations.
_BYTES_PER_FILE_BYTE = 1.5


def shared_engine(revision: Revision, build: Build) -> str | None:
    return build.engine.model if build.engine and revision.recipe.mode else None


def memory_of(revision: Revision, build: Build, base: BaseModel | None) -> int:
    if base and base.spec.memory:
        return parse_size(base.spec.memory)
    if build.engine:
        return build.engine.memory
    return loaded_bytes(build.size or 0, build.device_memory, revision.serving.instances)


def runtime_adapter_bytes(revision: Revision, build: Build) -> int:
    """Returns what it takes beside its engine. A language model's lies in the engine's cache."""
    takes_factors = revision.recipe.takes_factors
    return loaded_bytes(build.size or 0, build.device_memory, 1) if takes_factors else 0


def loaded_bytes(size: int, measured: DeviceMemory | None, instances: int) -> int:
    """Estimates the memory of an ONNX or TensorRT model whose files have this size."""
    if measured:
        # The instances on one GPU share the engine's weights.
        return size + (measured.activations + measured.buffers) * instances
    return int(size * _BYTES_PER_FILE_BYTE * instances)


def memory_by_model(
    seen: AdapterObservation, pool: PoolView, status: AdapterStatus
) -> dict[str, int]:
    """Returns each model's bytes. After an edit of the base, old models keep their figure."""
    memory, base = dict(status.memory), seen.base
    snapshot = snapshot_of(base, pool.resource.spec.store) if base else None

    def is_described(revision: Revision) -> bool:
        if base is None or snapshot is None:
            return False
        recipe = revision.recipe
        engine = engine_settings(base, recipe.mode is not None, seen.defaults)
        wished = (snapshot.digest, engine, base.spec.serving)
        return (recipe.base, recipe.engine, revision.serving) == wished

    for revision in status.revisions:
        for build in revision.builds:
            shared = shared_engine(revision, build)
            if build.model and shared:
                memory[build.model] = runtime_adapter_bytes(revision, build)
            name = shared or build.model
            if name and (name not in memory or is_described(revision)):
                memory[name] = memory_of(revision, build, base)
    return memory


def reservations_in(status: AdapterStatus) -> Reservations:
    by_pod = {
        each.pod: Reservation(each.memory or 0, each.peak_memory or 0, engines=each.engines or {})
        for each in status.replicas
    }
    return Reservations(by_pod, unreadies=bool(status.drains) and status.placement is None)


def sum_of(adapters: Iterable[Reservations]) -> Reservations:
    by_pod, unreadies = dict[str, Reservation](), False
    for reservations in adapters:
        unreadies |= reservations.unreadies
        for pod, reservation in reservations.by_pod.items():
            so_far = by_pod.get(pod) or Reservation()
            steady, peak = so_far.steady + reservation.steady, so_far.peak + reservation.peak
            total = Reservation(steady, peak, so_far.short or reservation.short, so_far.engines)
            by_pod[pod] = total.with_engines(reservation.engines) if reservation.engines else total
    return Reservations(by_pod, unreadies=unreadies)
