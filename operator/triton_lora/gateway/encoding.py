"""Embeddings, reranking and classification: text in, and one row of numbers for each text."""

import asyncio
import base64
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from triton_lora.api.model import Json
from triton_lora.api.recipe import Task
from triton_lora.gateway import answers
from triton_lora.gateway.batching import SCALE, Batcher, Rows
from triton_lora.gateway.errors import RequestError, RevisionFailed, invalid
from triton_lora.gateway.metrics import Tally
from triton_lora.gateway.requests import (
    ClassifyRequest,
    EmbeddingRequest,
    EncodingRequest,
    RerankRequest,
)
from triton_lora.gateway.routing import Route, Routes
from triton_lora.gateway.text_files import CONFIG, LIBRARY_CONFIG, Library, TextFiles
from triton_lora.gateway.tokenising import Encoder, Item
from triton_lora.tasks import together

# The first of these that the model has.
_EMBEDDINGS = ("sentence_embedding", "mean_embedding", "last_hidden_state")
_EMBEDDING_TASKS: tuple[Task, ...] = ("sentence-embedding", "feature-extraction")
_CLASSIFYING_TASKS: tuple[Task, ...] = ("text-classification",)
# Fewer are tokenised in less time than it takes to hand them to a thread.
_CHARACTERS_FOR_A_THREAD = 2000
# One can wait in Triton's queue while another runs, and other clients still get their turn.
_BATCHES_AT_ONCE = 2
_ACTIVATIONS: dict[str, Callable[[Rows], Rows]] = {
    "Identity": lambda values: values,
    "Sigmoid": lambda values: np.exp(-np.logaddexp(0, -values)),
    "Tanh": np.tanh,
}


class Encoded(NamedTuple):
    rows: Rows
    route: Route
    files: TextFiles
    head: Json
    """The fields that every answer has."""


@dataclass(frozen=True)
class Encoding:
    routes: Routes
    library: Library
    _batcher: Batcher = field(default_factory=Batcher)
    _encoders: WeakKeyDictionary[TextFiles, Encoder] = field(default_factory=WeakKeyDictionary)
    # Few, since tokenising takes a hundred times the text's size in memory.
    _threads: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(2))

    async def embed(self, request: EmbeddingRequest, tally: Tally) -> answers.Embeddings:
        found = await self._run(request, request.input, _EMBEDDING_TASKS, _EMBEDDINGS, tally)
        if request.dimensions not in (None, width := found.rows.shape[1]):
            raise invalid(f"{request.model} has {width} dimensions. Leave it out.", "dimensions")
        is_packed = request.encoding_format == "base64"
        values = (base64.b64encode(e).decode() if is_packed else e.tolist() for e in found.rows)
        data = [answers.Embedding(index=n, embedding=each) for n, each in enumerate(values)]
        return answers.Embeddings(data=data, **found.head)

    async def classify(self, request: ClassifyRequest, tally: Tally) -> answers.Classifications:
        found = await self._run(request, request.input, _CLASSIFYING_TASKS, ["logits"], tally)
        count = found.rows.shape[1]
        labels = found.route.signature.labels or [f"LABEL_{number}" for number in range(count)]
        data = [
            answers.Classification(
                index=number, label=labels[row.argmax()], probs=row.tolist(), num_classes=count
            )
            for number, row in enumerate(_probabilities(found.rows, found.files))
        ]
        return answers.Classifications(labels=labels, data=data, **found.head)

    async def rerank(self, request: RerankRequest, tally: Tally) -> answers.Ranking:
        pairs = [(request.query, each) for each in request.documents]
        found = await self._run(request, pairs, _CLASSIFYING_TASKS, ["logits"], tally)
        if (count := found.rows.shape[1]) != 1:
            message = (
                f"{request.model} has {count} labels, and a reranker has one. Use /v1/classify."
            )
            raise invalid(message, "model")
        scores = _score_activation(found.files)(found.rows[:, 0])
        results = [
            answers.Ranked(
                index=number,
                relevance_score=scores[number],
                document={"text": request.documents[number]} if request.return_documents else None,
            )
            for number in np.argsort(-found.rows[:, 0], kind="stable")[: request.top_n].tolist()
        ]
        return answers.Ranking(results=results, **found.head)

    async def _run(
        self,
        request: EncodingRequest,
        items: Sequence[Item],
        tasks: Sequence[Task],
        outputs: Sequence[str],
        tally: Tally,
    ) -> Encoded:
        async def work(route: Route) -> Encoded:
            if (task := route.revision.recipe.fit.task) not in tasks:
                message = f"{request.model} is a {task} model. This takes {' or '.join(tasks)}."
                raise invalid(message, "model")
            if request.lora_scale is not None and not route.revision.recipe.scale_per_request:
                raise invalid(f"{request.model} does not have scalePerRequest.", SCALE)
            has = {each.name for each in route.signature.outputs}
            output = next(each for each in outputs if each in has)
            files, encoder = await self._encoder(route, output)
            tokens = await self._tokenise(encoder, items)
            scale = 1.0 if request.lora_scale is None else request.lora_scale
            rows = await self._infer(route, encoder, output, tokens, scale)
            if not np.isfinite(rows).all():
                await _count_failure(route, output)
                message = "The model answers with NaN or infinity. If fp16 overflows, use bf16."
                raise RevisionFailed(502, "model_failed", message)
            usage = tally.usage(sum(map(len, tokens)))
            head = {"model": request.model, "revision": route.label, "usage": usage}
            return Encoded(rows, route, files, head)

        return await self.routes.call(request.model, work, eager=True)

    async def _encoder(self, route: Route, output: str) -> tuple[TextFiles, Encoder]:
        try:
            files = await self.library.files_of(route)
        except RevisionFailed:
            await _count_failure(route, output)
            raise
        if files not in self._encoders:
            make = partial(Encoder.of, files, route.revision.recipe)
            loop = asyncio.get_running_loop()
            self._encoders[files] = await loop.run_in_executor(self._threads, make)
        return files, self._encoders[files]

    async def _tokenise(self, encoder: Encoder, items: Sequence[Item]) -> list[list[int]]:
        size = sum(len(e) if isinstance(e, str) else len(e[0]) + len(e[1]) for e in items)
        if size < _CHARACTERS_FOR_A_THREAD:
            return encoder.encode(items)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, encoder.encode, items)

    async def _infer(
        self, route: Route, encoder: Encoder, output: str, tokens: list[list[int]], scale: float
    ) -> Rows:
        infer = partial(self._batcher.infer, route, encoder, output, scale=scale)
        if len(tokens) == 1:
            return await infer(tokens)
        # Texts of like length go together, which saves padding.
        order = sorted(range(len(tokens)), key=lambda number: -len(tokens[number]))
        size, parts = route.signature.max_batch_size or 1, list[Rows]()
        batches = [[tokens[n] for n in order[at : at + size]] for at in range(0, len(order), size)]
        for start in range(0, len(batches), _BATCHES_AT_ONCE):
            parts += await together(map(infer, batches[start : start + _BATCHES_AT_ONCE]))
        return np.concatenate(parts)[np.argsort(order)]


