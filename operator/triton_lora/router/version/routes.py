"""Which revision a request came through, and what its folder says about it.

An ensemble cannot tell its step who called. So each revision maps `max_tokens` onto one further
input for each digit of its digest, and the names of the inputs that arrive spell the digest.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

ROUTE_FILE = "route.json"
ROUTE_FORMAT = 1
DIGITS = 12
# As `max_tokens`, it asks a name which revision it leads to.
WHICH_REVISION = -(2**31)
_SELECTOR = "route_"


class BadRequest(Exception):
    pass


@dataclass(frozen=True)
class Route:
    digest: str
    engine: str
    llmapi: bool
    precision: str
    end_ids: list[int]
    max_input_length: int
    max_sequence_length: int
    task_id: int | None
    vllm: dict[str, Any] | None = None


def selectors_of(digest: str) -> list[str]:
    return [f"{_SELECTOR}{place:x}{digit}" for place, digit in enumerate(digest)]


def all_selectors() -> list[str]:
    return sorted(name for digit in range(16) for name in selectors_of(f"{digit:x}" * DIGITS))


def is_selector(name: str) -> bool:
    return name.startswith(_SELECTOR)


def digest_in(inputs: Iterable[str]) -> str:
    return "".join(name[-1] for name in sorted(inputs) if is_selector(name))


def find_file(repository: Path, digest: str, name: str) -> Path:
    """Returns a file of the revision. Folders with the same digest have the same files."""
    for path in repository.glob(f"*--{digest}/1/{name}"):
        return path
    raise BadRequest(f"{repository} has no revision {digest} with a file {name}.")


@lru_cache(maxsize=4096)
def read_route(repository: Path, digest: str) -> Route:
    fields = json.loads(find_file(repository, digest, ROUTE_FILE).read_bytes())
    if fields["format"] > ROUTE_FORMAT:
        raise RuntimeError("This router is older than the revision: restart the pod.")
    known = (name for name in Route.__dataclass_fields__ if name != "digest")
    return Route(digest=digest, **{name: fields[name] for name in known if name in fields})
