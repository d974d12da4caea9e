"""Finds a tensor under any spelling of its name.

One parameter has a name in the checkpoint, another in today's transformers, and either with or
without the bare model's prefix. Adapters and exported graphs use whichever their writer saw.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from triton_lora.adapters.families import Renames, family_of
from triton_lora.api.model import Json

# A nested model's renames start at its own root, as deep as `model.vision_tower.vision_model.`.
_MAX_NESTING = 3


class NameResolver:
    """Maps a spelling to the one of `names` that it means. `config` is the base's config.json.

    `names` may be checkpoint names or module names: it works in both directions.
    """

    def __init__(self, names: Iterable[str], config: Json) -> None:
        self._names = frozenset(names)
        self._family = family_of(config)

    def resolve(self, name: str) -> str | None:
        """None where no tensor has this name, or where it could mean several."""
        if name in self._names:
            return name
        if prefixed := self._names.intersection(self._with_other_prefixes(name)):
            return min(prefixed) if len(prefixed) == 1 else None
        renamed = self._renamed(name)
        for candidates in (renamed, self.spellings(name)):
            owners = {owner for spelling in candidates for owner in self._owners.get(spelling, ())}
            if owners:
                return owners.pop() if len(owners) == 1 else None
        return None

    def spellings(self, name: str) -> set[str]:
        """The name itself, what transformers renames it to, and those under other prefixes."""
        renamed = self._renamed(name)
        return renamed.union(*map(self._with_other_prefixes, renamed))

    @cached_property
    def _owners(self) -> dict[str, set[str]]:
        owners = defaultdict(set)
        for name in self._names:
            for spelling in self._renamed(name):
                owners[spelling].add(name)
        return owners

    def _with_other_prefixes(self, name: str) -> list[str]:
        prefixes = [f"{prefix}." for prefix in self._family.prefixes]
        added = [prefix + name for prefix in prefixes]
        return added + [name.removeprefix(p) for p in prefixes if name.startswith(p)]

    def _renamed(self, name: str) -> set[str]:
        # Which class will load the checkpoint is not known, so each class's outcome is kept.
        names = {name}
        for renames in self._family.renames:
            for known in list(names):
                roots = [0, *(dot.end() for dot in re.finditer(r"\.", known))]
                for root in roots[: _MAX_NESTING + 1]:
                    names.add(known[:root] + _apply(renames, known[root:]))
        return names


def _apply(renames: Renames, name: str) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name, count=1)
    return name
