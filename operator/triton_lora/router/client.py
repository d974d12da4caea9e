"""Sends probes and samples to a model that takes and gives text."""

import asyncio
from collections.abc import Sequence

import numpy as np

from triton_lora.identity.names import ROUTER
from triton_lora.router.version.routes import DIGITS, WHICH_REVISION, selectors_of
from triton_lora.triton.client import Triton
from triton_lora.triton.config import HEALTH_INPUT
from triton_lora.triton.errors import AccessRefused, NoAnswer, TritonError, shows
from triton_lora.verification.generations import LOG_PROB, TEXT
from triton_lora.verification.probes import Probe, Tensors

# Enough to be batched, and too few to crowd out the clients.
_AT_ONCE = 4


async def generate(triton: Triton, model: str, probes: Sequence[Probe]) -> list[Tensors]:
    answers: list[Tensors] = []
    for start in range(0, len(probes), _AT_ONCE):
        some = probes[start : start + _AT_ONCE]
        answers += await asyncio.gather(*(_generate(triton, model, each) for each in some))
    return answers


async def _generate(triton: Triton, model: str, probe: Probe) -> Tensors:
    inputs = {
        "text_input": np.array([[probe.inputs["text_input"].tobytes()]], np.object_),
        "max_tokens": probe.inputs["max_tokens"].reshape(1, 1),
    }
    if LOG_PROB in probe.expected:
        inputs["return_log_probs"] = np.array([[True]])
    answer = await triton.infer_decoupled(model, inputs)
    text = {TEXT: np.frombuffer(answer[TEXT].item(), np.uint8)}
    return text | ({LOG_PROB: answer[LOG_PROB].ravel()} if LOG_PROB in answer else {})


async def router_has_died(triton: Triton) -> bool:
    """Tests the router with a request that needs no engine. Triton lists it even when dead."""
    question = dict.fromkeys(("max_tokens", *selectors_of("0" * DIGITS)), WHICH_REVISION)
    inputs = {name: np.array([[value]], np.int32) for name, value in question.items()}
    try:
        await triton.infer_decoupled(ROUTER, inputs | {"text_input": np.array([[b"?"]], object)})
    except TritonError as error:
        return shows(error, "dead process")
    return False


async def engine_has_died(triton: Triton, engine: str) -> bool:
    """Asks an engine that has the health input. Triton calls it ready even when it is dead."""
    try:
        await triton.infer_decoupled(engine, {HEALTH_INPUT: np.array([True])})
    except TritonError as error:
        return not isinstance(error, NoAnswer | AccessRefused) and await triton.is_loaded(engine)
    return False
