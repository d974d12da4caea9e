"""The credentials for a Triton server: TLS, and the key of its restricted API."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from triton_lora.text import mounted


@dataclass(frozen=True)
class Tls:
    authority: bytes | None = None
    """The CA certificate. Without it, the public CAs are trusted."""
    server_name: str | None = None
    certificate: bytes | None = None
    private_key: bytes | None = field(default=None, repr=False)

    @classmethod
    def mounted(cls, authority: Path | None, server_name: str | None, client: Path | None) -> Self:
        """Reads a CA's certificate, and a client's mounted Secret."""
        own = [mounted(client / name) for name in ("tls.crt", "tls.key")] if client else []
        return cls(mounted(authority) if authority else None, server_name, *own)


@dataclass(frozen=True)
class Key:
    header: str
    value: str = field(repr=False)

    @classmethod
    def of(cls, name: str, value: str) -> Self:
        """`name` is the one in Triton's --grpc-restricted-protocol."""
        return cls(f"triton-grpc-protocol-{name}", value)


@dataclass(frozen=True)
class TritonAccess:
    tls: Tls | None = None
    keys: tuple[Key, ...] = ()
    """The newest first."""
