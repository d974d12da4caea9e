"""Sends an encoder's rows to Triton, joining those of several requests while the model is busy.

Triton joins only requests of equal shape, which texts seldom have. Nothing waits for a batch to
fill: rows queue only while the model already has enough to do.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_lora.gateway.errors import RequestError, Unavailable
from triton_lora.gateway.routing import Route
from triton_lora.gateway.tokenising import Encoder
from triton_lora.tasks import spawn

Rows = NDArray[np.float32]

SCALE = "lora_scale"
# With padding, a joined batch may have this many times the tokens of its parts.
_MOST_PADDED = 1.5


class _Part(NamedTuple):
    rows: Sequence[list[int]]
    """The longest first."""
    scale: float
    answer: asyncio.Future[Rows]


@dataclass
class _Lane:
    """The work for one revision on one replica."""

    route: Route
    encoder: Encoder
    output: str
    waiting: deque[_Part] = field(default_factory=deque)
    senders: int = 0


class Batcher:
    def __init__(self) -> None:
        self._lanes: dict[object, _Lane] = {}

    async def infer(
        self, route: Route, encoder: Encoder, output: str, rows: Sequence[list[int]], scale: float
    ) -> Rows:
        """Returns one row of numbers for each of `rows`, which fit into one batch."""
        key = (route.replica, route.model, output)
        lane = self._lanes.setdefault(key, _Lane(route, encoder, output))
        lane.waiting.append(part := _Part(rows, scale, asyncio.Future()))
        # One batch for each instance, and one in Triton's queue so that none is ever idle.
        if lane.senders <= route.revision.serving.instances:
            lane.senders += 1
            spawn(self._send_all(key, lane))
        return await part.answer

    async def _send_all(self, key: object, lane: _Lane) -> None:
        try:
            while parts := _next_batch(lane):
                await _send(lane, parts)
        finally:
            lane.senders -= 1
            if not lane.senders:
                del self._lanes[key]


def _next_batch(lane: _Lane) -> list[_Part]:
    parts, count, width, tokens = list[_Part](), 0, 0, 0
    while lane.waiting:
        part = lane.waiting[0]
        if not part.answer.done():
            count, width = count + len(part.rows), max(width, len(part.rows[0]))
            tokens += len(part.rows) * len(part.rows[0])
            fits = count <= lane.route.signature.max_batch_size
            if parts and not (fits and count * width <= _MOST_PADDED * tokens):
                break
            parts.append(part)
        lane.waiting.popleft()
    return parts


async def _send(lane: _Lane, parts: list[_Part]) -> None:
    try:
        values = await _infer(lane, parts)
    except Exception as error:
        is_of_replica = isinstance(error, Unavailable) or getattr(error, "status", 0) == 504
        if len(parts) > 1 and isinstance(error, RequestError) and not is_of_replica:
            # One request's text must not fail the others.
            for part in parts:
                await _send(lane, [part])
            return
        if is_of_replica:
            parts, lane.waiting = [*parts, *lane.waiting], deque()
        for part in parts:
            if not part.answer.done():
                part.answer.set_exception(error)
        return
    for part in parts:
        own, values = values[: len(part.rows)], values[len(part.rows) :]
        if not part.answer.done():
            part.answer.set_result(own)


async def _infer(lane: _Lane, parts: list[_Part]) -> Rows:
    route = lane.route
    tensors: dict[str, NDArray[Any]] = lane.encoder.pad([row for e in parts for row in e.rows])
    mask = tensors["attention_mask"]
    if route.revision.recipe.scale_per_request:
        tensors[SCALE] = np.array([[e.scale] for e in parts for _ in e.rows], np.float32)
    values = await route.replica.infer(route.model, tensors, lane.output)
    if values.ndim == 2:
        return values
    # As sentence-transformers pools a model that does not say how.
    means: Rows = (values * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    return means
