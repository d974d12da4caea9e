from pathlib import Path

import pytest

from triton_lora.api.crds import KINDS, crd, crd_files
from triton_lora.api.selectors import LabelSelector
from triton_lora.errors import Refusal

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("folder", ["crds", "charts/triton-lora-operator/files"])
def test_the_committed_crds_are_current(folder):
    committed = {path.name: path.read_text() for path in (ROOT / folder).iterdir()}
    assert committed == crd_files(), "run `make generate`"


@pytest.mark.parametrize("kind", KINDS)
def test_every_field_has_a_description(kind):
    def undescribed(schema, path):
        for name, field in schema.get("items", schema).get("properties", {}).items():
            if "description" not in field:
                yield f"{path}.{name}"
            yield from undescribed(field, f"{path}.{name}")

    schema = crd(kind)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    # The API server describes metadata itself, and refuses a description of ours.
    assert list(undescribed(schema, "")) == [".metadata"]


@pytest.mark.parametrize(
    ("operator", "values", "query", "matches"),
    [
        ("In", ["x", "y"], "k in (x,y)", [True, False, False]),
        ("NotIn", ["x"], "k notin (x)", [False, True, True]),
        ("Exists", [], "k", [True, True, False]),
        ("DoesNotExist", [], "!k", [False, False, True]),
    ],
)
def test_a_selector_asks_the_server_for_what_it_matches(operator, values, query, matches):
    selector = LabelSelector(
        matchExpressions=[{"key": "k", "operator": operator, "values": values}]
    )
    assert selector.query() == query
    assert [selector.matches(labels) for labels in ({"k": "x"}, {"k": "z"}, {})] == matches


def test_a_label_key_cannot_add_terms_to_the_query():
    with pytest.raises(Refusal, match="no label key"):
        LabelSelector(matchLabels={"a,b": "x"}).query()
