"""The credentials for a Triton server: TLS, and the key of its restricted API."""

import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field

from triton_lora.errors import Refusal
from triton_lora.text import secret_bytes, secret_text

_KEY = re.compile(r"[!-~]([ -~]{0,4094}[!-~])?")
_PRIVATE_KEY = re.compile(rb"-----BEGIN (RSA |EC )?PRIVATE KEY-----\n(?!Proc-Type)")


@dataclass(frozen=True)
class Tls:
    authority: bytes | None = None
    """The CA certificate. Without it, the public CAs are trusted."""
    server_name: str | None = None
    certificate: bytes | None = None
    private_key: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Key:
    header: str
    value: str = field(repr=False)


@dataclass(frozen=True)
class TritonAccess:
    tls: Tls | None = None
    keys: tuple[Key, ...] = ()
    """The newest first."""


def keys_from(header: str, secret: str, data: Mapping[str, bytes]) -> tuple[Key, ...]:
    values = [secret_text(data.get(each, b"")) for each in ("key", "previousKey")]
    if not all(_KEY.fullmatch(each) for each in values[: 2 if values[1] else 1]):
        raise Refusal(
            "CredentialsMissing",
            f"The Secret {secret} is missing, lacks `key`, or has a key that is not one line of "
            "ASCII: give it the key that Triton's --grpc-restricted-protocol has.",
        )
    return tuple(Key(f"triton-grpc-protocol-{header}", each) for each in values if each)


def certificates_from(secret: str, data: Mapping[str, bytes], name: str) -> bytes:
    """Returns the PEM once it is checked. gRPC would only say that it cannot connect."""
    pem = _pem(data.get(name, b""))
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=pem.decode("ascii", errors="ignore"))
    except ssl.SSLError:
        raise _lacking(secret, name, "a certificate") from None
    return pem


def private_key_from(secret: str, data: Mapping[str, bytes]) -> bytes:
    pem = _pem(data.get("tls.key", b""))
    if not _PRIVATE_KEY.search(pem):
        raise _lacking(secret, "tls.key", "a private key without a passphrase")
    return pem


def _pem(data: bytes) -> bytes:
    return secret_bytes(data).replace(b"\r\n", b"\n") + b"\n"


def _lacking(secret: str, name: str, content: str) -> Refusal:
    return Refusal(
        "CredentialsMissing",
        f"The Secret {secret} is missing, or its {name} is not {content} in PEM: create it, or "
        "correct spec.tls.",
    )
