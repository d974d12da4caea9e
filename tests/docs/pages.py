"""The project's Markdown pages, parsed as GitHub does."""

from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
_FOLDERS = ("docs", "examples", "charts", "deploy")
PAGES = sorted([*ROOT.glob("*.md"), *(p for each in _FOLDERS for p in (ROOT / each).rglob("*.md"))])


def name_of(path):
    return path.relative_to(ROOT).as_posix()


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def inline(page, *types):
    children = (child for token in tokens(page) for child in token.children or ())
    return [child for child in children if child.type in types]


def code_spans(page):
    return [each.content for each in inline(page, "code_inline")]


def code_blocks(page, *languages):
    """(line, text)"""
    fences = (each for each in tokens(page) if each.type == "fence")
    return [(each.map[0] + 1, each.content) for each in fences if each.info.strip() in languages]


def commands_under(page, heading):
    """The `sh` blocks between that heading and the next."""
    found, current = [], None
    for before, token in pairwise(tokens(page)):
        if before.type == "heading_open":
            current = token.content
        elif current == heading and (token.type, token.info) == ("fence", "sh"):
            found.append(token.content)
    return found
