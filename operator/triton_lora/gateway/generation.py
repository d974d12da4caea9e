"""Chat and completions, whole and streamed."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from starlette.responses import Response, StreamingResponse

from triton_lora.backends.registry import rules_of, text_backends
from triton_lora.gateway import answers
from triton_lora.gateway.errors import RequestError, RevisionFailed, Unavailable, invalid
from triton_lora.gateway.metrics import Tally
from triton_lora.gateway.replica import EMPTY_REQUEST, Inputs
from triton_lora.gateway.requests import ChatRequest, CompletionRequest
from triton_lora.gateway.routing import Route, Routes
from triton_lora.gateway.templates import Templates
from triton_lora.gateway.text_files import Library
from triton_lora.identity.names import DIGEST_LENGTH, ROUTER
from triton_lora.router.version.routes import selectors_of
from triton_lora.tasks import together
from triton_lora.triton.client import READ_SECONDS

Request = ChatRequest | CompletionRequest

# The router lowers it to what the engine has room for.
_ALL_THE_ROOM = 2**31 - 1
# So that one request with many prompts does not fill the engine's queue.
_PROMPTS_AT_ONCE = 8
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_FLOATS = ("temperature", "presence_penalty", "frequency_penalty", "repetition_penalty")


class Piece(NamedTuple):
    number: int
    text: str
    finish_reason: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True)
class Generation:
    routes: Routes
    library: Library
    templates: Templates

    async def answer(self, request: Request, tally: Tally) -> Response:
        if not request.stream and request.stream_options.include_usage:
            raise invalid(
                "It needs `stream`. A whole answer always has its usage.", "stream_options"
            )
        # A later prompt could begin only after a rollout has unloaded the revision.
        if request.stream and isinstance(request, CompletionRequest) and len(request.prompt) > 1:
            raise invalid("A stream takes one prompt. Send a request for each.", "prompt")

        async def whole(route: Route) -> Response:
            prompts, pieces = await self._prompts(request, route), list[Piece]()
            for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
                some = enumerate(prompts[start : start + _PROMPTS_AT_ONCE], start)
                answering = (_only(_pieces(route, request, text, n)) for n, text in some)
                pieces += await together(answering)
            answer = _head(request, route)
            answer.choices = [_choice(request, each) for each in pieces]
            answer.usage = _usage(pieces, tally)
            return answer.response()

        async def streamed(route: Route) -> Response:
            (prompt,) = await self._prompts(request, route)
            pieces = _pieces(route, request, prompt)
            # Until the first piece, another replica can take over, and an error gets its status.
            first = await anext(pieces)
            tally.first_token()
            events = _events(request, _head(request, route), first, pieces, tally)
            headers = {answers.REVISION_HEADER: route.label, **_UNBUFFERED}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")

        return await self.routes.call(request.model, streamed if request.stream else whole)

    async def _prompts(self, request: Request, route: Route) -> list[str]:
        recipe = route.revision.recipe
        if not rules_of(recipe.engine.backend).generates_text:
            raise invalid(
                f"{request.model} is a {recipe.fit.task} model on {recipe.engine.backend}. Only "
                f"models on {text_backends()} generate text.",
                "model",
            )
        if isinstance(request, CompletionRequest):
            return request.prompt
        try:
            files = await self.library.files_of(route)
            if files.template is None:
                message = (
                    f"{request.model} has no chat template, nor has its base. Use /v1/completions, "
                    "or save the tokenizer with its template beside the adapter."
                )
                raise RevisionFailed(400, "invalid_value", message, "model")
            messages = [each.for_template() for each in request.messages]
            return [await self.templates.render(files.template, messages, files.tokens.special)]
        except RevisionFailed:
            await _count_failure(route)
            raise


async def _count_failure(route: Route) -> None:
    """Has Triton refuse a request to this revision, since a canary's analysis reads its counts."""
    if not route.is_bare:
        with suppress(RequestError):
            await anext(route.replica.generate(route.model, EMPTY_REQUEST, READ_SECONDS), None)


