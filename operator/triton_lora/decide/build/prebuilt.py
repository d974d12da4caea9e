"""Whether a pool's adapters are built for the images that are to come."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.conditions import PREBUILT, STALLED, Condition
from triton_lora.backends.registry import Defaults
from triton_lora.decide.build.builds import wanted_revisions
from triton_lora.decide.build.job_status import QUEUED
from triton_lora.decide.build.targets import coming_targets, engine_target
from triton_lora.decide.observation import PoolView
from triton_lora.decide.state import condition, some


def prebuilt_condition(
    pool: PoolView, adapters: Sequence[LoraAdapter], defaults: Defaults, now: datetime
) -> Condition:
    resource, targets = pool.resource, coming_targets(pool)
    if not targets:
        message = "With no pod on a node, the GPU types to build for are not known."
        return condition(resource, PREBUILT, "False", "NoReplicas", message, now)
    waiting, failures = [], {}
    for adapter in (each for each in adapters if not each.metadata.deletion_timestamp):
        builds = [
            revision.build_for(engine_target(server, revision.recipe, resource.spec, defaults))
            for revision in wanted_revisions(adapter.status)
            for server in targets
        ]
        if failure := next((each.failure for each in builds if each and each.failure), None):
            failures[adapter.name] = failure
        if not all(builds) or _is_resolving(adapter):
            waiting.append(adapter)
    if failures:
        message = f"Cannot build {some(sorted(failures))}: {failures[min(failures)].message}"
        return condition(resource, PREBUILT, "False", "BuildFailed", message, now)
    if waiting:
        message = f"Still to build: {backlog(waiting)}"
        return condition(resource, PREBUILT, "False", "Building", message, now)
    message = f"Every adapter is built for {some(resource.spec.prebuild_for)}."
    return condition(resource, PREBUILT, "True", "Prebuilt", message, now)


def backlog(adapters: Sequence[LoraAdapter]) -> str:
    """Returns the adapters' names, and the most informative of their reasons."""
    causes = [cause for each in adapters if (cause := each.status.background)]
    # The few that have a Job each give their own cause. The many that wait for a slot share one.
    shared_by = Counter(causes)
    causes.sort(key=lambda e: (e.reason != "WaveHalted", e.reason == QUEUED, shared_by[e]))
    return (
        f"{some([each.name for each in adapters])}. {causes[0].message if causes else ''}".strip()
    )


def _is_resolving(adapter: LoraAdapter) -> bool:
    status = adapter.status
    is_stale = status.observed_generation != adapter.metadata.generation
    return is_stale or not (status.target or status.condition(STALLED))
