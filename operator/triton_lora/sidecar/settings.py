"""How one sidecar is set up. Credentials are read at each use, so that new ones are picked up."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from triton_lora.api.memory import SIZE_PATTERN, parse_size
from triton_lora.api.pool import PoolSpec
from triton_lora.errors import Refusal
from triton_lora.record.format import fallback_key
from triton_lora.sidecar.protocol import token_from
from triton_lora.store.s3 import Connection
from triton_lora.text import mounted, secret_text
from triton_lora.triton.access import Key, Tls, TritonAccess

TOKEN_VARIABLE = "TRITON_LORA_SIDECAR_TOKEN"


@dataclass(frozen=True)
class Settings:
    store: str
    repository: Path
    pod_uid: str
    endpoint: str | None = None
    region: str | None = None
    store_keys: Path | None = None
    token_file: Path | None = None
    size_limit: int | None = None
    host: str = "127.0.0.1"
    node: str | None = None
    triton_keys: Path | None = None
    """A mounted Secret with `key`, and during a rotation with `previousKey`."""
    tls_ca: Path | None = None
    tls_client: Path | None = None
    records: Path | None = None

    def fallback(self) -> bytes:
        return (
            mounted(self.records / fallback_key(self.store, self.endpoint)) if self.records else b""
        )

    def token(self) -> bytes:
        if self.token_file is None:
            value = os.environb.get(TOKEN_VARIABLE.encode(), b"")
            return token_from(value, f"Without --token-file, the variable {TOKEN_VARIABLE}")
        return token_from(mounted(self.token_file), f"The token in {self.token_file}")

    def connection(self) -> Connection:
        return Connection.from_folder(self.endpoint, self.region, self.store_keys)

    def access(self, pool: PoolSpec) -> TritonAccess:
        keys, tls = list[Key](), None
        if pool.restricted_api and self.triton_keys:
            values = (secret_text(mounted(self.triton_keys / e)) for e in ("key", "previousKey"))
            keys = [Key.of(pool.restricted_api.header, each) for each in values if each]
        if pool.tls:
            tls = Tls.mounted(self.tls_ca, pool.tls.server_name, self.tls_client)
        return TritonAccess(tls, tuple(keys))


def size_from(text: str) -> int:
    if not re.fullmatch(SIZE_PATTERN, text):
        message = f"--size-limit {text} is not a size: write it as 100Gi or 500M."
        raise Refusal("SidecarMisconfigured", message)
    return parse_size(text)
