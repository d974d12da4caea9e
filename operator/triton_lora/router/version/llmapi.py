"""Generates with NVIDIA's llmapi model, which tokenises by itself."""

from collections.abc import Generator

import numpy as np

from .asking import Ask, Piece
from .calls import Call, tensor
from .routes import BadRequest, Route
from .text import INCOMPLETE

_FLAGS = ("streaming", "sampling_param_exclude_input_from_output", "return_finish_reason")
_TYPES = {"max_tokens": np.int32, "top_k": np.int32, "seed": np.uint64}


def generate(route: Route, ask: Ask) -> Generator[Piece, None, None]:
    """Closing it stops the model."""
    if ask.return_log_probs or not ask.add_special_tokens or "repetition_penalty" in ask.sampling:
        raise BadRequest(
            "llmapi has no return_log_probs, add_special_tokens or repetition_penalty."
        )
    prompt = tensor("text_input", [ask.prompt.encode()], np.object_)
    sampling = {"max_tokens": ask.max_tokens, **ask.sampling}
    inputs = [
        prompt,
        *(tensor(name, [True], np.bool_) for name in _FLAGS),
        *(
            tensor(f"sampling_param_{n}", [v], _TYPES.get(n, np.float32))
            for n, v in sampling.items()
        ),
    ]
    call, shown, is_running = Call(route.engine, inputs, ["text_output", "finish_reason"]), "", True
    try:
        # Each response has all the text so far.
        for answer in call:
            text, reason = (
                answer[name].item().decode() for name in ("text_output", "finish_reason")
            )
            is_running = reason == "None"
            text = text.rstrip(INCOMPLETE) if is_running else text
            yield Piece(text[len(shown) :], "" if is_running else reason)
            shown = max(shown, text, key=len)
    finally:
        if is_running:
            call.stop([prompt, tensor("stop", [True], np.bool_)])
        call.finish()
