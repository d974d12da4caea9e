"""For each target, whether a model has to be built, and how large it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from triton_lora.api.adapter import Build, Engine, Revision
from triton_lora.api.recipe import Recipe, Target
from triton_lora.artifacts.identity import export_key
from triton_lora.artifacts.manifests import Artifact, Bundle, BundleKind
from triton_lora.artifacts.names import revision_model
from triton_lora.artifacts.parts import engine_name, engine_part, own_part
from triton_lora.decide.engines import unbuildable
from triton_lora.decide.observation import Defaults, PoolView, Stored
from triton_lora.decide.targets import coming_targets, engine_target, present_targets
from triton_lora.decide.works import build_from
from triton_lora.errors import TritonLoraError
from triton_lora.plugin.plan.foresight import is_known, is_unseen
from triton_lora.plugin.plan.result import Need, PlannedBuild

if TYPE_CHECKING:
    from triton_lora.clients.model_store import ModelStore

B = TypeVar("B", bound=Bundle)


@dataclass(frozen=True)
class Provision:
    revision: Revision
    """With a build for every target, as if all Jobs had run."""
    builds: list[PlannedBuild]
    needs_export: bool
    estimated: set[Target]


@dataclass
class Stock:
    """What one pool's store holds, and what the plan has ordered for it so far."""

    history: Sequence[Revision]
    store: "ModelStore | None"
    problem: str | None = None
    """Why the store is not asked."""
    was_missed: bool = False
    _ordered: dict[str, str] = field(default_factory=dict)

    def provide(
        self, name: str, revision: Revision, pool: PoolView, defaults: Defaults
    ) -> Provision:
        servers = present_targets(pool) + coming_targets(pool)
        targets = (engine_target(e, revision.recipe, pool.resource.spec, defaults) for e in servers)
        builds, planned, estimated = [], [], set()
        for target in dict.fromkeys(filter(None, targets)):
            if failure := unbuildable(revision.recipe, target):
                builds.append(Build(target=target, failure=failure))
                continue
            need, message, found = self._need(name, revision, target)
            planned.append(PlannedBuild(target=target, need=need, message=message))
            if found is None:
                found = self._like_a_sibling(revision, target)
                estimated.add(target)
            model = revision.model_for(target) or revision_model(name, revision.id)
            builds.append(found.model_copy(update={"model": model}))
        is_built = any(each.need == "build" for each in planned) and not revision.recipe.is_llm
        built = revision.model_copy(update={"builds": builds})
        return Provision(built, planned, is_built and self._needs_export(name, revision), estimated)

    def _need(
        self, name: str, revision: Revision, target: Target
    ) -> tuple[Need, str, Build | None]:
        recipe = revision.recipe
        for each in self.history:
            if each.recipe == recipe and (kept := each.build_for(target)) and kept.model:
                if kept.engine and each.serving != revision.serving:
                    kept = self._stored(name, revision, target) or _like(kept, recipe, revision)
                return "history", f"cache hit: revision {each.id} has it", kept
        if found := self._stored(name, revision, target):
            return "store", "cache hit: the store has it", found
        if (first := self._ordered.setdefault(own_part(recipe, target).key, name)) != name:
            return "shared", f"the same as for {first}", None
        work = self._packing(name, recipe, target) if recipe.mode else "one build"
        if is_unseen(recipe.base):
            return "unknown", f"unknown until the base is fetched: at most {work}", None
        if not is_known(revision):
            return "unknown", f"unknown until inspected: at most {work}", None
        if self.problem:
            return "unknown", f"{work}, unless the store has it", None
        return "build", work, None

    def _stored(self, name: str, revision: Revision, target: Target) -> Build | None:
        recipe = revision.recipe
        key, engine_key = own_part(recipe, target).key, engine_part(recipe, target).key
        own = self._find("artifacts", key, Artifact) if is_known(revision) else None
        computing = self._find("artifacts", engine_key, Artifact) if own and recipe.mode else own
        if not (own and computing):
            return None
        return build_from(name, revision, target, Stored.of(own), Stored.of(computing), "")

    def _packing(self, name: str, recipe: Recipe, target: Target) -> str:
        key = engine_part(recipe, target).key
        if self._siblings(recipe, target) or self._find("artifacts", key, Artifact):
            return "one packing, with no GPU"
        if (first := self._ordered.setdefault(key, name)) != name:
            return f"one packing, and the same engine as for {first}"
        return "one build of the shared engine, and one packing"

    def _needs_export(self, name: str, revision: Revision) -> bool:
        key = export_key(revision.recipe)
        is_missing = self._find("exports", key, Bundle) is None and self.problem is None
        return is_missing and self._ordered.setdefault(key, name) == name

    def _like_a_sibling(self, revision: Revision, target: Target) -> Build:
        """A merged model is as large as its base, whichever adapter went into it."""
        recipe = revision.recipe
        if siblings := self._siblings(recipe, target):
            sibling, build = max(
                siblings, key=lambda each: (each[0].serving == revision.serving, each[1].size or 0)
            )
            return _like(build, sibling.recipe, revision)
        # Of no known size yet, but named, so that all who will share it count it once.
        engine = Engine(model="", upload="", memory=0) if recipe.mode else None
        return _like(Build(target=target, engine=engine), recipe, revision)

    def _siblings(self, recipe: Recipe, target: Target) -> list[tuple[Revision, Build]]:
        return [
            (each, build)
            for each in self.history
            if (each.recipe.base, each.recipe.engine) == (recipe.base, recipe.engine)
            and (build := each.build_for(target))
            and build.model
        ]

    def _find(self, kind: BundleKind, key: str, model: type[B]) -> B | None:
        try:
            if self.store and not self.problem:
                return self.store.find(kind, key, model)
        except TritonLoraError as error:
            self.problem = error.message
        self.was_missed = True
        return None


def _like(build: Build, made_by: Recipe, revision: Revision) -> Build:
    """The sizes of a build. With other cache settings, its files make another engine."""
    if engine := build.engine:
        name = engine_name(engine_part(made_by, build.target), engine.upload, revision.serving)
        engine = engine.model_copy(update={"model": name})
    return Build(target=build.target, size=build.size, engine=engine)
