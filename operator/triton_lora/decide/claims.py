"""What adapters take of their pods' memory."""

from collections.abc import Iterable

from triton_lora.api.adapter import AdapterStatus, Build, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.memory import parse_size
from triton_lora.decide.base import snapshot_of
from triton_lora.decide.observation import AdapterObservation, Claim, Claims, PoolView

# The weights, and half as much again for activations.
_BYTES_PER_FILE_BYTE = 1.5


def memory_of(revision: Revision, build: Build, base: BaseModel | None) -> int:
    if base and base.spec.memory:
        return parse_size(base.spec.memory)
    return int((build.size or 0) * _BYTES_PER_FILE_BYTE * revision.serving.instances)


def memory_by_model(
    seen: AdapterObservation, pool: PoolView, status: AdapterStatus
) -> dict[str, int]:
    """A model that the base no longer describes keeps the figure that it was loaded with."""
    memory, base = dict(status.memory), seen.base
    snapshot = snapshot_of(base, pool.resource.spec.store) if base else None

    def is_described(revision: Revision) -> bool:
        if base is None or snapshot is None:
            return False
        backend = base.spec.engine.backend or seen.defaults.backend
        engine, recipe = base.spec.engine.model_copy(update={"backend": backend}), revision.recipe
        wished = (snapshot.digest, engine, base.spec.serving)
        return (recipe.base, recipe.engine, revision.serving) == wished

    for revision in filter(None, (status.candidate, *status.history)):
        for build in revision.builds:
            if build.model and (build.model not in memory or is_described(revision)):
                memory[build.model] = memory_of(revision, build, base)
    return memory


def claims_in(status: AdapterStatus) -> Claims:
    by_pod = {e.pod: Claim(e.memory or 0, e.peak_memory or 0) for e in status.replicas}
    return Claims(by_pod, unreadies=bool(status.drains) and status.placement is None)


def sum_of(adapters: Iterable[Claims]) -> Claims:
    steady, peak, short, unreadies = dict[str, int](), dict[str, int](), set[str](), False
    for claims in adapters:
        unreadies |= claims.unreadies
        for pod, claim in claims.by_pod.items():
            steady[pod] = steady.get(pod, 0) + claim.steady
            peak[pod] = peak.get(pod, 0) + claim.peak
            if claim.short:
                short.add(pod)
    by_pod = {pod: Claim(steady[pod], peak[pod], pod in short) for pod in steady}
    return Claims(by_pod, unreadies=unreadies)
