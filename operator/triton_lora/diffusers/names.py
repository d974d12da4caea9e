"""The names of the LoraAdapters that one file becomes."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping

from triton_lora.api.adapter import RESERVED_PREFIX

PART_ENDINGS = {"text_encoder": "-text", "text_encoder_2": "-text-2"}
"""A text encoder's part is served under the adapter's name, with this ending."""
_LONGEST = 40 - max(map(len, PART_ENDINGS.values()))
_MARK_LENGTH = 6


def names_for(stems: Mapping[str, str]) -> dict[str, str]:
    """Returns a valid name for each path, from its stem. Names that would clash get a mark."""
    wanted = {path: _slug(stem) for path, stem in stems.items()}
    taken = Counter(name + e for name in wanted.values() for e in ("", *PART_ENDINGS.values()))

    def name_of(path: str) -> str:
        name, stem = wanted[path], stems[path]
        # Of a name in another script, only digits or a version would be left.
        is_whole = all(each.isascii() for each in _folded(stem) if each.isalpha())
        # The file that has the very name keeps it, when a look-alike is added.
        is_exact = name == stem and list(stems.values()).count(stem) == 1
        is_free = taken[name] == 1 or (
            is_exact and list(wanted.values()).count(name) == taken[name]
        )
        if is_whole and is_free and len(name) <= _LONGEST:
            return name
        mark = hashlib.sha256(path.encode()).hexdigest()[:_MARK_LENGTH]
        return f"{name[: _LONGEST - _MARK_LENGTH - 1].rstrip('-')}-{mark}"

    return {path: name_of(path) for path in stems}


def _folded(text: str) -> str:
    """Returns it in lower case and without accents."""
    parts = unicodedata.normalize("NFKD", text.casefold())
    return "".join(each for each in parts if not unicodedata.combining(each))


def _slug(stem: str) -> str:
    name = re.sub("[^a-z0-9]+", "-", _folded(stem)).strip("-")
    is_valid = name[:1].isalpha() and not f"{name}-".startswith(RESERVED_PREFIX)
    return name if is_valid else f"lora-{name}".rstrip("-")
