"""The soak's clients. Each calls one adapter by one route, and never retries."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Sequence

import numpy as np
import tokenizers
import transformers

from benchmarks.gateway import gateway_of
from benchmarks.parts.soak_tally import GATEWAY, Request, Tally
from tests.builder.tiny_models import VOCABULARY
from tests.e2e.cluster import INPUTS, Cluster, Version
from triton_lora.sandbox import workloads
from triton_lora.sandbox.traffic import PROTOCOLS

# 54 clients then send 27 requests a second, besides those that confirm each swap.
_LONGEST_PAUSE_SECONDS = 4.0
_TEXTS = [
    " ".join(map(str, ids[mask == 1]))
    for ids, mask in zip(INPUTS["input_ids"], INPUTS["attention_mask"], strict=True)
]


def add_tokenizer(cluster: Cluster) -> None:
    """Gives the base a tokenizer whose words are its ids, so that every route sends `INPUTS`."""
    vocabulary = {"[PAD]": 0} | {str(id): id for id in range(1, VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    tokenizer.save_pretrained(cluster.base_folder)
    cluster.base_uri = cluster.upload(cluster.base_folder, "bases/bert-with-tokenizer")


class _ToReplica:
    def __init__(self, protocol: str, host: str) -> None:
        self._client = PROTOCOLS[protocol](host)

    def ask(self, adapter: str) -> Callable[[Version], bool]:
        """Returns a test of whether a version gave the answer."""
        answer = self._client.infer(adapter, INPUTS)
        return lambda version: version.gave(answer)


class _ToGateway:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def ask(self, adapter: str) -> Callable[[Version], bool]:
        # A new connection, since one that a kill broke would fail after the gateway's recovery.
        answer = json.load(gateway_of(self._cluster).post("classify", model=adapter, input=_TEXTS))

        def gave(version: Version) -> bool:
            odds, given = np.exp(version.logits), [row["probs"] for row in answer["data"]]
            return np.allclose(given, odds / odds.sum(-1, keepdims=True), atol=1e-4)

        return gave


class Client:
    def __init__(
        self,
        adapter: str,
        versions: Sequence[Version],
        route: str,
        pod: str,
        connect: Callable[[], _ToReplica | _ToGateway],
        tally: Tally,
    ) -> None:
        self._route = route
        self._adapter, self._versions, self._pod = adapter, versions, pod
        self._connect, self._connection = connect, connect()
        self._tally = tally
        self._turn = asyncio.Lock()

    async def call(self) -> Request:
        async with self._turn:
            request = await asyncio.to_thread(self._send)
        self._tally.requests.append(request)
        return request

    async def keep_calling(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            # At random, so that requests meet every step of a swap.
            await asyncio.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))
            await self.call()

    def _send(self) -> Request:
        sent = (self._adapter, self._route, self._pod, time.monotonic())
        try:
            gave = self._connection.ask(self._adapter)
        except Exception as error:
            failed = Request(*sent, time.monotonic(), error=f"{type(error).__name__}: {error}")
            self._connection = self._connect()
            return failed
        return Request(*sent, time.monotonic(), _recognise(gave, self._versions))


def _recognise(gave: Callable[[Version], bool], versions: Sequence[Version]) -> str | None:
    try:
        return next((each.name for each in versions if gave(each)), None)
    except (KeyError, ValueError):
        # An answer of another shape is wrong, and must not pass as a failure with an excuse.
        return None


def clients_of(
    cluster: Cluster, adapter: str, versions: Sequence[Version], tally: Tally
) -> list[Client]:
    (gateway,) = cluster.ready_replicas(workloads.GATEWAY)
    ways = [
        (protocol, pod, lambda protocol=protocol, host=host: _ToReplica(protocol, host))
        for pod, host in cluster.ready_replicas().items()
        for protocol in PROTOCOLS
    ]
    ways.append((GATEWAY, gateway, lambda: _ToGateway(cluster)))
    return [Client(adapter, versions, *way, tally) for way in ways]
