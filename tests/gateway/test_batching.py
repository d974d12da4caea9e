"""Requests that share a batch get their own answers and their own errors."""

import asyncio
import random
from types import SimpleNamespace as Fields

import numpy as np
import pytest

from triton_lora.gateway.batching import Batcher
from triton_lora.gateway.errors import RequestError, Unavailable
from triton_lora.gateway.tokenising import Encoder

ENCODER = Encoder(None, padding=7, prompt="", shortest=2, longest=99)
BAD = 0


class Replica:
    """STAND-IN for a model that sums each row's tokens, and fails a batch with a bad one."""

    def __init__(self):
        self.shapes, self.is_gone = [], False
        recipe, serving = Fields(scale_per_request=True), Fields(instances=1)
        revision, signature = Fields(recipe=recipe, serving=serving), Fields(max_batch_size=8)
        self.route = Fields(replica=self, model="m", revision=revision, signature=signature)

    async def infer(self, model, tensors, output):
        ids = tensors["input_ids"]
        self.shapes.append(ids.shape)
        await asyncio.sleep(0)
        if self.is_gone:
            raise Unavailable("It is gone.")
        if (ids == BAD).any():
            raise RequestError(502, "model_failed", "A bad token.")
        return (ids * tensors["attention_mask"]).sum(1, keepdims=True) * tensors["lora_scale"]


def answers(replica, requests, leaving=()):
    async def ask_all():
        batcher = Batcher()
        asking = (batcher.infer(replica.route, ENCODER, "out", *each) for each in requests)
        tasks = list(map(asyncio.create_task, asking))
        await asyncio.sleep(0)
        for number in leaving:
            tasks[number].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(ask_all())


@pytest.mark.parametrize("seed", range(10))
def test_each_request_gets_what_it_would_get_alone(seed):
    random.seed(seed)

    def rows():
        lengths = sorted(random.choices(range(5, 12), k=random.randint(1, 3)), reverse=True)
        return [random.choices(range(200), k=each) for each in lengths]

    replica, requests = Replica(), [(rows(), random.random()) for _ in range(60)]
    found = answers(replica, requests, leaving=(1, 30))

    for number, (answer, (given, scale)) in enumerate(zip(found, requests, strict=True)):
        if number in (1, 30):
            assert isinstance(answer, asyncio.CancelledError)
        elif any(BAD in each for each in given):
            assert answer.status == 502
        else:
            np.testing.assert_allclose(answer, [[sum(e) * scale] for e in given], rtol=1e-5)
    assert 3 < max(count for count, _ in replica.shapes) <= 8


def test_a_long_text_does_not_make_short_ones_pay_for_its_length():
    replica = Replica()

    answers(replica, [([[1] * length], 1) for length in (4, 4, 4, 90, 4)])

    assert replica.shapes == [(3, 4), (1, 90), (1, 4)]


def test_all_that_wait_for_a_replica_learn_at_once_that_it_is_gone():
    replica = Replica()
    replica.is_gone = True

    found = answers(replica, [([[1, 2]], 1)] * 100)

    assert all(isinstance(each, Unavailable) for each in found)
    assert len(replica.shapes) <= 2
