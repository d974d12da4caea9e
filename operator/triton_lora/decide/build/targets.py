"""What each engine is built for, and which builder can make it."""

from collections.abc import Iterable

from triton_lora.api.base_model import BaseModel
from triton_lora.api.pool import PoolSpec
from triton_lora.api.recipe import Backend, EngineSettings, Recipe, Target
from triton_lora.backends.registry import Defaults, rules_of
from triton_lora.decide.actions import BuildNode
from triton_lora.decide.observation import PoolView, ReplicaView
from triton_lora.identity.jobs import BuildStep, ExportStep
from triton_lora.identity.parts import is_packing


def engine_target(
    server: Target | None, recipe: Recipe, pool: PoolSpec, defaults: Defaults
) -> Target | None:
    if server is None:
        return None
    target = rules_of(recipe.engine.backend).target(server, pool)
    runtime = defaults.runtime_for(recipe.engine.backend)
    return target.replace(runtime=runtime) if runtime else target


def present_targets(pool: PoolView) -> list[Target]:
    return _targets_of(pool.replicas)


def urgent_targets(pool: PoolView) -> list[Target]:
    """Returns the targets that a rollout waits for: those of the pods that get traffic."""
    return _targets_of(each for each in pool.replicas if each.in_service) or present_targets(pool)


def _targets_of(replicas: Iterable[ReplicaView]) -> list[Target]:
    # Pods mostly share one object, and hashing a model is slow.
    objects = {id(each.target): each.target for each in replicas if each.target}
    return list(dict.fromkeys(objects.values()))


def coming_targets(pool: PoolView) -> list[Target]:
    """Each image of `prebuildFor`, on each type of GPU that the pool has."""
    if not (images := dict.fromkeys(pool.resource.spec.prebuild_for)):
        return []
    gpus = dict.fromkeys(e.gpu for e in present_targets(pool) if not awaits_label(e, pool))
    return [Target(image=image, gpu=gpu) for image in images for gpu in gpus]


def awaits_label(target: Target, pool: PoolView) -> bool:
    """Whether the target's node has yet to get its GPU label, so that builds must wait."""
    return target.gpu is None and all(each.gpu for each in urgent_targets(pool))


def needs_own_builder(step: BuildStep | ExportStep) -> bool:
    """Whether the Job runs in its backend's builder image. All others need only a CPU."""
    recipe = step.recipe
    compiles = isinstance(step, BuildStep) and not (is_packing(recipe) or recipe.fit.prebuilt)
    return compiles and rules_of(recipe.engine.backend).needs_gpu


def build_node(target: Target, pool: PoolView, backend: Backend | None) -> BuildNode:
    spec, rules = pool.resource.spec, rules_of(backend)
    builder, on_gpu = spec.builder_for(target.image), rules.builds_on_gpu(target)
    # If no node has the label and all pods are alike, a GPU type set by hand selects nothing.
    is_mixed = len({each.gpu for each in present_targets(pool)}) > 1
    selects = on_gpu and (is_mixed or any(each.gpu_label for each in pool.replicas))
    alike = [each for each in pool.replicas if each.target and each.target.gpu == target.gpu]
    label = next((each.gpu_label for each in alike if each.gpu_label), spec.targets.gpu_label)
    runtime_class = min((each.runtime_class for each in alike if each.runtime_class), default=None)
    return BuildNode(
        backend=backend,
        image=builder.image if builder else None,
        release=rules.builder_release(target.image),
        needs_gpu=on_gpu,
        runtime_class=runtime_class if on_gpu else None,
        node_selector={label: target.gpu} if target.gpu and selects else {},
    )


def engine_settings(base: BaseModel, is_runtime: bool, defaults: Defaults) -> EngineSettings:
    """Returns the base's settings as they go into a recipe."""
    engine = base.spec.engine
    if engine.backend is None:
        # Validated, because the default precision follows from the backend.
        engine = EngineSettings.model_validate(engine.to_json() | {"backend": defaults.backend})
    return rules_of(engine.backend).engine_settings(engine, is_runtime)
