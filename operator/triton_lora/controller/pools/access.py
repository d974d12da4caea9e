"""How the operator gets into a pool's pods, from the pool's spec and its Secrets."""

import re
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from triton_lora.api.conditions import Failure
from triton_lora.api.containers import CommandLine, containers_of, is_sidecar
from triton_lora.api.model import Json
from triton_lora.api.pool import RestrictedApiSpec, SidecarSpec, TlsSpec, TritonPool
from triton_lora.decide.state import failure_of
from triton_lora.errors import Refusal, TritonLoraError
from triton_lora.kube.client import Kube
from triton_lora.sidecar.client import SidecarLink
from triton_lora.sidecar.protocol import TOKEN_KEY, token_from
from triton_lora.store.credentials import read_secret
from triton_lora.text import secret_bytes, secret_text
from triton_lora.triton.access import Key, Tls, TritonAccess

_KEY = re.compile(r"[!-~]([ -~]{0,4094}[!-~])?")
_PRIVATE_KEY = re.compile(rb"-----BEGIN (RSA |EC )?PRIVATE KEY-----\n(?!Proc-Type)")

T = TypeVar("T")
Secrets = Callable[[str], Awaitable[dict[str, bytes]]]


@dataclass(frozen=True)
class Access:
    sidecar: SidecarLink | None = None
    triton: TritonAccess = field(default_factory=TritonAccess)
    problem: Failure | None = None
    """What is wrong with a Secret. Its last good content stays in use."""

    def to(self, pod: Json) -> "Access":
        """Returns the access to one pod, without a sidecar if the pod reads the store itself.

        A rolling update that adds the sidecar can wait long for a GPU, and the old pods serve on.
        """
        containers = containers_of(pod)
        flags = ("--model-repository", "--model-store")
        places = (e for each in containers for e in CommandLine.of(each).given(*flags))
        reads_store = any(each.startswith("s3://") for each in places)
        is_earlier = reads_store and not any(map(is_sidecar, containers))
        return replace(self, sidecar=None) if is_earlier else self


async def read_access(kube: Kube, pool: TritonPool, before: Access) -> Access:
    spec, secrets = pool.spec, partial(read_secret, kube, pool.namespace)
    problems: list[Failure] = []

    async def or_else(reading: Awaitable[T], last_good: T) -> T:
        try:
            return await reading
        except TritonLoraError as error:
            if error.reason != "CredentialsMissing":
                raise
            problems.append(failure_of(error))
            return last_good

    sidecar, tls, keys = None, None, tuple[Key, ...]()
    if spec.sidecar:
        known = before.sidecar.tokens if before.sidecar else ()
        tokens = await or_else(_tokens(secrets, spec.sidecar, known), known)
        sidecar = SidecarLink(spec.sidecar.port, spec.store.uri, tokens)
    if spec.tls:
        # Never fall back to plain text, which would expose the key.
        fallback = before.triton.tls or Tls(server_name=spec.tls.server_name)
        tls = await or_else(_tls(secrets, spec.tls), fallback)
    if spec.restricted_api:
        keys = await or_else(_keys(secrets, spec.restricted_api), before.triton.keys)
    return Access(sidecar, TritonAccess(tls, keys), problems[0] if problems else None)


async def _tokens(
    secrets: Secrets, spec: SidecarSpec, known: tuple[bytes, ...]
) -> tuple[bytes, ...]:
    name = spec.secret_ref.name
    data = await secrets(name)
    token = token_from(data.get(TOKEN_KEY, b""), f"The key {TOKEN_KEY} of the Secret {name}")
    return known if known[:1] == (token,) else (token, *known[:1])


async def _tls(secrets: Secrets, spec: TlsSpec) -> Tls:
    authority = certificate = private_key = None
    if source := spec.ca_secret_ref:
        authority = _certificates(source.name, await secrets(source.name), "ca.crt")
    if source := spec.client_secret_ref:
        data = await secrets(source.name)
        certificate = _certificates(source.name, data, "tls.crt")
        private_key = _pem(data.get("tls.key", b""))
        if not _PRIVATE_KEY.search(private_key):
            raise _lacking(source.name, "tls.key", "a private key without a passphrase")
    return Tls(authority, spec.server_name, certificate, private_key)


async def _keys(secrets: Secrets, spec: RestrictedApiSpec) -> tuple[Key, ...]:
    name = spec.secret_ref.name
    data = await secrets(name)
    values = [secret_text(data.get(each, b"")) for each in ("key", "previousKey")]
    if not all(_KEY.fullmatch(each) for each in values[: 2 if values[1] else 1]):
        raise Refusal(
            "CredentialsMissing",
            f"The Secret {name} is missing, lacks `key`, or has a key that is not one line of "
            "ASCII: give it the key that Triton's --grpc-restricted-protocol has.",
        )
    return tuple(Key.of(spec.header, each) for each in values if each)


def _certificates(secret: str, data: dict[str, bytes], name: str) -> bytes:
    """Returns the PEM once it is checked. gRPC would only say that it cannot connect."""
    pem = _pem(data.get(name, b""))
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=pem.decode("ascii", errors="ignore"))
    except ssl.SSLError:
        raise _lacking(secret, name, "a certificate") from None
    return pem


def _pem(data: bytes) -> bytes:
    return secret_bytes(data).replace(b"\r\n", b"\n") + b"\n"


def _lacking(secret: str, name: str, content: str) -> Refusal:
    return Refusal(
        "CredentialsMissing",
        f"The Secret {secret} is missing, or its {name} is not {content} in PEM: create it, or "
        "correct spec.tls.",
    )
