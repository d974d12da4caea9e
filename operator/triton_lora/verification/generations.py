"""Probes and samples for models that take and give text. Text is kept as its UTF-8 bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_lora.errors import Refusal
from triton_lora.verification.probes import Probe, Probes, Tensors, Verdict, judge

TEXT = "text_output"
# Of the likeliest next token. Unlike that token itself, it moves only a little with rounding.
LOG_PROB = "cum_log_probs"


def encode_text(text: str) -> NDArray[Any]:
    return np.frombuffer(text.encode(), np.uint8)


def decode_text(tensor: NDArray[Any]) -> str:
    return tensor.tobytes().decode()


def greedy_request(prompt: str, max_tokens: int = 1) -> Tensors:
    return {"text_input": encode_text(prompt), "max_tokens": np.array([max_tokens], np.int32)}


def judge_generations(probes: Probes, answers: Sequence[Tensors]) -> Verdict:
    """Refuses wrong answers. A probe expects a LOG_PROB of shape [1], a TEXT, or any answer."""
    shows_adapter = False
    for probe, answer in zip(probes.requests, answers, strict=True):
        if TEXT not in probe.expected:
            continue
        given, expected = decode_text(answer[TEXT]), decode_text(probe.expected[TEXT])
        if given != expected:
            prompt = decode_text(probe.inputs["text_input"])
            raise Refusal(
                "WrongAnswers",
                f"it gives wrong answers to its probes: {prompt!r} goes on with {given!r}, "
                f"and not with {expected!r}",
            )
        shows_adapter |= expected != decode_text(probe.base[TEXT])
    verdict = judge(probes, answers)
    return Verdict(verdict.error, verdict.conclusive or shows_adapter)


def judge_completions(
    samples: Sequence[Probe], answers: Sequence[Tensors], tolerance: float
) -> None:
    """Refuses if more than a share of the texts differ. Rounding can change a few."""
    texts = [
        (number, decode_text(answer[TEXT]), decode_text(sample.expected[TEXT]))
        for number, (sample, answer) in enumerate(zip(samples, answers, strict=True), start=1)
    ]
    # Libraries disagree on the space between a prompt and its completion.
    wrong = [each for each in texts if each[1].strip() != each[2].strip()]
    if len(wrong) > tolerance * len(samples):
        number, given, expected = wrong[0]
        raise Refusal(
            "SamplesDiffer",
            f"{len(wrong)} of {len(samples)} samples differ: number {number} goes on with "
            f"{given[:80]!r}, and not with {expected[:80]!r}. Check that the base and the scale "
            "are those of training, and that the samples are greedy; or raise samples.tolerance",
        )
