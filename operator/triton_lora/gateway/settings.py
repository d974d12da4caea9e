"""How one gateway is set up. Keys are read from files as they are used, so they can change."""

import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from triton_lora.store.s3 import Connection
from triton_lora.text import mounted, secret_bytes
from triton_lora.triton.access import Tls

SHORTEST_KEY = 16


@dataclass(frozen=True)
class Settings:
    pool: str
    namespace: str
    store: str
    api_keys: Path
    """A mounted Secret with `key`, and during a rotation with `previousKey`."""
    endpoint: str | None = None
    region: str | None = None
    store_keys: Path | None = None
    tls_ca: Path | None = None
    tls_server_name: str | None = None
    tls_client: Path | None = None
    max_body_bytes: int = 2**21
    max_batch: int = 512

    def client_keys(self) -> list[bytes]:
        return _keys(self.api_keys, int(time.monotonic()))

    def connection(self) -> Connection:
        return Connection.from_folder(self.endpoint, self.region, self.store_keys)

    def tls(self) -> Tls | None:
        if self.tls_ca is None:
            return None
        return Tls.mounted(self.tls_ca, self.tls_server_name, self.tls_client)


@lru_cache(maxsize=1)
def _keys(folder: Path, second: int) -> list[bytes]:
    values = (secret_bytes(mounted(folder / name)) for name in ("key", "previousKey"))
    return [each for each in values if len(each) >= SHORTEST_KEY]
