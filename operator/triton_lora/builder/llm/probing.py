"""The probes of a language model: short prompts, and how the model goes on from each."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from triton_lora.api.recipe import Precision
from triton_lora.builder.llm.forward import Factors, Tokens, Variant, next_logits
from triton_lora.builder.llm.tokens import Vocabulary
from triton_lora.builder.onnx.description import SIGNIFICANT_BITS
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import Checkpoint
from triton_lora.lora.formats.dtypes import Floats
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.updates import WeightUpdate
from triton_lora.verification.generations import LOG_PROB, TEXT, encode_text, greedy_request
from triton_lora.verification.probes import Probe, Probes, measure_noise, require_finite

# A packed adapter's probes must fit every engine of its base, so none may take fewer tokens.
PROBE_TOKENS = 32
# As in builder/probes/probing.py: two norms over this many values seldom differ by chance.
_PROBES = 32
# Some are left out afterwards.
_CANDIDATES = 40
# Four of these give enough prompts for most tokenizers. One with a token for each byte needs all.
_SENTENCES = (
    "The old man who kept the lighthouse said that a storm was coming",
    "To sort a list in Python you can call the function named sorted",
    "I am sorry to hear that your order has not yet come",
    "Why is the sky blue by day and red at the end of it",
    "In 1905 he wrote four papers on light and on time",
    "We go up to the top of the hill at six",
    "It is not so bad to be in a new job",
    "Add one cup of oil to the pan and let it get hot",
)
# Rounding can move the two likeliest tokens towards each other, each by its largest error.
_CLEAR_MARGIN = 2.0


@dataclass(frozen=True)
class Continuation:
    """The logits of the token after one prompt."""

    prompt: str
    tokens: Tokens
    base: Floats
    adapted: Floats
    rounded: Floats

    @property
    def token(self) -> int:
        return int(self.adapted.argmax())

    @property
    def margin(self) -> float:
        """Logits that are closer than this may change places in a correct engine."""
        errors = self.rounded - self.adapted
        return _CLEAR_MARGIN * float(np.abs(errors - errors.mean()).max())

    @property
    def contenders(self) -> set[int]:
        return set(np.flatnonzero(self.adapted >= self.adapted.max() - self.margin).tolist())


def continue_prompts(
    base: Checkpoint,
    plan: MergePlan,
    vocabulary: Vocabulary,
    precision: Precision,
    beside: Mapping[str, Factors] | None = None,
) -> list[Continuation]:
    """Computes the next token's logits for each prompt. A runtime adapter also gives `beside`."""
    prompts, bits = probe_prompts(vocabulary), SIGNIFICANT_BITS[precision]
    updates = {update.name: update for update in plan.updates}
    rounded = Variant(beside=beside, bits=bits) if beside else Variant(updates, bits=bits)
    variants = [Variant(without_low_rank(plan)), Variant(updates), rounded]
    logits = next_logits(base, variants, list(prompts.values()))
    require_finite("the output", logits[1])
    return list(map(Continuation, prompts, prompts.values(), *logits))


def likelihood_probes(
    continuations: Sequence[Continuation], end_ids: Collection[int], precision: Precision
) -> Probes:
    # An answer that ends at once has no token whose likelihood an engine must report.
    going_on = [each for each in continuations if each.contenders.isdisjoint(end_ids)]
    going_on = going_on or [each for each in continuations if each.token not in end_ids]
    if not (chosen := going_on[:_PROBES]):
        return unchecked_probes()
    probes = [
        Probe(
            greedy_request(each.prompt),
            {LOG_PROB: _top_log_prob(each.base).astype(np.float32)},
            {LOG_PROB: _top_log_prob(each.adapted).astype(np.float32)},
        )
        for each in chosen
    ]
    rounded = np.concatenate([_top_log_prob(each.rounded) for each in chosen])
    exact = np.concatenate([_top_log_prob(each.adapted) for each in chosen])
    return Probes(probes, {LOG_PROB: measure_noise(rounded, exact, SIGNIFICANT_BITS[precision])})


def text_probes(
    continuations: Sequence[Continuation], end_ids: Collection[int], vocabulary: Vocabulary
) -> Probes:
    """Returns probes that expect the next token itself, for a server without likelihoods."""
    probes = []
    for each in continuations:
        text = vocabulary.decode((each.token,))
        # Some tokenizers drop the space before a text's first word, and a token can be half a
        # character. The server may decode either way.
        in_context = vocabulary.decode((*each.tokens, each.token))
        is_plain = "\ufffd" not in text and in_context == vocabulary.decode(each.tokens) + text
        if not (text and is_plain and len(each.contenders) == 1) or each.token in end_ids:
            continue
        # The base counts as different only where rounding could not make it agree.
        may_agree = (each.base[each.token :][:1] >= each.base.max() - each.margin).any()
        base = text if may_agree else vocabulary.decode((int(each.base.argmax()),))
        request = greedy_request(each.prompt)
        probes.append(Probe(request, {TEXT: encode_text(base)}, {TEXT: encode_text(text)}))
    return Probes(probes[:_PROBES], {}) if probes else unchecked_probes()


def unchecked_probes() -> Probes:
    """Returns one request with no known answer. It warms the model and shows that it runs."""
    return Probes([Probe(greedy_request("The"), {}, {})], {})


def probe_prompts(vocabulary: Vocabulary) -> dict[str, Tokens]:
    """Returns beginnings of sentences. They share tokens, so a sentence costs one pass."""
    prompts: dict[Tokens, str] = {}
    for words in map(str.split, _SENTENCES):
        for text in (" ".join(words[:count]) for count in range(2, len(words) + 1)):
            if 0 < len(tokens := vocabulary.encode(text)) < PROBE_TOKENS:
                prompts.setdefault(tokens, text)
    if not prompts:
        raise Refusal(
            "CorruptTokenizer", "The tokenizer gives no tokens for plain text. Save it again."
        )
    return {text: tokens for tokens, text in list(prompts.items())[:_CANDIDATES]}


def without_low_rank(plan: MergePlan) -> dict[str, WeightUpdate]:
    """Returns the updates without their factors, so that a new head alone is no effect."""
    if all(update.delta is None or update.delta.is_zero() for update in plan.updates):
        return {}
    return {each.name: replace(each, delta=None, magnitude=None) for each in plan.updates}


def _top_log_prob(logits: Floats) -> NDArray[np.float64]:
    wide = logits.astype(np.float64)
    return np.array([-np.log(np.exp(wide - wide.max()).sum())])
