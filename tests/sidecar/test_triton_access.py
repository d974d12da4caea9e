"""The operator's client against real Triton, with its restricted API and mutual TLS."""

import asyncio
import base64
import socket
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import urllib3

from tests.decide.world import POOL
from tests.llm.server import EXPLICIT, triton_server
from tests.sidecar.certificates import Authority
from tests.sidecar.pod import failure
from triton_lora.api.pool import PoolSpec
from triton_lora.controller.pools.access import Access, read_access
from triton_lora.triton.access import Key, Tls, TritonAccess
from triton_lora.triton.client import Triton
from triton_lora.triton.errors import AccessRefused, TritonError

HEADER = "triton-grpc-protocol-admin-key"
RIGHT, WRONG = Key(HEADER, "the=right:key"), Key(HEADER, "the-wrong-key")
AUTHORITY = Authority()
SERVER, CLIENT = AUTHORITY.issue("triton.ml.svc"), AUTHORITY.issue("operator")
TLS = Tls(AUTHORITY.pem, "triton.ml.svc", CLIENT["tls.crt"], CLIENT["tls.key"])
ALL_APIS = "health,metadata,inference,model-config,model-repository,statistics"

ECHO_CONFIG = """
backend: "python"
input {name: "text" data_type: TYPE_STRING dims: 1}
output {name: "text_out" data_type: TYPE_STRING dims: 1}
model_transaction_policy {decoupled: true}
instance_group {kind: KIND_CPU}
"""
ECHO = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            text = pb.get_input_tensor_by_name(request, "text").as_numpy()
            sender = request.get_response_sender()
            if text[0] == b"fail":
                sender.send(pb.InferenceResponse(error=pb.TritonError("as asked")))
            elif text[0] != b"nothing":
                sender.send(pb.InferenceResponse([pb.Tensor("text_out", text)]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def _until_it_listens(server, process):
    """The usual wait calls gRPC with neither TLS nor the key."""
    patience = urllib3.Retry(3000, backoff_factor=0.05, backoff_max=0.1)
    urllib3.request("GET", f"http://{server.http}/v2/health/live", retries=patience)
    host, _, port = server.grpc.partition(":")
    socket.create_connection((host, port)).close()


@contextmanager
def restricted_triton(folder, *flags):
    restriction = f"--grpc-restricted-protocol={ALL_APIS}:admin-key={RIGHT.value}"
    with (
        patch("tests.llm.server._wait_until_it_answers", _until_it_listens),
        triton_server(folder, (*EXPLICIT, restriction, *flags)) as server,
    ):
        yield server
        assert RIGHT.value not in server.log()


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    (folder / "echo/1").mkdir(parents=True)
    (folder / "echo/1/model.py").write_text(ECHO)
    (folder / "echo/config.pbtxt").write_text(ECHO_CONFIG)
    flags = {"root-cert": "ca.crt", "server-cert": "tls.crt", "server-key": "tls.key"}
    for name, content in SERVER.items():
        (folder / name).write_bytes(content)
    files = (f"--grpc-{flag}={folder / name}" for flag, name in flags.items())
    with restricted_triton(folder, "--grpc-use-ssl-mutual=true", *files) as server:
        yield server.grpc


class Client(Triton):
    aclose = Triton.close


def run(address, access, story):
    async def whole():
        async with aclosing(Client(address, access)) as triton:
            return await story(triton)

    return asyncio.run(whole())


def text(word):
    return {"text": np.array([word], dtype=object)}


def test_every_call_gets_through_with_the_key_that_the_pod_was_started_with(secured):
    async def story(triton):
        await triton.load("echo")
        # The Secrets move on, and the pod does not.
        triton.use(TritonAccess(replace(TLS, authority=Authority().pem), (WRONG,)))
        assert await triton.is_loaded("echo")
        assert (await triton.config("echo"))["backend"] == "python"
        words = [f"wörd {number}".encode() for number in range(20)]
        answers = await asyncio.gather(*(triton.infer_decoupled("echo", text(e)) for e in words))
        assert [each["text_out"][0] for each in answers] == words
        for model, word, cause in (
            ("echo", b"fail", "as asked"),
            ("echo", b"nothing", "0 responses"),
            ("absent", b"a", "absent"),
        ):
            error = await failure(triton.infer_decoupled(model, text(word)))
            assert type(error) is TritonError
            assert cause in error.message
        assert "echo" in await triton.request_counts()
        await triton.unload("echo")

    run(secured, TritonAccess(TLS, (WRONG, RIGHT)), story)


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ((), "set spec.restrictedApi, with the header admin-key"),
        ((Key("triton-grpc-protocol-other", RIGHT.value),), "with the header admin-key"),
        ((WRONG,), "started with another key"),
    ],
)
def test_a_refusal_is_named_and_ends_with_the_right_key(secured, keys, hint):
    async def story(triton):
        for call in (
            triton.unload("echo"),
            triton.config("echo"),
            triton.infer("echo", text(b"a")),
            # Many, since the refusal of a stream races with its first write.
            *(triton.infer_decoupled("echo", text(b"a")) for _ in range(30)),
        ):
            error = await failure(call)
            assert isinstance(error, AccessRefused)
            assert hint in error.message
            assert not any(key.value in error.message for key in (RIGHT, WRONG))
        triton.use(TritonAccess(TLS, (RIGHT,)))
        await triton.unload("echo")

    run(secured, TritonAccess(TLS, keys), story)


