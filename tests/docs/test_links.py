import ast
import re
from collections import Counter
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, code_spans, inline, name_of, tokens


def links(page):
    """(file, anchor) of those that stay in the repository."""
    for each in inline(page, "link_open", "image"):
        url = urlsplit(each.attrs.get("href") or each.attrs["src"])
        if not url.scheme:
            yield (page.parent / unquote(url.path)).resolve() if url.path else page, url.fragment


def anchors(page):
    """As GitHub makes them, which numbers a heading's repeats."""
    seen = Counter()
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchor = re.sub(r"[^-\w ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors(file))
    ]
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached, waiting = set(), [ROOT / "README.md"]
    while waiting:
        reached.add(page := waiting.pop())
        waiting += {file for file, _ in links(page) if file in PAGES} - reached
    assert [name_of(page) for page in (ROOT / "docs").rglob("*.md") if page not in reached] == []


def test_every_test_that_a_page_names_exists():
    spans = (span for page in PAGES for span in code_spans(page))
    named = [span.split("::") for span in spans if re.fullmatch(r"\S+\.py::\w+", span)]
    assert named

    def functions(file):
        body = ast.parse((ROOT / "tests" / file).read_text()).body
        return {getattr(node, "name", None) for node in body}

    assert [(file, test) for file, test in named if test not in functions(file)] == []
