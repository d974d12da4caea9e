"""Tensors that are one parameter under several names, such as an embedding and the output head.

An adapter changes each side separately, but a merge into the shared tensor would change both.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.base.families import Family, family_of
from triton_lora.lora.layouts.peft_config import PeftConfig
from triton_lora.lora.names import NameResolver
from triton_lora.lora.updates import WeightUpdate

_BARE_CLASS = r"(?<!Head)(?<!Heads)Model$"
_CLASS_OF_TASK = {
    "CAUSAL_LM": r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$",
    "SEQ_2_SEQ_LM": r"ForConditionalGeneration$",
}
_GENERATIVE_CLASS = r"(ForCausalLM|ForMaskedLM|LMHeadModel|ForConditionalGeneration)$"
_OUTPUT_HEAD = re.compile(
    r"(lm_head|embed_out|output|lm_head\.decoder|predictions\.decoder)\.weight$"
)
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|tok_embeddings)\.weight$")


@dataclass(frozen=True)
class TiedGroup:
    sides: tuple[str, ...]
    stored: str
    """A side that the checkpoint holds."""


def find_ties(base: BaseIndex, config: PeftConfig | None) -> list[TiedGroup]:
    """Returns the tied tensors of the class that the adapter was trained in."""
    resolver = NameResolver(base.tensors, base.config)
    # transformers leaves the flag out of config.json where it is true.
    is_on = base.config.get(
        "tie_word_embeddings", base.text_config.get("tie_word_embeddings", True)
    )
    followers = defaultdict(list)
    for follower, source in _declared_ties(base, config).items():
        stored = resolver.resolve(follower)
        # An encoder and a decoder share their embedding whatever the flag says.
        if is_on or (base.config.get("is_encoder_decoder") and _EMBEDDING.search(follower)):
            followers[resolver.resolve(source) or source].append(stored or follower)
    groups = []
    for source, others in followers.items():
        sides = tuple(dict.fromkeys([source, *others]))
        if stored := next((side for side in sides if side in base.tensors), None):
            groups.append(TiedGroup(sides, stored))
    return groups


def _classes(base: BaseIndex, config: PeftConfig | None) -> list[str]:
    trained_in = config.model_class if config else None
    # A multimodal model's language model has the same ties alone, under names that do not match.
    if "text_config" in base.config and str(trained_in).endswith("ForCausalLM"):
        return base.architectures
    return [trained_in] if trained_in else base.architectures


def _declared_ties(base: BaseIndex, config: PeftConfig | None) -> dict[str, str]:
    family = family_of(base.config)
    task = config.task_type if config else None
    classes = _classes(base, config)
    pattern = _CLASS_OF_TASK.get(task, _BARE_CLASS) if task else ""
    if task:
        classes = [name for name in [*classes, *family.ties] if re.search(pattern, name)]
    for name in classes:
        if name in family.ties:
            return _with_bare_models_ties(family.ties[name], family, base)
    if family.known or not (task == "CAUSAL_LM" or any("LM" in name for name in classes)):
        return {}
    # We do not read the ties that remote code declares. It nearly always has this one.
    embedding = next(filter(_EMBEDDING.search, base.tensors), None)
    return {"lm_head.weight": embedding} if embedding else {}


def _with_bare_models_ties(ties: dict[str, str], family: Family, base: BaseIndex) -> dict[str, str]:
    """Adds the bare model's ties. BART's head class leaves the shared embedding to `model`."""
    bare = next((each for name, each in family.ties.items() if re.search(_BARE_CLASS, name)), {})
    if not base.config.get("is_encoder_decoder") or bare.keys() & ties.keys():
        return ties
    return {f"model.{side}": f"model.{source}" for side, source in bare.items()} | ties


def require_known_ties(
    groups: list[TiedGroup],
    updates: dict[str, WeightUpdate],
    base: BaseIndex,
    config: PeftConfig | None,
) -> None:
    """Refuses a changed embedding if the head must be tied to it, but no such tie is known."""
    task = config.task_type if config else None
    generates = any(re.search(_GENERATIVE_CLASS, name) for name in _classes(base, config))
    has_head = any(_OUTPUT_HEAD.search(name) for name in base.tensors)
    if groups or has_head or not generates or (task and task not in _CLASS_OF_TASK):
        return
    for name in filter(_EMBEDDING.search, updates):
        raise Refusal(
            "UnsupportedAdapter",
            f"The adapter changes {name}, which this model ties to its head in a way that is not "
            "known. Train it without the embedding.",
        )


def untie(groups: list[TiedGroup], updates: dict[str, WeightUpdate], base: BaseIndex) -> bool:
    """Unties all groups if the adapter changes one. Returns whether it did."""
    touched = [group for group in groups if not updates.keys().isdisjoint(group.sides)]
    if not touched:
        return False
    if base.config.get("is_encoder_decoder"):
        # In these models tie_word_embeddings also scales the logits, so it cannot be turned off.
        for group in touched:
            _keep_tied(group, updates, base)
        return False
    for group in groups:
        for side in group.sides:
            if side not in updates and side not in base.tensors:
                updates[side] = WeightUpdate(side, base.tensors[group.stored].shape, group.stored)
    return True


def _keep_tied(group: TiedGroup, updates: dict[str, WeightUpdate], base: BaseIndex) -> None:
    first = next(updates[side] for side in group.sides if side in updates)
    for side in group.sides:
        if side not in updates or not _same_result(first, updates[side]):
            raise Refusal(
                "UnsupportedAdapter",
                f"The adapter changes {first.name} apart from {side}, which is tied to it, and an "
                "encoder-decoder model cannot be untied. Train it without these modules.",
            )
        if side not in base.tensors:
            del updates[side]


def _same_result(one: WeightUpdate, other: WeightUpdate) -> bool:
    left, right = one.replacement, other.replacement
    if replace(other, name=one.name, source=one.source, replacement=left) != one:
        return False
    if left is None or right is None:
        return left is right
    return left.has_values_of(right)