@pytest.mark.parametrize(
    ("tls", "reasons"),
    [
        (replace(TLS, authority=Authority().pem), ["TlsFailed"]),
        (replace(TLS, authority=None), ["TlsFailed"]),
        (replace(TLS, server_name="other.ml.svc"), ["TlsFailed"]),
        (replace(TLS, private_key=SERVER["tls.key"]), ["TlsFailed"]),
        # Triton hangs up on these, and may not say why.
        (replace(TLS, certificate=None, private_key=None), ["TlsFailed", "ReplicaUnreachable"]),
        (None, ["ReplicaUnreachable"]),
    ],
)
def test_wrong_tls_is_named_and_ends_with_the_right_secret(secured, tls, reasons):
    async def story(triton):
        error = await failure(triton.request_counts())
        assert error.reason in reasons, error
        triton.use(TritonAccess(TLS, (RIGHT,)))
        with suppress(TritonError):
            await triton.request_counts()
        await triton.request_counts()

    run(secured, TritonAccess(tls, ()), story)


def test_a_key_that_is_meant_for_tls_is_never_sent_without(tmp_path):
    async def story(triton):
        triton.use(TritonAccess(TLS, (RIGHT,)))
        assert isinstance(await failure(triton.request_counts()), AccessRefused)
        triton.use(TritonAccess(None, (RIGHT,)))
        assert await triton.request_counts() == {}

    with restricted_triton(tmp_path) as server:
        run(server.grpc, None, story)
        error = run(server.grpc, TritonAccess(TLS), lambda triton: failure(triton.request_counts()))
        assert error.reason == "TlsFailed"


class Secrets(dict):
    """In the place of the API server."""

    async def read(self, _, __, name):
        data = {k: base64.b64encode(v).decode() for k, v in self[name].items()}
        return {"data": data} if data else None


def access_with(before=None, **changes):
    secrets = Secrets(key={"key": RIGHT.value.encode()}, ca=SERVER, client=CLIENT)
    secrets |= {"token": {"token": b"t" * 16}} | changes
    more = {
        "restrictedApi": {"secretRef": {"name": "key"}},
        "sidecar": {"secretRef": {"name": "token"}},
        "tls": {
            "serverName": TLS.server_name,
            "caSecretRef": {"name": "ca"},
            "clientSecretRef": {"name": "client"},
        },
    }
    pool = POOL.replace(spec=PoolSpec.model_validate(POOL.spec.to_json() | more))
    kube = type("Kube", (), {"get": staticmethod(secrets.read)})
    return asyncio.run(read_access(kube, pool, before or Access()))


def test_secrets_are_read_as_editors_save_them_and_never_shown():
    def saved(files):
        return {k: b"\xef\xbb\xbf" + v.replace(b"\n", b"\r\n") + b"\r\n" for k, v in files.items()}

    keys = {"key": RIGHT.value.encode(), "previousKey": WRONG.value.encode()}
    access = access_with(key=saved(keys), ca=saved(SERVER), client=saved(CLIENT))

    assert (access.triton, access.problem) == (TritonAccess(TLS, (RIGHT, WRONG)), None)
    for secret in (RIGHT.value, "PRIVATE KEY", "t" * 16):
        assert secret not in repr(access)


@pytest.mark.parametrize(
    "token",
    [bytes(range(128, 160)), b"\x1c" + b"t" * 16 + b"\xc2\xa0", b"t" * 8 + b"\r\n" + b"t" * 8],
    ids=["not UTF-8", "Unicode white space", "two lines"],
)
def test_a_token_keeps_its_bytes_since_older_sidecars_sign_with_them(token):
    access = access_with(token={"token": b"\xef\xbb\xbf" + token + b"\r\n"})
    assert access.sidecar.tokens == (token,)


def test_the_sidecars_token_is_kept_beside_its_successor():
    rotated = access_with(access_with(), token={"token": b"u" * 16})
    again = access_with(rotated, token={"token": b"u" * 16})
    assert again.sidecar.tokens == rotated.sidecar.tokens == (b"u" * 16, b"t" * 16)


@pytest.mark.parametrize(
    "change",
    [
        {"key": {}},
        {"key": {"key": b"two\nlines"}},
        {"key": {"key": b"fine", "previousKey": "schlüssel".encode()}},
        {"ca": {}},
        {"ca": {"ca.crt": b"\x30\x82 not PEM"}},
        {"client": {"tls.crt": CLIENT["tls.crt"]}},
        {"token": {}},
        {"token": {"token": b"short"}},
    ],
)
def test_a_bad_secret_is_named_and_its_last_good_content_stays(change):
    good = access_with()
    first, later = access_with(**change), access_with(good, **change)

    assert first.problem.reason == "CredentialsMissing"
    assert f"Secret {next(iter(change))} " in first.problem.message
    assert first.triton.tls is not None
    assert later == replace(good, problem=first.problem)
