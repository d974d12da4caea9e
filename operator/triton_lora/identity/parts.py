"""The artifacts that a revision is served from. A runtime adapter has two, and all others one."""

from typing import NamedTuple

from triton_lora.api.recipe import ANY_TARGET, EngineSettings, MergeOptions, Recipe, Target
from triton_lora.api.serving import ServingSettings
from triton_lora.identity.keys import artifact_key, fingerprint
from triton_lora.identity.names import engine_model

NO_ADAPTER = ""


class Part(NamedTuple):
    recipe: Recipe
    target: Target

    @property
    def key(self) -> str:
        return artifact_key(self.recipe, self.target)


def own_part(recipe: Recipe, target: Target) -> Part:
    """Returns the artifact with the adapter's weights and the probes.

    Of the engine's settings, a language model's packed weights depend only on the precision.
    """
    if recipe.mode is None:
        return Part(recipe, target)
    if recipe.takes_factors:
        return Part(recipe, ANY_TARGET)
    engine = EngineSettings(backend=recipe.engine.backend, stated_precision=recipe.precision)
    return Part(recipe.replace(engine=engine), ANY_TARGET)


def engine_part(recipe: Recipe, target: Target) -> Part:
    """Returns the artifact that runs the model. All runtime adapters of a base share one."""
    if recipe.mode is None:
        return Part(recipe, target)
    bare = recipe.replace(adapter=NO_ADAPTER, options=MergeOptions())
    return Part(bare.replace(stack=None, scale_per_request=None), target)


def engine_name(part: Part, upload: str, serving: ServingSettings) -> str:
    if part.recipe.takes_factors:
        return engine_model(
            fingerprint(part.key, upload, serving.instances, serving.dynamic_batching)
        )
    caches = (serving.kv_cache_tokens, serving.lora_cache if part.recipe.mode else None)
    return engine_model(fingerprint(part.key, upload, *caches))


def is_packing(recipe: Recipe) -> bool:
    return recipe.mode is not None and recipe.adapter != NO_ADAPTER
