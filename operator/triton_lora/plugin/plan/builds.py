"""For each target, whether a model has to be built, and how large it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from triton_lora.api.adapter import Build, Engine, Revision
from triton_lora.api.recipe import Recipe, Target
from triton_lora.backends.registry import Defaults, rules_of
from triton_lora.decide.build.targets import coming_targets, engine_target, present_targets
from triton_lora.decide.build.tasks import build_from, engine_for
from triton_lora.decide.observation import PoolView, Stored
from triton_lora.errors import TritonLoraError
from triton_lora.identity.keys import export_key
from triton_lora.identity.manifests import Artifact, Bundle, BundleKind
from triton_lora.identity.names import revision_model
from triton_lora.identity.parts import engine_name, engine_part, own_part
from triton_lora.plugin.plan.foresight import is_known, is_unseen
from triton_lora.plugin.plan.result import Need, PlannedBuild

if TYPE_CHECKING:
    from triton_lora.store.model_store import ModelStore

B = TypeVar("B", bound=Bundle)


@dataclass(frozen=True)
class Provision:
    revision: Revision
    """With a build for every target, as if all Jobs had run."""
    builds: list[PlannedBuild]
    needs_export: bool
    estimated: set[Target]
    notes: Sequence[str] = ()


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
        builds, planned, estimated, notes = [], [], set(), []
        images = {each.image for each in present_targets(pool)}
        for target in dict.fromkeys(filter(None, targets)):
            if failure := rules_of(revision.recipe.engine.backend).unbuildable(
                revision.recipe, target
            ):
                builds.append(Build(target=target, failure=failure))
                # For a pod's own image it is an obstacle. This one holds up no rollout.
                if target.image not in images and not revision.build_for(target):
                    notes.append(f"It cannot be prebuilt ({failure.reason}). {failure.message}")
                continue
            need, message, found = self._need(name, revision, target)
            planned.append(PlannedBuild(target=target, need=need, message=message))
            if found is None:
                found = self._like_a_sibling(revision, target)
                estimated.add(target)
            model = revision.model_for(target) or revision_model(name, revision.id)
            builds.append(found.replace(model=model))
        is_built = (
            any(each.need == "build" for each in planned)
            and not rules_of(revision.recipe.engine.backend).generates_text
        )
        built = revision.replace(builds=builds)
        needs_export = is_built and self._needs_export(name, revision)
        return Provision(built, planned, needs_export, estimated, list(dict.fromkeys(notes)))

    def _need(
        self, name: str, revision: Revision, target: Target
    ) -> tuple[Need, str, Build | None]:
        recipe = revision.recipe
        for each in sorted(self.history, key=lambda each: each.serving != revision.serving):
            if each.recipe == recipe and (kept := each.build_for(target)) and kept.model:
                if kept.engine and each.serving != revision.serving:
                    kept = self._stored(name, revision, target) or self._like(kept, each, revision)
                return "history", f"cache hit: revision {each.id} has it", kept
        if found := self._stored(name, revision, target):
            return "store", "cache hit: the store has it", found
        need, work = (self._order_parts if recipe.mode else self._order)(name, revision, target)
        if need != "build":
            return need, work, None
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

    def _order(self, name: str, revision: Revision, target: Target) -> tuple[Need, str]:
        first = self._ordered.setdefault(own_part(revision.recipe, target).key, name)
        return ("build", "one build") if first == name else ("shared", f"the same as for {first}")

    def _order_parts(self, name: str, revision: Revision, target: Target) -> tuple[Need, str]:
        """A runtime adapter's engine is for all adapters, and its packing for all targets."""
        recipe = revision.recipe
        engine, packing = engine_part(recipe, target).key, own_part(recipe, target).key
        packer = self._ordered.get(packing)
        packs = packer is None and not self._is_packed(revision, target)
        if packs:
            self._ordered[packing] = name
        if self._siblings(recipe, target) or self._find("artifacts", engine, Artifact):
            if packs:
                return "build", "one packing, with no GPU"
            if packer:
                return "shared", f"the same packing as for {packer}"
            return "history", "cache hit: the engine and the packing exist"
        if (first := self._ordered.setdefault(engine, name)) == name:
            return "build", f"one build of the shared engine{', and one packing' if packs else ''}"
        if packs:
            return "build", f"one packing, and the same engine as for {first}"
        return "shared", f"the same engine as for {first}"

    def _is_packed(self, revision: Revision, target: Target) -> bool:
        part = own_part(revision.recipe, target)
        built = (each for each in self.history if any(build.model for build in each.builds))
        if any(own_part(each.recipe, target) == part for each in built):
            return True
        return is_known(revision) and self._find("artifacts", part.key, Artifact) is not None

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
            return self._like(build, sibling, revision)
        # Of no known size yet, but named, so that all who will share it count it once.
        engine = Engine(model="", upload="", memory=0) if recipe.mode else None
        return self._like(Build(target=target, engine=engine), revision, revision)

    def _like(self, build: Build, made_for: Revision, revision: Revision) -> Build:
        """The sizes of a build. With other cache settings, its files make another engine."""
        if engine := build.engine:
            part, memory = engine_part(made_for.recipe, build.target), engine.memory
            if made_for.serving.kv_cache_tokens != revision.serving.kv_cache_tokens:
                # Only the store knows what a token takes. No bytes stand for an unknown size.
                found = self._find("artifacts", part.key, Artifact)
                resized = engine_for(revision, build.target, Stored.of(found)) if found else None
                memory = resized.memory if resized else 0
            name = engine_name(part, engine.upload, revision.serving)
            engine = engine.replace(model=name, memory=memory)
        return Build(
            target=build.target, size=build.size, device_memory=build.device_memory, engine=engine
        )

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
