"""Mixtures of experts. An adapter and a checkpoint each hold the experts stacked, or one by one.

transformers 5 stacks a layer's experts into one parameter for each projection, whatever the
checkpoint has, and PEFT adapts those through `target_parameters`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import AdaptedModule
from triton_lora.lora.deltas import LowRank, Stacked
from triton_lora.lora.formats.dtypes import Floats
from triton_lora.lora.formats.tensors import Shape, computed, row_slice, transposed
from triton_lora.lora.layouts import peft_config
from triton_lora.lora.layouts.factors import disagrees
from triton_lora.lora.layouts.peft_config import PeftConfig
from triton_lora.lora.translation import fusing
from triton_lora.lora.translation.target import Target

# In the order in which a module of experts declares them, which is how PEFT nests its wrappers.
# For each, the names that its parts have in checkpoints that store the experts one by one.
_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3"), ("fc1", "fc3")],
    "gate_up_proj_bias": [],
    "gate_proj": [],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",), ("fc2",)],
    "down_proj_bias": [],
}
_ONE_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<number>[0-9]{1,5})\.(?P<part>\w+)")


@dataclass(frozen=True)
class _Parameter:
    name: str
    shape: Shape
    stored: str | None
    """The checkpoint's tensor, unless it has the experts one by one."""
    parts: tuple[str, ...] = ()


def from_parameters(
    modules: list[AdaptedModule], config: PeftConfig, target: Target
) -> list[AdaptedModule]:
    """Assigns factors to `target_parameters`. Keys have only a nesting depth, not the name."""
    translated, wrappers = [], defaultdict(list)
    for module in modules:
        if config.parameters_of(module.path):
            wrappers[module.path].append(module)
        else:
            translated.append(module)
    for path, nested in wrappers.items():
        named = config.parameters_of(path)
        order = [name for name in _PARTS if name in named] + sorted(named - _PARTS.keys())
        found = [each for name in order if (each := _find(path, name, target))]
        nested.sort(key=lambda module: -module.nesting)
        if not found:
            raise target.no_match(nested[0].key)
        if len(found) != len(nested):
            raise target.mismatch(
                f"The config targets {len(found)} parameters of {path}, and the adapter has "
                f"tensors for {len(nested)}"
            )
        if len(found) > 1 and not all(each.name in _PARTS for each in found):
            raise _unsupported(nested[0], "does not say which of the module's parameters it is for")
        pairs = list(zip(nested, found, strict=True))
        for module, parameter in pairs:
            flipped = len(parameter.shape) == 3 and _is_flipped(
                module, parameter, pairs, config, target
            )
            translated += _place(module, parameter, flipped, config, target)
    return translated


def _find(path: str, name: str, target: Target) -> _Parameter | None:
    if stored := target.find(f"{path}.{name}"):
        return _Parameter(name, target.shape_of(stored), stored)
    for parts in _PARTS.get(name, []):
        names = [target.find(f"{path}.0.{part}.weight", converted=True) for part in parts]
        shapes = [target.shape_of(each) for each in names]
        if all(len(shape) == 2 for shape in shapes):
            count = 1
            while _renumbered(str(names[0]), count) in target.base.tensors:
                count += 1
            return _Parameter(name, (count, sum(s[0] for s in shapes), shapes[0][1]), None, parts)
    return None


def _renumbered(name: str, number: int) -> str:
    """Turns the name of the first expert's tensor into that of expert `number`."""
    before, _, after = name.rpartition(".0.")
    return f"{before}.{number}.{after}"


def _is_flipped(
    module: AdaptedModule,
    parameter: _Parameter,
    siblings: list[tuple[AdaptedModule, _Parameter]],
    config: PeftConfig,
    target: Target,
) -> bool:
    """Whether each expert's matrix is the transpose of B times A. Shapes tell, unless square."""
    if parameter.shape[1] != parameter.shape[2]:
        return module.delta.shape != parameter.shape[1:]
    if parameter.stored and target.resolver.is_converted(parameter.stored):
        raise _unsupported(module, "is for square experts, which this model stores either way")
    for other, its in siblings:
        if len(its.shape) == 3 and its.shape[1] != its.shape[2]:
            return other.delta.shape != its.shape[1:]
    return peft_config.flips_experts(config, target.family.transposed_experts, module.key)


