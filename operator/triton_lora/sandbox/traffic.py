"""Steady HTTP and gRPC requests to one model, with every answer and failure counted."""

import http.client
import json
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tritonclient.grpc as grpc_client
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from triton_lora.sandbox.state import TRITON_PORTS
from triton_lora.verification.probes import Tensors

_HTTP_PORT, _GRPC_PORT, _ = TRITON_PORTS
TIMEOUT_SECONDS = 30
WRONG_ANSWER = "the answer matches no revision"
_PAUSE_SECONDS = 0.03
# Senders stop after this long, even if nothing tells them to.
_LONGEST_SECONDS = 900


class HttpClient:
    def __init__(self, host: str) -> None:
        self._connection = http.client.HTTPConnection(host, _HTTP_PORT, timeout=TIMEOUT_SECONDS)

    def infer(self, model: str, tensors: Tensors) -> Tensors:
        inputs = [
            {
                "name": name,
                "shape": tensor.shape,
                "datatype": np_to_triton_dtype(tensor.dtype),
                "data": tensor.ravel().tolist(),
            }
            for name, tensor in tensors.items()
        ]
        answer = self._post(f"/v2/models/{model}/infer", json.dumps({"inputs": inputs}).encode())
        return {
            each["name"]: np.array(each["data"], triton_to_np_dtype(each["datatype"])).reshape(
                each["shape"]
            )
            for each in answer["outputs"]
        }

    def close(self) -> None:
        self._connection.close()

    def _post(self, path: str, body: bytes) -> Any:
        self._connection.request("POST", path, body)
        answer = json.load(self._connection.getresponse())
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer


def as_inputs(tensors: Tensors) -> list[Any]:
    return [
        grpc_client.InferInput(
            name, tensor.shape, np_to_triton_dtype(tensor.dtype)
        ).set_data_from_numpy(tensor)
        for name, tensor in tensors.items()
    ]


class GrpcClient:
    def __init__(self, host: str) -> None:
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        self._client = grpc_client.InferenceServerClient(
            f"{host}:{_GRPC_PORT}", channel_args=options
        )

    def infer(self, model: str, tensors: Tensors) -> Tensors:
        result = self._client.infer(model, as_inputs(tensors), client_timeout=TIMEOUT_SECONDS)
        return {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}

    def close(self) -> None:
        self._client.close()


Client = HttpClient | GrpcClient
PROTOCOLS: dict[str, type[Client]] = {"HTTP": HttpClient, "gRPC": GrpcClient}


class Exchange(NamedTuple):
    """A request that was answered."""

    sent_at: float
    """By the monotonic clock."""
    seconds: float
    revision: str


class Traffic:
    """Sends requests from one thread for each host and protocol. None is retried."""

    def __init__(
        self,
        hosts: Sequence[str],
        model: str,
        inputs: Tensors,
        recognise: Callable[[Tensors], str | None],
        connection_seconds: float = math.inf,
        protocols: Mapping[str, type[Client]] = PROTOCOLS,
        pause_seconds: float = _PAUSE_SECONDS,
    ) -> None:
        """`recognise` names the revision that gave an answer, or returns None for a wrong one.

        A connection older than `connection_seconds` is replaced before the next request.
        """
        self.answers: Counter[tuple[str, str]] = Counter()
        """By protocol and revision."""
        self.exchanges: list[Exchange] = []
        self.failures: list[str] = []
        self.latest: dict[tuple[str, str], str] = {}
        """By protocol and host."""
        self._protocols = protocols
        self._model = model
        self._inputs = inputs
        self._recognise = recognise
        self._connection_seconds = connection_seconds
        self._pause_seconds = pause_seconds
        self._stopped = threading.Event()
        self._counted = threading.Condition()
        self._senders = [
            threading.Thread(target=self._send, args=(protocol, host), daemon=True)
            for host in hosts
            for protocol in protocols
        ]

    def __enter__(self) -> Self:
        for sender in self._senders:
            sender.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        for sender in self._senders:
            sender.join()

    def totals(self) -> Counter[str]:
        with self._counted:
            return Counter(revision for _, revision in self.answers.elements())

    def await_only(self, revision: str) -> bool:
        """Waits until this revision has answered each sender anew. Returns False on a timeout."""
        with self._counted:
            self.latest.clear()
            wanted = [revision] * len(self._senders)
            return self._counted.wait_for(
                lambda: [*self.latest.values()] == wanted, TIMEOUT_SECONDS
            )

    def _send(self, protocol: str, host: str) -> None:
        client, deadline = self._protocols[protocol](host), time.monotonic() + _LONGEST_SECONDS
        opened = time.monotonic()
        while not self._stopped.wait(self._pause_seconds) and time.monotonic() < deadline:
            if time.monotonic() - opened > self._connection_seconds:
                client.close()
                client, opened = self._protocols[protocol](host), time.monotonic()
            try:
                sent_at = time.monotonic()
                answer = client.infer(self._model, self._inputs)
                seconds, revision = time.monotonic() - sent_at, self._recognise(answer)
                if revision is None:
                    raise ValueError(WRONG_ANSWER)
            except Exception as error:
                self.failures.append(f"{protocol} to {host}: {error}")
                client.close()
                client = self._protocols[protocol](host)
                continue
            with self._counted:
                self.answers[protocol, revision] += 1
                self.exchanges.append(Exchange(sent_at, seconds, revision))
                self.latest[protocol, host] = revision
                self._counted.notify_all()
        client.close()