async def _pieces(
    route: Route, request: Request, prompt: str, number: int = 0
) -> AsyncGenerator[Piece, None]:
    model, inputs = route.model, _settings(request)
    if route.is_bare:
        # Past the revision, so that its statistics hold only its own requests.
        selectors = dict.fromkeys(selectors_of(model[-DIGEST_LENGTH:]), inputs["max_tokens"])
        model, inputs = ROUTER, {**inputs, **selectors}
    asked, last = {**inputs, "text_input": [prompt]}, None
    silence = rules_of(route.revision.recipe.engine.backend).longest_silence
    async with aclosing(route.replica.generate(model, asked, silence, route.is_bare)) as responses:
        # To the stream's end, so that nothing is left to cancel.
        async for text, end in responses:
            if end:
                last = Piece(number, text, *json.loads(end))
            elif text:
                yield Piece(number, text)
    if last is None:
        raise Unavailable("The answer broke off.")
    yield last


async def _only(pieces: AsyncGenerator[Piece, None]) -> Piece:
    (piece,) = [each async for each in pieces]
    return piece


def _settings(request: Request) -> Inputs:
    is_chat = isinstance(request, ChatRequest)
    limits = (request.max_tokens, getattr(request, "max_completion_tokens", None), _ALL_THE_ROOM)
    values = {
        "max_tokens": np.int32(min(filter(None, limits))),
        "stream": np.bool_(request.stream),
        # A chat template writes the special tokens itself.
        "add_special_tokens": np.bool_(not is_chat),
        **{n: np.float32(value) for n in _FLOATS if (value := getattr(request, n)) is not None},
    }
    if request.top_p is not None:
        values["top_p"] = np.float32(max(request.top_p, 1e-6))
    if request.top_k:
        values["top_k"] = np.int32(request.top_k)
    if request.seed is not None:
        values["seed"] = np.uint64(request.seed % 2**64)
    inputs = {name: np.array([[value]]) for name, value in values.items()}
    return {**inputs, "stop_words": request.stop} if request.stop else inputs


def _head(request: Request, route: Route) -> answers.Completion:
    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    return answers.Completion(
        object=kind if isinstance(request, ChatRequest) else "text_completion",
        model=request.model,
        revision=route.label,
        system_fingerprint=route.label,
        choices=[],
    )


def _choice(
    request: Request, piece: Piece, is_first: bool = False
) -> answers.TextChoice | answers.ChatChoice | answers.DeltaChoice:
    index, reason = piece.number, piece.finish_reason
    if isinstance(request, CompletionRequest):
        return answers.TextChoice(index=index, finish_reason=reason, text=piece.text)
    if request.stream:
        delta = ({"role": "assistant"} if is_first else {}) | {"content": piece.text}
        return answers.DeltaChoice(index=index, finish_reason=reason, delta=delta)
    message = answers.Reply(content=piece.text)
    return answers.ChatChoice(index=index, finish_reason=reason, message=message)


def _usage(pieces: list[Piece], tally: Tally) -> answers.Usage:
    prompt = sum(each.prompt_tokens for each in pieces)
    return tally.usage(prompt, sum(each.completion_tokens for each in pieces))


async def _events(
    request: Request,
    head: answers.Completion,
    first: Piece,
    rest: AsyncGenerator[Piece, None],
    tally: Tally,
) -> AsyncIterator[str]:
    piece: Piece | None = first
    ends = []
    try:
        async with aclosing(rest):
            while piece:
                ends += [piece] if piece.finish_reason else []
                head.choices = [_choice(request, piece, piece is first)]
                yield f"data: {head.model_dump_json()}\n\n"
                piece = await anext(rest, None)
    except RequestError as error:
        tally.status = error.status
        yield f"data: {error.body()}\n\n"
        return
    head.choices, head.usage = [], _usage(ends, tally)
    if request.stream_options.include_usage:
        yield f"data: {head.model_dump_json()}\n\n"
    yield "data: [DONE]\n\n"