def _place(
    module: AdaptedModule, parameter: _Parameter, flipped: bool, config: PeftConfig, target: Target
) -> list[AdaptedModule]:
    name, delta = f"{module.path}.{parameter.name}", module.delta
    if not isinstance(delta, LowRank) or delta.core or module.magnitude or module.bias:
        raise _unsupported(module, "is for a bare parameter, and is not plain LoRA")
    matrix = delta.shape[::-1] if flipped else delta.shape
    if len(parameter.shape) not in (2, 3) or matrix != parameter.shape[-2:]:
        raise target.wrong_shape(module.key, delta.shape, name, parameter.shape)
    count = parameter.shape[0] if len(parameter.shape) == 3 else 1
    rank, rest = divmod(delta.rank, count)
    if rest or rank != (stated := config.rank_of(name) or rank):
        if count == 1:
            raise disagrees(f"{module.key} has rank {rank}, and the config says {stated:g}")
        raise target.mismatch(
            f"{module.key} has {delta.rank} rows, which is not the config's rank for each of "
            f"the base's {count} experts"
        )
    module = replace(module, rank=rank, alpha=config.alpha_of(name), parameter=parameter.name)
    if len(parameter.shape) == 2:
        return [module]

    experts = list(_experts_of(delta, count, flipped))
    if parameter.stored:
        return [replace(module, delta=Stacked(tuple(experts)))]
    firsts = [target.find(f"{module.path}.0.{p}.weight", converted=True) for p in parameter.parts]
    pieces = []
    for number, expert in enumerate(experts):
        paths = [_renumbered(str(first), number).removesuffix(".weight") for first in firsts]
        pieces += fusing.split(replace(module, delta=expert, parameter="weight"), paths, target)
    return pieces


def _experts_of(delta: LowRank, count: int, flipped: bool) -> Iterator[LowRank]:
    """Yields each expert's factors. PEFT's A is [experts, rank, in], and B [out, rank, experts]."""
    rank, outputs = delta.rank // count, delta.shape[0]

    def read_ups() -> Floats:
        return delta.up.read().reshape(outputs, rank, count).transpose(2, 0, 1).copy()

    def read_up(number: int) -> Floats:
        values: Floats = _recent(read_ups)[number]
        return values

    for number in range(count):
        down = row_slice(delta.down, number * rank, (number + 1) * rank)
        up = computed(delta.up, (outputs, rank), partial(read_up, number))
        yield LowRank(transposed(down), transposed(up)) if flipped else LowRank(up, down)


@lru_cache(maxsize=4)
def _recent(read: Callable[[], Floats]) -> Floats:
    """Caches B, which every expert would otherwise read in full to get its own columns."""
    return read()


def onto_stacked(modules: list[AdaptedModule], target: Target) -> list[AdaptedModule]:
    """Stacks the modules of single experts, as in transformers 4, if the base has a stack."""
    translated = []
    stacks: dict[str, dict[int, dict[int, AdaptedModule]]] = defaultdict(lambda: defaultdict(dict))
    for module in modules:
        match = _ONE_EXPERT.fullmatch(module.path)
        if not match or target.weight_of(module) or not (place := _in_stack(match, target)):
            translated.append(module)
        else:
            stacks[place[0]][int(match["number"])][place[1]] = module
    for name, by_expert in stacks.items():
        count, rows, columns = target.shape_of(name)
        path, _, parameter = name.rpartition(".")
        joined = {n: fusing.join(parts, name, rows, target) for n, parts in by_expert.items()}
        first = next(iter(joined.values()))
        for number, each in joined.items():
            if number >= count or each.delta.shape != (rows, columns):
                raise target.wrong_shape(each.key, each.delta.shape, name, target.shape_of(name))
            if each.magnitude or (each.rank, each.alpha) != (first.rank, first.alpha):
                raise _unsupported(each, "has DoRA or its own scale, and the base stacks experts")
        delta = Stacked(tuple(joined[n].delta if n in joined else None for n in range(count)))
        translated.append(replace(first, path=path, parameter=parameter, delta=delta))
    return translated


def _in_stack(match: re.Match[str], target: Target) -> tuple[str, int] | None:
    """Returns the stack that holds an expert's module, and the row where it starts."""
    # Other families have always stacked their experts, in orders of their own.
    if not any(r"experts..*\." in pattern for pattern in target.family.converted):
        return None
    for stack, spellings in _PARTS.items():
        for parts in (parts for parts in spellings if match["part"] in parts):
            name = target.find(f"{match['experts']}.{stack}")
            if name and len(shape := target.shape_of(name)) == 3:
                return name, parts.index(match["part"]) * shape[1] // len(parts)
    return None


def _unsupported(module: AdaptedModule, problem: str) -> Refusal:
    return Refusal(
        "UnsupportedAdapter",
        f"{module.key} {problem}. Merge it with PEFT, and use the result as a base model.",
    )
