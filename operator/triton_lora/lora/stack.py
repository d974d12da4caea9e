"""Adds up several adapters into one plan, as diffusers' `set_adapters` and PEFT do."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora.adapter import read_adapter
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.deltas import Delta, LowRank, Sum
from triton_lora.lora.formats.tensors import computed
from triton_lora.lora.plan import MergePlan, plan_merge, plan_pipeline_merge
from triton_lora.lora.updates import WeightUpdate

_Plan = TypeVar("_Plan")


class Entry(NamedTuple):
    """One adapter of a stack. An adapter that is served alone is a stack of one."""

    path: Path
    options: MergeOptions


def plan_stack(stack: Sequence[Entry], base: BaseIndex) -> MergePlan:
    return reduce(_both, _plan_each(stack, lambda each: plan_merge(each.path, base, each.options)))


def plan_pipeline_stack(
    stack: Sequence[Entry], pipeline: Mapping[str, BaseIndex]
) -> dict[str, MergePlan]:
    """Returns a plan for each component that any adapter changes."""
    whole: dict[str, MergePlan] = {}
    for plans in _plan_each(stack, lambda e: plan_pipeline_merge(e.path, pipeline, e.options)):
        whole |= {n: _both(whole[n], plan) if n in whole else plan for n, plan in plans.items()}
    return whole


def _plan_each(stack: Sequence[Entry], plan: Callable[[Entry], _Plan]) -> list[_Plan]:
    plans, idle = [], list[Refusal]()
    for number, entry in enumerate(stack, 1):
        try:
            plans.append(plan(entry))
        except Refusal as refusal:
            if len(stack) == 1:
                raise
            idle.append(
                Refusal(refusal.reason, f"Adapter {number} of the stack: {refusal.message}")
            )
            if refusal.reason != "AdapterHasNoEffect" or not _is_turned_off(entry):
                raise idle[-1] from refusal
    if not plans:
        raise idle[0]
    return plans


def _is_turned_off(entry: Entry) -> bool:
    """Whether its scale is 0, or it has no part for this component, as for a text encoder."""
    skipped = entry.options.skip_components or ()
    return not (entry.options.scale and read_adapter(entry.path, skipped).parts)


def _both(first: MergePlan, second: MergePlan) -> MergePlan:
    if first.task_type and second.task_type not in (None, first.task_type):
        raise _conflict(f"One is for {first.task_type}, and another for {second.task_type}")
    for key in first.config_changes.keys() & second.config_changes.keys():
        if first.config_changes[key] != second.config_changes[key]:
            raise _conflict(f"They need different values of {key}")
    if first.trained_modules and second.trained_modules:
        raise _conflict("Two of them bring trained sentence-transformers modules")
    updates = {update.name: update for update in first.updates}
    for each in second.updates:
        updates[each.name] = _added(updates[each.name], each) if each.name in updates else each
    # Labels, a tokenizer and modules are read from one folder: that of the adapter that needs them.
    lead = max(first, second, key=lambda e: (bool(e.trained_modules), bool(e.config_changes)))
    return replace(
        lead,
        updates=list(updates.values()),
        config_changes=first.config_changes | second.config_changes,
        task_type=first.task_type or second.task_type,
        model_class=first.model_class or second.model_class,
        missing_prefix=first.missing_prefix or second.missing_prefix,
        notes=list(dict.fromkeys(first.notes + second.notes)),
        reading_notes=list(dict.fromkeys(first.reading_notes + second.reading_notes)),
        settings=first.settings | second.settings,
        kept_files=first.kept_files + second.kept_files,
        new_tokens=first.new_tokens + second.new_tokens,
        records=first.records + second.records,
    )


def _added(first: WeightUpdate, second: WeightUpdate) -> WeightUpdate:
    name, saved = first.name, (first.replacement, second.replacement)
    # PEFT often saves an embedding that it has not trained, so equal copies are no conflict.
    if saved[0] and saved[1] and not saved[0].has_values_of(saved[1]):
        raise _conflict(f"Two of them bring their own {name}")
    if (first.tokens and (second.tokens or saved[1])) or (second.tokens and saved[0]):
        raise _conflict(f"Two of them train rows of {name}")
    if first.shape != second.shape and (first.delta or second.delta):
        raise _conflict(f"One resizes {name}, to which another adds")
    whole = second if second.replacement or second.tokens else first
    if first.delta is None or second.delta is None:
        added = first if first.delta else second
        return replace(whole, delta=added.delta, scale=added.scale, magnitude=added.magnitude)
    if first.magnitude or second.magnitude:
        raise _conflict(f"One rescales {name} with DoRA, so the result depends on their order")
    terms = ((first.delta, first.scale), (second.delta, second.scale))
    return replace(whole, delta=_sum(terms), scale=1.0)


def _sum(terms: tuple[tuple[Delta, float], ...]) -> Delta:
    """Joins low-rank deltas along the rank, so that an engine can still take them as factors."""
    pairs = [(delta, scale) for delta, scale in terms if isinstance(delta, LowRank)]
    if len(pairs) < len(terms):
        return Sum(terms)
    first, rank = pairs[0][0], sum(delta.rank for delta, _ in pairs)
    up = computed(
        first.up,
        (first.shape[0], rank),
        lambda: np.hstack([delta.factors(scale)[0] for delta, scale in pairs]),
    )
    down = computed(
        first.down,
        (rank, math.prod(first.shape[1:])),
        lambda: np.vstack([delta.factors(1)[1] for delta, _ in pairs]),
    )
    return LowRank(up, down)


def _conflict(cause: str) -> Refusal:
    return Refusal(
        "StackConflict",
        f"These adapters cannot be stacked. {cause}. Take one of the two out of the stack.",
    )
