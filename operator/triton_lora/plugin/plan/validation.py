"""Validates a manifest as the API server would. A dry run there would need the right to write."""

import json
import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any

import celpy
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from triton_lora.api.crds import FORMAT_HINTS, schema_of
from triton_lora.api.model import Json
from triton_lora.api.resource import Resource


def faults_in(kind: type[Resource], manifest: Json) -> list[str]:
    schema = _schema(kind)
    if unknown := list(_unknown_fields(schema, manifest, "")):
        return unknown
    try:
        resource = kind.model_validate_json(json.dumps(manifest, default=list), strict=True)
    except ValidationError as error:
        return [f"{'.'.join(map(str, each['loc']))}: {_explained(each)}" for each in error.errors()]
    return list(_broken_rules(schema, resource.to_json() | {"status": {}}, ""))


def _explained(error: ErrorDetails) -> str:
    return FORMAT_HINTS.get(error.get("ctx", {}).get("pattern", ""), error["msg"])


@cache
def _schema(kind: type[Resource]) -> Json:
    return schema_of(kind)


def _children(schema: Json, value: Any, path: str) -> Iterator[tuple[Json, Any, str]]:
    if isinstance(value, dict):
        for key, each in value.items():
            if below := schema.get("properties", {}).get(key):
                yield below, each, f"{path}.{key}".lstrip(".")
    elif isinstance(value, list) and "items" in schema:
        for index, each in enumerate(value):
            yield schema["items"], each, f"{path}.{index}"


def _unknown_fields(schema: Json, value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict) and (known := schema.get("properties")):
        for key in (str(each) for each in value if each not in known):
            close = get_close_matches(key, known, n=1)
            hint = f". Did you mean {close[0]}?" if close else ""
            yield f"{path}.{key}: there is no such field{hint}".lstrip(".")
    for child in _children(schema, value, path):
        yield from _unknown_fields(*child)


def _broken_rules(schema: Json, value: Any, path: str) -> Iterator[str]:
    # The models check every other pattern.
    is_text = schema.get("x-kubernetes-int-or-string") and isinstance(value, str)
    is_malformed = is_text and not re.fullmatch(schema["pattern"], value)
    for rule in schema.get("x-kubernetes-validations", ()):
        if is_malformed or not _holds(rule["rule"], value):
            yield f"{path or 'metadata.name'}: {rule['message']}"
    for child in _children(schema, value, path):
        yield from _broken_rules(*child)


def _holds(rule: str, value: Any) -> bool:
    try:
        return bool(_program(rule).evaluate({"self": celpy.adapter.json_to_cel(value)}))
    except (celpy.evaluation.CELEvalError, ValueError):
        return False


@cache
def _program(rule: str) -> celpy.Runner:
    environment = celpy.Environment()
    return environment.program(environment.compile(rule))
