import ast
import re

import pytest

from tests.docs import reasons
from tests.docs.pages import ROOT, code_spans

PAGE = ROOT / "docs" / "troubleshooting.md"


@pytest.fixture(scope="module")
def nodes():
    return list(reasons.nodes())


def test_every_reason_in_the_source_is_explained(nodes):
    found = reasons.reasons(nodes)

    # One of each way in which the source names a reason.
    assert {"SourceDenied", "LoadFailed", "Paused", "Switched", "Evicted", "PodTaken"} < found
    assert sorted(found - set(code_spans(PAGE))) == []


def test_every_explained_reason_is_in_the_source(nodes):
    cells = re.findall(r"^\| (`.*?) \|", PAGE.read_text(), re.MULTILINE)
    explained = {word for cell in cells for word in reasons.WORD.findall(cell)}
    constants = {each.value for each in nodes if isinstance(each, ast.Constant)}

    assert "NoRoom" in explained
    assert sorted(explained - constants) == []