async def _count_failure(route: Route, output: str) -> None:
    """Has the model fail a request, since a canary's analysis reads Triton's counts."""
    unequal: dict[str, NDArray[Any]] = {
        "input_ids": np.zeros((1, 3), np.int64),
        "attention_mask": np.ones((1, 2), np.int64),
    }
    if route.revision.recipe.scale_per_request:
        unequal[SCALE] = np.ones((1, 1), np.float32)
    with suppress(RequestError):
        await route.replica.infer(route.model, unequal, output)


def _probabilities(logits: Rows, files: TextFiles) -> Rows:
    """As transformers' text-classification pipeline computes them."""
    count, kind = logits.shape[1], None
    for config in (side[CONFIG] for side in reversed(files.sides) if CONFIG in side):
        if len(config.get("id2label") or range(config.get("num_labels", 2))) == count:
            kind = config.get("problem_type")
    if kind == "regression":
        return logits
    if kind == "multi_label_classification" or count == 1:
        return _ACTIVATIONS["Sigmoid"](logits)
    powers = np.exp(logits - logits.max(1, keepdims=True))
    shares: Rows = powers / powers.sum(1, keepdims=True)
    return shares


def _score_activation(files: TextFiles) -> Callable[[Rows], Rows]:
    """Returns what sentence-transformers' CrossEncoder applies to the logit."""
    for side in files.sides:
        config = side.get(CONFIG, {})
        stated = (
            side.get(LIBRARY_CONFIG, {}).get("activation_fn")
            or config.get("sentence_transformers", {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        if stated:
            if activation := _ACTIVATIONS.get(str(stated).rpartition(".")[2]):
                return activation
            message = f"The model's activation is {stated!r:.100}. Use one of {list(_ACTIVATIONS)}."
            raise invalid(message, "model")
    return _ACTIVATIONS["Sigmoid"]
