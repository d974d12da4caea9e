"""The credentials for a Triton server: TLS, and the key of its restricted API."""

from dataclasses import dataclass, field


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
