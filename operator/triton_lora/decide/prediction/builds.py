"""Answers for export and build Jobs, and says for each target whether one has to run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from triton_lora.api.adapter import AdapterStatus, Build, Engine, Revision
from triton_lora.api.model import Model
from triton_lora.api.recipe import Recipe, Target
from triton_lora.backends.registry import rules_of
from triton_lora.decide.build.builds import (
    provide_builds,
    store_questions,
    wanted_revisions,
    with_build,
    with_serving_model,
)
from triton_lora.decide.observation import AdapterObservation, PoolView, Stored
from triton_lora.decide.prediction.sources import is_placeholder
from triton_lora.identity.jobs import BuildStep, ExportStep
from triton_lora.identity.keys import artifact_key, export_key
from triton_lora.identity.manifests import BundleKind
from triton_lora.identity.parts import engine_name, engine_part, is_packing, own_part

Need = Literal["build", "history", "store", "shared", "unknown"]

_PREDICTED = "predicted"


class PlannedBuild(Model):
    target: Target
    need: Need
    message: str


@dataclass
class PredictedStore:
    """What one pool's store holds, and what the predicted Jobs have added to it so far."""

    revisions: Sequence[Revision]
    """Those whose builds are in this store."""
    uploads: Mapping[str, Stored | None]
    """As in an AdapterObservation: a key that is absent was not looked up."""
    questions: dict[str, BundleKind] = field(default_factory=dict)
    """Filled with the keys that are worth looking up."""
    _made: dict[str, Stored] = field(default_factory=dict)
    _made_for: dict[str, str] = field(default_factory=dict)
    _counted: set[str] = field(default_factory=set)

    def provide(self, seen: AdapterObservation, pool: PoolView) -> AdapterStatus:
        """Returns the adapter's status once all its Jobs have succeeded."""
        status = seen.adapter.status
        questions = store_questions(status, pool, seen.defaults)
        # A Job each for the export, the adapter and a shared engine, and a round to find them.
        for _ in range(4):
            uploads = {key: self._find(key) for key in questions}
            building = provide_builds(replace(seen, uploads=uploads), pool, status)
            status = building.status
            for run in building.jobs:
                assert isinstance(run.request.step, BuildStep | ExportStep)
                self._run(seen.adapter.name, run.request.step)
                self.questions |= questions
        for revision in wanted_revisions(status):
            for build in revision.builds:
                if _lacks_its_engine(revision, build):
                    self.questions |= questions
                    whole = with_serving_model(self._with_engine(revision, build), revision, status)
                    status = with_build(status, revision.id, build.target, whole)
        return status

    def exports(self, adapter: str, recipe: Recipe) -> bool:
        """Whether this adapter is sure to start the export of its base."""
        key = export_key(recipe)
        return self._made_for.get(key) == adapter and key in self.uploads

    def is_estimated(self, recipe: Recipe, target: Target) -> bool:
        return engine_part(recipe, target).key in self._made

    def describe(
        self, adapter: str, recipe: Recipe, target: Target, is_inspected: bool
    ) -> PlannedBuild:
        """Says what it takes to get one model. Each Job counts as a build only the first time."""
        own, engine = own_part(recipe, target).key, engine_part(recipe, target).key
        parts = {own: ("one build", "the same")}
        if recipe.mode:
            packing = "one packing" if engine in self._made else "one packing, with no GPU"
            parts = {
                engine: ("one build of the shared engine", "the same engine"),
                own: (packing, "the same packing"),
            }
        made = [key for key in parts if key in self._made]
        new = [key for key in made if self._made_for[key] == adapter and key not in self._counted]
        self._counted.update(new)
        shared = (f"{parts[key][1]} as for {self._made_for[key]}" for key in made if key not in new)
        work = ", and ".join([*(parts[key][0] for key in new), *shared])

        need: Need = "unknown"
        if not made and own in self._kept:
            need, work = "history", f"cache hit: revision {self._kept[own][0]} has it"
        elif not made:
            need, work = "store", "cache hit: the store has it"
        elif not new:
            need = "shared"
        elif is_placeholder(recipe.base):
            work = f"unknown until the base is fetched: at most {work}"
        elif not is_inspected:
            work = f"unknown until inspected: at most {work}"
        elif not all(key in self.uploads for key in new):
            work = f"{work}, unless the store has it"
        else:
            need = "build"
        return PlannedBuild(target=target, need=need, message=work)

    @cached_property
    def _kept(self) -> dict[str, tuple[str, Stored]]:
        """What the revisions show of the store, by key, each with the id of its revision."""
        kept: dict[str, tuple[str, Stored]] = {}
        for revision in self.revisions:
            for build in (each for each in revision.builds if each.model):
                own = Stored(
                    build.upload or "",
                    size=build.size,
                    tensors=tuple(build.tensors or ()),
                    labels=build.labels,
                    device_memory=build.device_memory,
                )
                kept.setdefault(own_part(revision.recipe, build.target).key, (revision.id, own))
                if build.engine:
                    key = engine_part(revision.recipe, build.target).key
                    kept.setdefault(key, (revision.id, Stored(build.engine.upload)))
        return kept

    def _find(self, key: str) -> Stored | None:
        kept = self._kept[key][1] if key in self._kept else None
        return self.uploads.get(key) or kept or self._made.get(key)

    def _run(self, adapter: str, step: BuildStep | ExportStep) -> None:
        """Adds the Job's result, at the size of the largest model of the same base and engine."""
        made = Stored(_PREDICTED)
        key = export_key(step.recipe)
        if isinstance(step, BuildStep):
            key = artifact_key(step.recipe, step.target)
            alike = self._alike(step.recipe, step.target)
            largest = max(alike, key=lambda each: each[1].size or 0, default=None)
            # The size of a build with factors is not that of its engine.
            if largest and (is_packing(step.recipe) or not step.recipe.takes_factors):
                revision, build = largest
                made = replace(made, size=build.size, device_memory=build.device_memory)
                if build.engine:
                    # Only the store knows what a token takes in an engine's cache.
                    other = engine_part(revision.recipe, build.target).key
                    self.questions[other] = "artifacts"
                    made = replace(made, llm=found.llm if (found := self._find(other)) else None)
        self._made[key], self._made_for[key] = made, adapter

    def _with_engine(self, revision: Revision, build: Build) -> Build:
        """Fills in an engine that the store was not asked about. Size 0 stands for unknown."""
        part, serving = engine_part(revision.recipe, build.target), revision.serving
        upload = found.upload if (found := self._find(part.key)) else _PREDICTED
        sizes = {
            each.engine.model: each.engine.memory
            for other, each in self._alike(revision.recipe, build.target)
            if each.engine and other.serving.kv_cache_tokens == serving.kv_cache_tokens
        }
        name = engine_name(part, upload, serving)
        memory = sizes.get(name, max(sizes.values(), default=0))
        return build.replace(engine=Engine(model=name, upload=upload, memory=memory))

    def _alike(self, recipe: Recipe, target: Target) -> Iterator[tuple[Revision, Build]]:
        for each in self.revisions:
            is_alike = (each.recipe.base, each.recipe.engine) == (recipe.base, recipe.engine)
            if is_alike and (build := each.build_for(target)) and build.model:
                yield each, build


def _lacks_its_engine(revision: Revision, build: Build) -> bool:
    has_one = bool(revision.recipe.mode) or rules_of(revision.recipe.engine.backend).generates_text
    return has_one and build.model is not None and build.engine is None
