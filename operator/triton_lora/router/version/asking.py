"""Reads and checks a client's request."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from .routes import BadRequest

MOST_STOP_WORDS = 16
LONGEST_STOP_WORD = 256
_RANGES = {
    "max_tokens": (1, math.inf),
    "temperature": (0, 1000),
    "top_k": (0, 2**31),
    "top_p": (1e-9, 1),
    "repetition_penalty": (1e-9, 1000),
    "presence_penalty": (-1000, 1000),
    "frequency_penalty": (-1000, 1000),
}
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_SAMPLING = ("temperature", "top_k", "top_p")
_MOST_NAMED = 5
# Clients of NVIDIA's ensemble send these, and with these values they ask for what happens anyway.
_NO_EFFECT = {"bad_words": "", "exclude_input_in_output": True}
# `/generate` takes it as the request's id, and passes it on too.
_REQUEST_ID = "id"
# The gateway's parameters. They are not tensors, since stored models and loaded aliases fix those.
TICKET = "triton-lora-ticket"
"""A secret name for the request. Its last finish_reason is then a JSON list: the reason, the
prompt's tokens and the answer's."""
CANCEL = "triton-lora-cancel"
"""Ends the request with this ticket. Triton passes no cancellation through an ensemble."""
BARE = "base_only"
"""Asks the engine's base, without the adapter."""


@dataclass(frozen=True)
class Ask:
    prompt: str
    max_tokens: int
    stream: bool
    add_special_tokens: bool
    return_log_probs: bool
    stop_words: list[str]
    sampling: dict[str, float]
    is_bare: bool = False


@dataclass(frozen=True)
class Piece:
    text: str
    finish_reason: str = ""
    log_prob: float | None = None
    usage: tuple[int, int] = (0, 0)
    """The tokens of the prompt, and those of the answer so far."""


def read_ask(inputs: Mapping[str, Any], parameters: Mapping[str, object]) -> Ask:
    """Reads a request from Triton's tensors, and refuses values that are out of range."""

    def one(name: str, default: Any = None) -> Any:
        return inputs[name].as_numpy().item() if name in inputs else default

    numbers = {name: one(name) for name in _RANGES if name in inputs}
    for name, value in numbers.items():
        low, high = _RANGES[name]
        if not low <= value <= high:
            raise BadRequest(f"{name} is {value:g}, and must be from {low:g} to {high:g}.")
    words = inputs["stop_words"].as_numpy().ravel() if "stop_words" in inputs else ()
    if len(words) > MOST_STOP_WORDS or any(len(word) > LONGEST_STOP_WORD for word in words):
        raise BadRequest(
            f"Give at most {MOST_STOP_WORDS} stop_words, of up to {LONGEST_STOP_WORD} bytes."
        )
    return Ask(
        prompt=text_of(one("text_input"), "text_input"),
        max_tokens=numbers["max_tokens"],
        stream=one("stream", False),
        add_special_tokens=one("add_special_tokens", True),
        return_log_probs=one("return_log_probs", False),
        stop_words=[text_of(word, "stop_words") for word in words],
        sampling=_sampling(numbers, one("seed")),
        is_bare=_flag(parameters, BARE),
    )


def _flag(parameters: Mapping[str, object], name: str) -> bool:
    if not isinstance(value := parameters.get(name, False), bool):
        raise BadRequest(f"{name} must be true or false.")
    return value


def text_of(data: bytes, name: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise BadRequest(f"{name} must be UTF-8.") from error


def _sampling(numbers: Mapping[str, float], seed: int | None) -> dict[str, float]:
    penalties = {name: numbers[name] for name in _PENALTIES if name in numbers}
    given = {name: numbers[name] for name in _SAMPLING if name in numbers}
    if not given or given.get("temperature") == 0:
        return penalties | {"top_k": 1}
    # Without these, the engine would ignore a temperature, and draw the same each time.
    usual = {"top_p": 1.0, "seed": secrets.randbits(63) if seed is None else seed}
    return usual | penalties | given


def refuse_unknown(
    parameters: Mapping[str, object], inputs: Sequence[str], is_header: Callable[[str], bool]
) -> None:
    """Refuses a field that is no input of the model. Triton passes it on as a parameter.

    Nothing would read it, so a `stop` or a mistyped `temperature` would be silently ignored.
    """
    unknown = sorted(
        name
        for name, value in parameters.items()
        if name not in (_REQUEST_ID, TICKET, BARE)
        and (name, value) not in _NO_EFFECT.items()
        and not is_header(name)
    )
    if not unknown:
        return
    shown = [name[:64] for name in unknown[:_MOST_NAMED]]
    message = f"Unknown field{'s' * (len(unknown) > 1)}: {', '.join(shown)}."
    if len(shown) == 1:
        message += _hint(shown[0], inputs)
    raise BadRequest(f"{message} The fields are {', '.join(inputs)}.")


def _hint(name: str, inputs: Sequence[str]) -> str:
    if name in inputs:
        return " Over gRPC, send it as an input and not as a parameter."
    longer = [each for each in inputs if each.startswith(f"{name}_")]
    meant = longer or get_close_matches(name, inputs, n=1, cutoff=0.75)
    return f" Did you mean {' or '.join(meant)}?" if meant else ""
