"""The build tasks of a revision on one target, and the Triton model that results."""

from dataclasses import dataclass

from triton_lora.api.adapter import Build, Engine, Revision
from triton_lora.api.recipe import Recipe, Target
from triton_lora.backends.registry import rules_of
from triton_lora.decide.build.jobs import job_name
from triton_lora.decide.capacity.memory import loaded_bytes
from triton_lora.decide.observation import Stored
from triton_lora.identity.jobs import BuildStep, ExportStep
from triton_lora.identity.keys import export_key, model_digest
from triton_lora.identity.layout import log_uri
from triton_lora.identity.manifests import BundleKind
from triton_lora.identity.names import revision_model
from triton_lora.identity.parts import NO_ADAPTER, Part, engine_name, engine_part, own_part


@dataclass(frozen=True)
class BuildTask:
    """An export or an artifact, and the Job that stores it."""

    kind: BundleKind
    key: str
    step: BuildStep | ExportStep

    def job(self, store: str) -> str:
        """Returns the Job's name. It comes from the key, so adapters that need it share one Job."""
        is_shared = self.kind == "exports" or self.step.recipe.adapter == NO_ADAPTER
        return job_name("base" if is_shared else "lora", self.step.name, self.key, store)


def build_tasks(recipe: Recipe, target: Target) -> list[BuildTask]:
    """Returns the tasks in the order in which they run."""

    def build(part: Part) -> BuildTask:
        return BuildTask("artifacts", part.key, BuildStep(recipe=part.recipe, target=part.target))

    own = build(own_part(recipe, target))
    engine = [build(engine_part(recipe, target))] if recipe.mode else []
    if rules_of(recipe.engine.backend).generates_text:
        return [*engine, own]
    # Packing can still refuse the adapter, which then has not waited for a GPU.
    return [BuildTask("exports", export_key(recipe), ExportStep(recipe=recipe)), own, *engine]


def build_from(
    adapter: str, revision: Revision, target: Target, own: Stored, computing: Stored, store: str
) -> Build:
    """Returns the record for status. `computing` is `own`, or a runtime adapter's engine."""
    engine, key = engine_for(revision, target, computing), own_part(revision.recipe, target).key
    digest = model_digest(revision.id, key, own.upload, engine.model if engine else None)
    return Build(
        target=target,
        model=revision_model(adapter, digest),
        upload=own.upload,
        inconclusive=own.inconclusive or None,
        log=own.job and log_uri(store, own.job),
        size=own.size,
        device_memory=own.device_memory,
        tensors=list(own.tensors) if own.tensors else None,
        labels=own.labels,
        engine=engine,
        task_id=own.task_id,
    )


def engine_for(revision: Revision, target: Target, stored: Stored) -> Engine | None:
    rules, serving = rules_of(revision.recipe.engine.backend), revision.serving
    if stored.llm:
        memory = rules.engine_memory(stored.llm, stored.size or 0, serving, target)
    elif revision.recipe.takes_factors and stored.size:
        memory = loaded_bytes(stored.size, stored.device_memory, serving.instances)
    else:
        return None
    name = engine_name(engine_part(revision.recipe, target), stored.upload, serving)
    return Engine(model=name, upload=stored.upload, memory=memory)
