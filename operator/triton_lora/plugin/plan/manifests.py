"""Reads and validates manifests as `kubectl apply -f` and the API server would.

A dry run on the server would need the right to write.
"""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import celpy
import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from triton_lora.api.crds import FORMAT_HINTS, schema_of
from triton_lora.api.model import Json
from triton_lora.api.resource import Resource
from triton_lora.errors import Refusal

MAX_BYTES = 16 * 2**20
MAX_VALUES = 1_000_000
MAX_DEPTH = 100
_SUFFIXES = (".yaml", ".yml", ".json")
_schema_of = cache(schema_of)


@dataclass(frozen=True)
class Document:
    place: str
    content: Json


class _Loader(yaml.SafeLoader):
    """Like Kubernetes, it reads 1e-3 as a number and a date as text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?$"),
    list("-+.0123456789"),
)
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(
        f"tag:yaml.org,2002:{_tag}", _Loader.yaml_constructors["tag:yaml.org,2002:str"]
    )


def read_documents(names: Sequence[str], recursive: bool = False) -> list[Document]:
    files = dict.fromkeys(file for name in names for file in _files(name, recursive))
    return [each for file in files for each in parse_documents(_read(file), _shown(file))]


def parse_documents(data: bytes, place: str) -> list[Document]:
    if len(data) > MAX_BYTES:
        raise _invalid(place, f"it is larger than {MAX_BYTES // 2**20} MiB. Split it")
    try:
        # Decoded as json.loads does. Files that were joined with `cat` each bring their own BOM.
        text = re.sub("(?m)^\ufeff", "", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        raise _invalid(place, f"byte {error.start} is not UTF-8. Save it as UTF-8") from error
    values = _json_values(text) or _yaml_values(text, place)
    return [Document(place, each) for value in values for each in _objects(value, place)]


def _files(name: str, recursive: bool) -> list[Path | None]:
    """None stands for standard input."""
    if name == "-":
        return [None]
    if not (path := Path(name)).is_dir():
        return [path]
    found = path.rglob("*") if recursive else path.iterdir()
    return [
        each
        for each in sorted(found)
        if each.suffix in _SUFFIXES
        and each.is_file()
        and not any(part.startswith(".") for part in each.relative_to(path).parts)
    ]


def _shown(file: Path | None) -> str:
    return str(file) if file else "standard input"


def _read(file: Path | None) -> bytes:
    try:
        if file is None:
            return sys.stdin.buffer.read(MAX_BYTES + 1)
        with file.open("rb") as opened:
            return opened.read(MAX_BYTES + 1)
    except OSError as error:
        raise _invalid(_shown(file), f"{error.strerror}. Check -f") from error


def _json_values(text: str) -> list[Any]:
    """Parses one JSON value or several, as jq prints them. Returns none if it is not JSON."""
    values, at, decoder, visible = [], 0, json.JSONDecoder(), re.compile(r"\S")
    try:
        while start := visible.search(text, at):
            value, at = decoder.raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError):
        return []
    return values


def _yaml_values(text: str, place: str) -> list[Any]:
    try:
        _check_size(text, place)
        loader, values = _Loader(text), []
        while loader.check_node():
            node = loader.get_node()
            _check_keys(node, place)
            values.append(loader.construct_document(node))
        return values
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ". Render templates first" if "{{" in text else ""
        raise _invalid(
            place, f"it is neither YAML nor JSON{line}: {error.problem}{hint}"
        ) from error
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise _invalid(place, f"it is neither YAML nor JSON: {cause}") from error
    except LookupError as error:
        raise _invalid(place, "a value does not fit its tag, such as !!bool") from error


def _check_size(text: str, place: str) -> None:
    """Counts values as if every alias were written out, before anything is built from them."""
    count, sizes, opened = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            endless = any(anchor == event.anchor for anchor, _ in opened)
            count += MAX_VALUES if endless else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
        if count > MAX_VALUES:
            raise _invalid(
                place, f"with its aliases written out it has over {MAX_VALUES:,} values. Split it"
            )
        if len(opened) > MAX_DEPTH:
            raise _invalid(place, f"it is nested over {MAX_DEPTH} levels deep")


def _check_keys(document: yaml.Node | None, place: str) -> None:
    """Refuses a repeated key. Without `---`, a second object would silently replace the first."""
    if not isinstance(document, yaml.MappingNode):
        return
    seen = set()
    for key, _ in document.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in seen:
                line = key.start_mark.line + 1
                raise _invalid(place, f"line {line} repeats {key.value!r}. Put --- between objects")
            seen.add(key.value)


def _objects(value: Any, place: str, depth: int = 0) -> Iterator[Json]:
    if depth > MAX_DEPTH:
        raise _invalid(place, f"it is nested over {MAX_DEPTH} levels deep")
    if isinstance(value, dict) and isinstance(value.get("items"), list):
        value = value["items"]
    if isinstance(value, list):
        for each in value:
            yield from _objects(each, place, depth + 1)
    elif isinstance(value, dict):
        yield value
    elif value is not None:
        raise _invalid(place, "it holds something other than Kubernetes objects. Check -f")


def _invalid(place: str, cause: str) -> Refusal:
    return Refusal("InvalidManifest", f"Cannot read {place}: {cause}.")


def faults_in(kind: type[Resource], manifest: Json) -> list[str]:
    schema = _schema_of(kind)
    if unknown := list(_unknown_fields(schema, manifest, "")):
        return unknown
    try:
        resource = kind.model_validate_json(json.dumps(manifest, default=list), strict=True)
    except ValidationError as error:
        return list(map(_explained, error.errors()))
    return list(_broken_rules(schema, resource.to_json() | {"status": {}}, ""))


def _explained(error: ErrorDetails) -> str:
    hint = FORMAT_HINTS.get(error.get("ctx", {}).get("pattern", ""), error["msg"])
    return f"{'.'.join(map(str, error['loc']))}: {hint}"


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
