"""Finds out who else writes an object's spec, from its labels, annotations and field managers."""

import json
from contextlib import suppress
from typing import Any

from triton_lora.api.commands import COMMANDS, annotation_of
from triton_lora.api.model import Json

# Not `kubectl-...`: Flux removes the fields of every manager whose name starts like that.
FIELD_MANAGER = "triton-lora"

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_ARGO_TRACKING = "argocd.argoproj.io/tracking-id"
_ARGO_LABEL = "argocd.argoproj.io/instance"
_ARGO_MANAGERS = {"argocd-controller", "argocd-application-controller"}
_FLUX = {"kustomize": "Kustomization", "helm": "HelmRelease"}
_ADDED_BY_TOOLS = {
    *(_LAST_APPLIED, _ARGO_TRACKING, _ARGO_LABEL, "argocd.argoproj.io/installation-id"),
    *(f"{tool}.toolkit.fluxcd.io/{key}" for tool in _FLUX for key in ("name", "namespace")),
    *("meta.helm.sh/release-name", "meta.helm.sh/release-namespace"),
    *map(annotation_of, COMMANDS),
}


def gitops_owner(found: Json) -> str | None:
    """Names the GitOps tool that syncs the object, such as `Flux (Kustomization ml/adapters)`."""
    metadata = found["metadata"]
    labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
    managers = {each.get("manager") for each in metadata.get("managedFields", [])}
    application = annotations.get(_ARGO_TRACKING, "").partition(":")[0] or labels.get(_ARGO_LABEL)
    if application or managers & _ARGO_MANAGERS:
        # Argo CD 2 tracks by this label. Helm charts set it too, so alone it proves nothing.
        application = application or labels.get("app.kubernetes.io/instance")
        return f"Argo CD (Application {application})" if application else "Argo CD"
    if (labels | annotations).get("kustomize.toolkit.fluxcd.io/reconcile") == "disabled":
        return None
    for tool, kind in _FLUX.items():
        if name := labels.get(f"{tool}.toolkit.fluxcd.io/name"):
            namespace = labels.get(f"{tool}.toolkit.fluxcd.io/namespace", metadata["namespace"])
            return f"Flux ({kind} {namespace}/{name})"
        if f"{tool}-controller" in managers:
            return "Flux"
    return None


def authored_metadata(found: Json) -> Json:
    metadata = found["metadata"]
    kept = {
        field: {k: v for k, v in metadata.get(field, {}).items() if k not in _ADDED_BY_TOOLS}
        for field in ("labels", "annotations")
    }
    names = {"name": metadata["name"], "namespace": metadata["namespace"]}
    return names | {field: values for field, values in kept.items() if values}


def applied_fields(found: Json) -> Json:
    """Returns the spec's fields that the last apply set. An apply can remove only those."""
    metadata = found["metadata"]
    applies = [
        _field_tree(each.get("fieldsV1", {}).get("f:spec", {}))
        for each in metadata.get("managedFields", [])
        if each.get("operation") == "Apply" or each.get("manager") in ("helm", "helm-controller")
    ]
    with suppress(LookupError, TypeError, ValueError):
        applies.append(dict(json.loads(metadata["annotations"][_LAST_APPLIED])["spec"]))
    tree: Json = {}
    for each in applies:
        tree = spec_after_apply(tree, {}, each)
    return tree


def spec_after_apply(live: Json, applied_before: Json, manifest: Json) -> Json:
    """Merges as an apply does, which keeps the fields that `kubectl scale` or a patch has set."""
    merged = {key: value for key, value in live.items() if key not in applied_before}
    for key, value in manifest.items():
        if isinstance(value, dict):
            below = (_mapping(live.get(key)), _mapping(applied_before.get(key)))
            merged[key] = spec_after_apply(*below, value)
        elif value is None:
            merged.pop(key, None)
        else:
            merged[key] = value
    return merged


def _mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _field_tree(fields: Json) -> Json:
    return {key[2:]: _field_tree(each) for key, each in fields.items() if key.startswith("f:")}
