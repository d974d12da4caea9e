"""The resources of a namespace as they would be after an apply."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.crds import KINDS
from triton_lora.api.model import API_VERSION, GROUP, RETRY_ANNOTATION, Json, Model
from triton_lora.api.pool import TritonPool
from triton_lora.api.resource import Resource
from triton_lora.api.sources import AllowedSource
from triton_lora.backends.registry import Defaults
from triton_lora.decide.observation import PoolView
from triton_lora.decide.prediction.namespace import NamespaceObservation, pool_of
from triton_lora.plugin.cluster import parsed
from triton_lora.plugin.gitops import applied_fields, spec_after_apply
from triton_lora.plugin.plan.manifests import Document, faults_in
from triton_lora.plugin.text import changes

R = TypeVar("R", bound=Resource)

_KINDS = {kind.kind: kind for kind in KINDS}
_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?")


class Problem(Model):
    subject: str
    reason: str
    message: str


@dataclass(frozen=True)
class Manifest:
    kind: type[Resource]
    namespace: str
    name: str
    content: Json


@dataclass(frozen=True)
class Proposed(Generic[R]):
    after: R
    before: R | None
    is_listed: bool = False
    """Whether it is in the files."""
    notes: tuple[str, ...] = ()

    @property
    def is_changed(self) -> bool:
        return self.after != self.before


@dataclass(frozen=True)
class Namespace:
    pools: Mapping[str, Proposed[TritonPool]]
    bases: Mapping[str, Proposed[BaseModel]]
    adapters: Mapping[str, Proposed[LoraAdapter]]

    def affected_pools(self) -> list[Proposed[TritonPool]]:
        names = set(self._affected_adapters().values())
        names |= {each.after.spec.pool for each in self.bases.values() if each.is_changed}
        return [pool for name, pool in self.pools.items() if pool.is_changed or name in names]

    def observation(
        self, views: Mapping[str, PoolView], defaults: Defaults
    ) -> NamespaceObservation:
        """`views` are those of the affected pools."""
        return NamespaceObservation(
            {name: views.get(name) or PoolView(each.after) for name, each in self.pools.items()},
            {name: each.after for name, each in self.bases.items()},
            {name: each.after for name, each in self.adapters.items()},
            list(self._affected_adapters()),
            defaults,
        )

    def approved_sources(self) -> list[AllowedSource]:
        """Returns the sources that the cluster's resources name before the change."""
        bases = [each.before.spec for each in self.bases.values() if each.before]
        pools = [each.before.spec for each in self.pools.values() if each.before]
        lists = [each.allowed_sources for each in bases] + [each.allowed_sources for each in pools]
        own = (
            AllowedSource(prefix=e.source.uri.partition("?")[0], endpoint=e.source.endpoint)
            for e in bases
        )
        return [*own, *(entry for each in lists for entry in each or ())]

    def _affected_adapters(self) -> dict[str, str | None]:
        """Returns the pool of each adapter that changes, or whose base or pool does."""
        affected = {}
        for name, adapter in self.adapters.items():
            base = self.bases.get(adapter.after.spec.base_model)
            pool = pool_of(adapter.after, base.after if base else None, self.pools)
            if any(e and e.is_changed for e in (adapter, base, self.pools.get(pool or ""))):
                affected[name] = pool
        return affected


def subject_of(kind: str, namespace: str, name: str) -> str:
    return f"{kind} {namespace}/{name}"


