"""Writes the field tables of docs/reference/ from the schemas that the API server is given.

python -m tests.docs.reference
"""

import re
from pathlib import Path

import yaml
from pydantic import TypeAdapter

from triton_lora.api.crds import KINDS, schema_of
from triton_lora.api.memory import Size
from triton_lora.api.model import Duration, ObjectName
from triton_lora.api.selectors import LabelValue
from triton_lora.api.sources import Digest

FOLDER = Path(__file__).parents[2] / "docs" / "reference"
BEGIN = "<!-- From here on, `make generate` writes this page from the models. -->"
END = "<!-- End of the generated part. -->"

# These are shown by name, with a link to docs/reference/resources.md, and not as patterns.
_NAMED_PATTERNS = {
    TypeAdapter(annotation).json_schema()["pattern"]: name
    for name, annotation in {
        "digest": Digest,
        "duration": Duration,
        "label value": LabelValue,
        "name": ObjectName,
        "size": Size,
    }.items()
}
_BOUNDS = (
    ("minimum", "maximum", ""),
    ("minLength", "maxLength", " characters"),
    ("minItems", "maxItems", " items"),
    ("minProperties", "maxProperties", " keys"),
)
_HEADERS = {
    "spec": ("Field", "Type", "Default", "Limits", "Description"),
    "status": ("Field", "Type", "Description"),
}


def pages():
    """Yields each page's path and its text, with only the generated part rewritten."""
    for kind in KINDS:
        path = FOLDER / f"{kind.kind.lower()}.md"
        before, _, after = re.split(f"{re.escape(BEGIN)}|{re.escape(END)}", path.read_text())
        yield path, f"{before}{BEGIN}\n\n{describe(kind)}\n\n{END}{after}"


def describe(kind):
    schema = schema_of(kind)
    blocks = ["## Name", " ".join(f"{_sentence(rule)}." for rule in _rules(schema))]
    for part in _HEADERS:
        blocks += _Part(part).blocks(schema["properties"][part])
    return "\n\n".join(blocks)


class _Part:
    """The spec or the status: a table of its top-level fields, then one for each nested object."""

    def __init__(self, name):
        self._name = name
        self._described = []

    def blocks(self, schema):
        rows, sections = [], []
        for name, field in schema["properties"].items():
            path = f"{self._name}.{name}"
            row, *inner = self._rows(path, field, name in schema.get("required", ()))
            if inner:
                row["Field"] = f"[{row['Field']}](#{path.replace('.', '').lower()})"
                sections += [f"### {path}", self._table(inner)]
            rows.append(row)
        rules = [f"The API server rejects a {self._name} if {each}." for each in _rules(schema)]
        return [f"## {self._name.capitalize()}", self._table(rows), *rules, *sections]

    def _rows(self, path, field, is_required):
        row = {
            "Field": f"`{path.split('.', 2)[-1]}`",
            "Type": _type(field),
            "Default": "required" if is_required else _default(field),
            "Limits": "; ".join(_limits(field)),
            "Description": field["description"],
        }
        element = field.get("items", field)
        fields = element.get("properties", {})
        twin = next((where for where, known in self._described if known == fields), None)
        if twin:
            return [row | {"Description": f"{row['Description']} It has the fields of `{twin}`."}]
        path += "[]" if "items" in field else ""
        # Later objects with the same fields refer to this one, unless it has only one field.
        if len(fields) > 1:
            self._described.append((path, fields))
        rows = [row]
        for name, each in fields.items():
            rows += self._rows(f"{path}.{name}", each, name in element.get("required", ()))
        return rows

    def _table(self, rows):
        header = _HEADERS[self._name]
        lines = [
            " | ".join(row[column].replace("|", r"\|") for column in header).join(("| ", " |"))
            for row in (dict(zip(header, header, strict=True)), *rows)
        ]
        return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _type(field):
    if "enum" in field:
        return ", ".join(f"`{each}`" for each in field["enum"])
    if "items" in field:
        return f"list of {_type(field['items'])}"
    if "additionalProperties" in field:
        return f"map of {_type(field['additionalProperties'])}"
    if field.get("x-kubernetes-int-or-string"):
        return "integer or string"
    if name := _NAMED_PATTERNS.get(field.get("pattern")):
        return f"[{name}](resources.md#types)"
    return "time" if field.get("format") == "date-time" else field["type"]


def _default(field):
    # An object's default is those of its fields, which have their own rows.
    if "properties" in field or field.get("default") in (None, [], {}):
        return ""
    return f"`{yaml.safe_dump([field['default']], default_flow_style=True).strip()[1:-1]}`"


def _limits(field):
    if field.get("pattern") not in _NAMED_PATTERNS:
        for lower, upper, unit in _BOUNDS:
            if text := _range(field.get(lower), field.get(upper), field.get("exclusiveMinimum")):
                yield text + unit
        if "pattern" in field:
            yield f"`{field['pattern']}`"
    elif _NAMED_PATTERNS[field["pattern"]] == "name" and field["maxLength"] < 253:
        yield f"up to {field['maxLength']} characters"
    if rules := _rules(field):
        yield "validation errors: " + ", ".join(f'"{each}"' for each in rules)
    if element := field.get("items") or field.get("additionalProperties"):
        yield from (f"each {limit}" for limit in _limits(element))


def _range(low, high, excludes_low):
    low, high = (None if each is None else f"{each:,}".removesuffix(".0") for each in (low, high))
    if low and excludes_low:
        return f"above {low}" + (f", up to {high}" if high else "")
    if low and high:
        return f"{low} to {high}"
    return f"from {low}" if low else high and f"up to {high}"


def _rules(field):
    return [each["message"] for each in field.get("x-kubernetes-validations", ())]


def _sentence(text):
    return text[0].upper() + text[1:]


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
