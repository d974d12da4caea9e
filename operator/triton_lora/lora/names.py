"""Finds a tensor under any spelling of its name.

One parameter has a name in the checkpoint, another in today's transformers, and either with or
without the bare model's prefix. Adapters and exported graphs use whichever their writer saw.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import filterfalse

from triton_lora.api.model import Json
from triton_lora.lora.base.families import Renames, family_of

# A nested model's renames start at its own root, as deep as `model.vision_tower.vision_model.`.
_MAX_NESTING = 3
# CLIP and its kin have two models with the same layer names, and each drops its prefix when alone.
_TOWER = re.compile(r"text_model|vision_model")


class NameResolver:
    """Maps a spelling to the one of `names` that it means. `config` is the base's config.json.

    `names` may be checkpoint names or module names: it works in both directions.
    """

    def __init__(self, names: Iterable[str], config: Json) -> None:
        self._names = frozenset(names)
        self._family = family_of(config)
        self._model_type = str(config.get("model_type"))

    def resolve(self, name: str, *, converted: bool = False) -> str | None:
        """Returns the tensor that `name` means, or None if there is none or there are several.

        Set `converted` to also find renamed tensors that loading splits, fuses or permutes. The
        caller must then convert them in the same way.
        """
        if name in self._names:
            return name
        tower = self._tower_of(name)
        for candidates in self._candidates(name, converted):
            if found := [n for n in candidates if not tower or self._tower_of(n) in (tower, None)]:
                return found[0] if len(found) == 1 else None
        return None

    def spellings(self, name: str) -> set[str]:
        """Returns the name, what transformers renames it to, and each under other prefixes."""
        renamed = self._renamed(name)
        return renamed.union(*map(self._with_other_prefixes, renamed))

    def _candidates(self, name: str, converted: bool) -> Iterator[frozenset[str]]:
        """Yields sets of matches, from the closest kind to the loosest."""
        yield self._names.intersection(self._with_other_prefixes(name))
        if not converted and self.is_converted(name):
            return
        for spell in (self._renamed, self.spellings):
            owners = {owner for each in spell(name) for owner in self._owners.get(each, ())}
            yield frozenset(owners if converted else filterfalse(self.is_converted, owners))

    def is_converted(self, name: str) -> bool:
        patterns = self._family.converted
        spellings = self._renamed(name) if patterns else ()
        return any(re.search(pattern, each) for pattern in patterns for each in spellings)

    def _tower_of(self, name: str) -> str | None:
        match = _TOWER.search(name) or _TOWER.search(self._model_type)
        return match[0] if match else None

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
