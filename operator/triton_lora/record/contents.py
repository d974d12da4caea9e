"""What goes into a pool's record."""

from triton_lora.api.adapter import PARTS_ANNOTATION, AdapterStatus, LoraAdapter, Revision
from triton_lora.backends.registry import Defaults
from triton_lora.decide.capacity.memory import memory_of, runtime_adapter_bytes, shared_engine
from triton_lora.decide.observation import PoolView
from triton_lora.record.format import Head, RecordedPod, Served


def head_of(pool: PoolView, installation: str, defaults: Defaults, before: Head | None) -> Head:
    pods = [
        RecordedPod(
            name=each.pod,
            uid=each.uid,
            node=each.node,
            target=each.target,
            gpu_label=each.gpu_label,
            budget=each.budget,
            asks_for_gpu=each.asks_for_gpu,
        )
        for each in pool.replicas
        if each.target
    ]
    return Head(
        installation=installation,
        spec=pool.resource.spec.replace(allowed_sources=None),
        defaults=defaults,
        # A pool without pods keeps its last ones, which tell a new pod what it may be.
        pods=pods or (before.pods if before else []),
    )


def served_of(
    adapter: LoraAdapter, status: AdapterStatus, before: Served | None, pods: int
) -> Served | None:
    revision = _revision_to_load(adapter, status)
    if revision is None or adapter.metadata.deletion_timestamp:
        return None
    builds = [e.replace(log=None, tensors=None, labels=None) for e in revision.builds if e.model]
    # Status has figures only for what some pod has or wants.
    figures, memory = (before.memory if before else {}) | status.memory, {}
    for build in builds:
        assert build.model
        estimate = memory_of(revision, build, None)
        if engine := shared_engine(revision, build):
            memory[engine] = figures.get(engine, estimate)
            estimate = runtime_adapter_bytes(revision, build)
        memory[build.model] = figures.get(build.model, estimate)
    states = [each.state for each in status.replicas]
    fails_everywhere = 0 < pods <= sum(each in ("Failed", "NoRoom") for each in states)
    # A pod that starts again has not failed yet, and that mends nothing.
    was_broken = before and before.broken and before.revision.id == revision.id
    is_broken = fails_everywhere or (was_broken and "Serving" not in states)
    return Served(
        revision=revision.replace(
            builds=builds, origin=None, pins=None, notes=[], serving_since=None, undone=None
        ),
        memory=memory,
        parts=adapter.metadata.annotations.get(PARTS_ANNOTATION),
        placement=status.placement,
        no_room=[each.pod for each in status.replicas if each.state == "NoRoom"] or None,
        broken=True if is_broken else None,
    )


def _revision_to_load(adapter: LoraAdapter, status: AdapterStatus) -> Revision | None:
    """Returns the revision that serves, or the one that a rollback has begun to return to."""
    has_begun = status.progress and status.progress.since and not adapter.spec.suspend
    going_back = status.under_way if status.is_going_back and has_begun else None
    return going_back or status.current
