"""Generates the CRDs from the models.

The API server takes a small dialect of JSON Schema and silently drops some of the rest, so a
keyword that is not known here is an error.
"""

from typing import Any

import yaml

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.memory import SIZE_PATTERN
from triton_lora.api.model import DURATION_PATTERN, GROUP, VERSION, Json, cel
from triton_lora.api.pool import TritonPool
from triton_lora.api.resource import Resource

KINDS: tuple[type[Resource], ...] = (TritonPool, BaseModel, LoraAdapter)

_KEPT = {
    *("type", "format", "enum", "pattern", "required", "minimum", "maximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "maxProperties"),
}
# Deleting a CRD deletes every adapter, and each of these tools reads only its own annotation.
_NEVER_PRUNED = {
    "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
    "helm.sh/resource-policy": "keep",
    "kustomize.toolkit.fluxcd.io/prune": "disabled",
}
# Without a hint, the API server answers a mistyped value with the bare regular expression.
FORMAT_HINTS = {
    DURATION_PATTERN: "write a duration in whole hours, minutes and seconds, such as 5m or 1h30m",
    SIZE_PATTERN: "write a size as Kubernetes does, such as 512Mi or 20Gi",
}
# Longer than either pattern allows. A CEL rule on an unbounded string exceeds the cost limit.
_LONGEST_VALUE = 32
_SCALE = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.readyReplicas"}

_READY = '.status.conditions[?(@.type=="Ready")]'
_STATE = {"Ready": f"{_READY}.status", "Phase": f"{_READY}.reason"}
_AGE = ".metadata.creationTimestamp"
# The columns of `kubectl get`. Every kind also has a last one, Message.
_COLUMNS: dict[type[Resource], dict[str, str]] = {
    TritonPool: {
        **_STATE,
        "Pods": ".status.pods",
        "Prebuilt": '.status.conditions[?(@.type=="Prebuilt")].status',
        "Store": ".spec.store.uri",
        "Age": _AGE,
    },
    BaseModel: {
        "Pool": ".spec.pool",
        **_STATE,
        "Source": ".spec.source.uri",
        "Age": _AGE,
        "Digest": ".status.snapshots[0].digest",
    },
    LoraAdapter: {
        "Base": ".spec.baseModel",
        **_STATE,
        "Serving": ".status.serving",
        "Target": ".status.target",
        "Pods": ".status.pods",
        "Age": _AGE,
        "Digest": ".status.history[0].recipe.adapter",
    },
}
_WIDE_COLUMNS = ("Digest", "Message")


def crd_files() -> dict[str, str]:
    header = "# Generated from the models by `make generate`. Do not edit.\n"
    return {
        f"{kind.plural}.yaml": header + yaml.safe_dump(crd(kind), sort_keys=False, width=100)
        for kind in KINDS
    }


def schema_of(kind: type[Resource]) -> Json:
    source = kind.model_json_schema()
    del source["properties"]["metadata"]
    schema = _convert(source, source.pop("$defs"))
    schema["required"] = ["spec"]
    schema["properties"] = {
        "apiVersion": {"type": "string", "description": "The API group and version."},
        "kind": {"type": "string", "description": "The kind of this object."},
        "metadata": {"type": "object"},
        **schema["properties"],
    }
    return schema | cel(*kind.name_rules)


def crd(kind: type[Resource]) -> Json:
    schema = schema_of(kind)
    _explain_formats(schema["properties"]["spec"])
    columns = [
        {
            "name": name,
            "type": "date" if path == _AGE else "string",
            "jsonPath": path,
            "priority": int(name in _WIDE_COLUMNS),
        }
        for name, path in (_COLUMNS[kind] | {"Message": f"{_READY}.message"}).items()
    ]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{GROUP}", "annotations": dict(_NEVER_PRUNED)},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind.kind,
                "plural": kind.plural,
                "singular": kind.kind.lower(),
                "categories": ["triton-lora"],
                **({"shortNames": list(kind.short_names)} if kind.short_names else {}),
            },
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}} | ({"scale": _SCALE} if kind.scales else {}),
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _explain_formats(schema: Json) -> None:
    """Replaces each pattern that has a hint by a CEL rule whose message is that hint."""
    if hint := FORMAT_HINTS.get(schema.get("pattern", "")):
        fits = f"self.matches(r'{schema.pop('pattern')}')"
        others = schema.get("x-kubernetes-validations", ())
        guarded = ((f"!{fits} || {each['rule']}", each["message"]) for each in others)
        schema |= cel((fits, hint), *guarded)
        schema.setdefault("maxLength", _LONGEST_VALUE)
    for child in (*schema.get("properties", {}).values(), schema.get("items")):
        if child:
            _explain_formats(child)


def _convert(source: Json, definitions: Json) -> Json:
    source = dict(source)
    if options := source.pop("anyOf", None):
        (present,) = (option for option in options if option != {"type": "null"})
        return _convert(present | source, definitions)
    if reference := source.pop("$ref", None):
        return _convert(definitions[reference.rpartition("/")[2]] | source, definitions)

    schema: Json = {}
    for keyword, value in source.items():
        if keyword in _KEPT or keyword.startswith("x-kubernetes-"):
            schema[keyword] = value
        elif keyword == "description":
            schema[keyword] = " ".join(value.split())
        elif keyword == "exclusiveMinimum":
            schema |= {"minimum": value, keyword: True}
        elif keyword == "const":
            schema["enum"] = [value]
        elif keyword == "default":
            if value is not None:
                schema[keyword] = _without_nulls(value)
        elif keyword == "properties":
            schema[keyword] = {name: _convert(each, definitions) for name, each in value.items()}
        elif keyword in ("items", "additionalProperties"):
            schema[keyword] = _convert(value, definitions)
        elif keyword != "title":
            raise ValueError(f"No rule turns the schema keyword {keyword!r} into a CRD's.")
    return schema


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return value
