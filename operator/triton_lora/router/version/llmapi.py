"""Generates with NVIDIA's llmapi model, which tokenises by itself."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from .asking import Ask, Piece
from .calls import Call, CutShort
from .prompts import tokenise, tokenizer_of
from .routes import BadRequest, Route
from .text import INCOMPLETE

_FLAGS = ("streaming", "sampling_param_exclude_input_from_output", "return_finish_reason")


def generate(repository: Path, route: Route, ask: Ask) -> Generator[Piece, None, None]:
    """Yields the answer in pieces. Closing the generator stops the model."""
    if ask.return_log_probs or not ask.add_special_tokens or "repetition_penalty" in ask.sampling:
        raise BadRequest(
            "llmapi has no return_log_probs, add_special_tokens or repetition_penalty."
        )
    # Only for the limits, so that both backends refuse the same requests in the same words.
    room = route.max_sequence_length - len(tokenise(tokenizer_of(repository, route), route, ask))
    sampling = {"max_tokens": min(ask.max_tokens, room), **ask.sampling}
    inputs = {
        "text_input": ask.prompt,
        **dict.fromkeys(_FLAGS, True),
        **{f"sampling_param_{name}": value for name, value in sampling.items()},
    }
    shown = ""
    with closing(Call(route.engine, inputs)) as call:
        # Each response has all the text so far.
        for answer in call:
            text, reason = answer["text_output"], answer["finish_reason"]
            if reason != "None":
                yield Piece(text[len(shown) :], reason)
                return
            text = text.rstrip(INCOMPLETE)
            yield Piece(text[len(shown) :])
            shown = max(shown, text, key=len)
    raise CutShort(route.engine)
