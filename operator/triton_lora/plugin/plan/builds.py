"""For each target, whether a model has to be built, and how large it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from triton_lora.api.adapter import Build, Revision
from triton_lora.api.recipe import Target
from triton_lora.artifacts.identity import export_key
from triton_lora.artifacts.manifests import Artifact, Bundle, BundleKind
from triton_lora.artifacts.names import revision_model
from triton_lora.artifacts.parts import engine_part, own_part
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
            if each.recipe == recipe and each.model_for(target):
                return "history", f"cache hit: revision {each.id} has it", each.build_for(target)
        key, engine_key = own_part(recipe, target).key, engine_part(recipe, target).key
        own = self._find("artifacts", key, Artifact) if is_known(revision) else None
        computing = self._find("artifacts", engine_key, Artifact) if own and recipe.mode else own
        if own and computing:
            found = build_from(name, revision, target, Stored.of(own), Stored.of(computing), "")
            return "store", "cache hit: the store has it", found
        if (first := self._ordered.setdefault(key, name)) != name:
            return "shared", f"the same as for {first}", None
        if is_unseen(recipe.base):
            return "unknown", "unknown until the base is fetched: at most one build", None
        if not is_known(revision):
            return "unknown", "unknown until inspected: at most one build", None
        if self.problem:
            return "unknown", "one build, unless the store has it", None
        if not recipe.mode:
            return "build", "one build", None
        if self._find("artifacts", engine_key, Artifact):
            return "build", "one packing, with no GPU", None
        if (first := self._ordered.setdefault(engine_key, name)) != name:
            return "build", f"one packing, and the same engine as for {first}", None
        return "build", "one build of the shared engine, and one packing", None

    def _needs_export(self, name: str, revision: Revision) -> bool:
        key = export_key(revision.recipe)
        is_missing = self._find("exports", key, Bundle) is None and self.problem is None
        return is_missing and self._ordered.setdefault(key, name) == name

    def _like_a_sibling(self, revision: Revision, target: Target) -> Build:
        """A merged model is as large as its base, whichever adapter went into it."""
        alike = (revision.recipe.base, revision.recipe.engine)
        siblings = (
            each for each in self.history if (each.recipe.base, each.recipe.engine) == alike
        )
        builds = filter(None, (each.build_for(target) for each in siblings))
        largest = max(builds, key=lambda each: each.size or 0, default=Build(target=target))
        return Build(target=target, size=largest.size, engine=largest.engine)

    def _find(self, kind: BundleKind, key: str, model: type[B]) -> B | None:
        try:
            if self.store and not self.problem:
                return self.store.find(kind, key, model)
        except TritonLoraError as error:
            self.problem = error.message
        self.was_missed = True
        return None
