"""Chooses the next token by TensorRT-LLM's rules. The random numbers are not its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .decoder import Floats


class Choice(NamedTuple):
    token: int
    log_prob: float
    normalized_log_prob: float
    """Among the tokens that `top_k` left."""


@dataclass
class Sampler:
    """Without `top_k` and `top_p` it is greedy, whatever the temperature."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        rules = {
            "temperature.value() >= 0.f": self.temperature >= 0,
            "topK.value() >= 0": self.top_k >= 0,
            "topP.value() <= 1.f": self.top_p <= 1,
            "repetitionpenalty.value() > 0.f": self.repetition_penalty > 0,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"Assertion failed: {rule}")
        self._random = np.random.default_rng(self.seed)

    def choose(self, logits: Floats, earlier: Sequence[int]) -> Choice:
        scores = logits.astype(np.float64) / (self.temperature + 1e-6)
        seen, counts = np.unique(earlier, return_counts=True)
        scores[seen] *= self.repetition_penalty ** -np.sign(scores[seen])
        scores[seen] -= self.presence_penalty + self.frequency_penalty * counts
        scores -= scores.max()
        scores -= np.log(np.exp(scores).sum())
        if self.top_k == 1 or (self.top_k == 0 and self.top_p <= 0):
            return Choice(int(scores.argmax()), float(scores.max()), 0.0)
        likeliest = np.argsort(-scores)[: self.top_k or None]
        sums = np.exp(scores[likeliest]).cumsum()
        drawn = self._random.random() * sums[-1] * (self.top_p if self.top_p > 0 else 1)
        token = int(likeliest[np.searchsorted(sums, drawn)])
        return Choice(token, float(scores[token]), float(scores[token] - np.log(sums[-1])))