def pick_manifests(
    documents: Sequence[Document], namespace: str, is_forced: bool
) -> tuple[list[Manifest], list[Problem]]:
    """Returns the valid manifests of our kinds, and what is wrong with the others.

    `is_forced` says that the namespace was given with -n.
    """
    picked, problems = dict[tuple[str, str, str], Manifest](), []
    for document in filter(_is_ours, documents):
        content = _as_sent(document.content)
        metadata = content["metadata"] if isinstance(content.get("metadata"), dict) else {}
        home, name = metadata.get("namespace") or namespace, metadata.get("name")
        key = (str(content.get("kind")), str(home), str(name))
        faults = _faults(content, metadata)
        if is_forced and home != namespace:
            faults.append(f"its namespace is not {namespace}: leave out -n")
        if key in picked and picked[key].content.get("spec") != document.content.get("spec"):
            faults.append("it is given twice, with different specs: keep one")
        subject = f"{subject_of(*key)} in {document.place}"
        problems += [Problem(subject=subject, reason="Invalid", message=each) for each in faults]
        if not faults:
            picked[key] = Manifest(_KINDS[key[0]], key[1], key[2], document.content)
    return list(picked.values()), problems


def _is_ours(document: Document) -> bool:
    """Skips other projects' kinds of the same names, but not a typo in our own API group."""
    version, kind = str(document.content.get("apiVersion") or ""), document.content.get("kind")
    group = version.rpartition("/")[0]
    return group == GROUP or (str(kind) in _KINDS and (not group or "triton" in group))


def _faults(content: Json, metadata: Json) -> list[str]:
    if content.get("apiVersion") != API_VERSION:
        return [f"apiVersion must be {API_VERSION}"]
    if (kind := _KINDS.get(str(content.get("kind")))) is None:
        return [f"kind must be one of {', '.join(_KINDS)}"]
    # What `kubectl get -o yaml` adds is not the manifest's to set.
    authored = {k: v for k, v in metadata.items() if k in ("name", "labels", "annotations")}
    manifest = {k: v for k, v in content.items() if k != "status"} | {"metadata": authored}
    if faults := faults_in(kind, manifest):
        return faults
    names = {"name": metadata["name"], "namespace": metadata.get("namespace") or "default"}
    return [
        f"metadata.{key}: use lower-case letters, digits and dashes"
        for key, value in names.items()
        if not (isinstance(value, str) and _LABEL.fullmatch(value))
    ]


def propose(
    kind: type[R], live: Sequence[Json], manifests: Sequence[Manifest]
) -> Mapping[str, Proposed[R]]:
    """Applies the manifests to one namespace's live objects, and returns the result by name."""
    found = {each["metadata"]["name"]: each for each in live}
    proposed = {name: Proposed(now := parsed(kind, each), now) for name, each in found.items()}
    for manifest in manifests:
        if manifest.kind is kind:
            proposed[manifest.name] = _applied(kind, found.get(manifest.name), manifest)
    return dict(sorted(proposed.items()))


def _applied(kind: type[R], live: Json | None, manifest: Manifest) -> Proposed[R]:
    spec = manifest.content["spec"]
    metadata: Json = {"name": manifest.name, "namespace": manifest.namespace}
    alone = parsed(kind, {"metadata": metadata, "spec": _as_sent(spec)})
    if live is None:
        return Proposed(alone, None, is_listed=True)
    before, metadata = parsed(kind, live), dict(live["metadata"])
    merged = _as_sent(spec_after_apply(live["spec"], applied_fields(live), spec))
    if spec_of(parsed(kind, live | {"spec": merged})) != spec_of(before):
        metadata["generation"] = before.metadata.generation + 1
    if retry := (manifest.content["metadata"].get("annotations") or {}).get(RETRY_ANNOTATION):
        metadata["annotations"] = before.metadata.annotations | {RETRY_ANNOTATION: retry}
    after = parsed(kind, live | {"metadata": metadata, "spec": merged})
    notes = tuple(
        f"{field} stays {kept}, because an apply removes only what an earlier apply has set."
        for field, _, kept in changes(spec_of(alone), spec_of(after))
    )
    return Proposed(after, before, True, notes)


def spec_of(resource: Resource) -> Json:
    return dict(resource.to_json()["spec"])


def _as_sent(value: Any) -> Any:
    """Drops nulls and turns 2.0 into 2, as Kubernetes does."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {key: _as_sent(each) for key, each in value.items() if each is not None}
    return [_as_sent(each) for each in value] if isinstance(value, list) else value
