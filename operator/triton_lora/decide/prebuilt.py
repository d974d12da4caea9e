"""Whether a pool's adapters are built for the images that are to come."""

from collections.abc import Sequence
from datetime import datetime

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.conditions import PREBUILT, Condition
from triton_lora.decide.builds import wanted_revisions
from triton_lora.decide.observation import Defaults, PoolView
from triton_lora.decide.state import condition, some
from triton_lora.decide.targets import coming_targets, engine_target


def prebuilt_condition(
    pool: PoolView, adapters: Sequence[LoraAdapter], defaults: Defaults, now: datetime
) -> Condition:
    resource, targets = pool.resource, coming_targets(pool)
    if not targets:
        message = "With no pod on a node, the GPU types to build for are not known."
        return condition(resource, PREBUILT, "False", "NoReplicas", message, now)
    waiting, failures = {}, {}
    for adapter in adapters:
        revisions = () if adapter.metadata.deletion_timestamp else wanted_revisions(adapter.status)
        for revision, server in ((each, target) for each in revisions for target in targets):
            build = revision.build_for(
                engine_target(server, revision.recipe, resource.spec, defaults)
            )
            if build is None:
                waiting[adapter.name] = True
            elif build.failure:
                failures[adapter.name] = build.failure.message
    if failures:
        message = f"Cannot build {some(sorted(failures))}: {failures[min(failures)]}"
        return condition(resource, PREBUILT, "False", "BuildFailed", message, now)
    if waiting:
        message = f"Still to build: {some(sorted(waiting))}."
        return condition(resource, PREBUILT, "False", "Building", message, now)
    message = f"Every adapter is built for {some(resource.spec.prebuild_for)}."
    return condition(resource, PREBUILT, "True", "Prebuilt", message, now)
