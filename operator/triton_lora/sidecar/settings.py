"""How one sidecar is set up. Credentials are read at each use, so that new ones are picked up."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from triton_lora.api.memory import SIZE_PATTERN, parse_size
from triton_lora.errors import Refusal, StoreError
from triton_lora.sidecar.protocol import token_from
from triton_lora.store.s3 import Connection

TOKEN_VARIABLE = "TRITON_LORA_SIDECAR_TOKEN"
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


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

    def token(self) -> bytes:
        if self.token_file is None:
            value = os.environb.get(TOKEN_VARIABLE.encode(), b"")
            return token_from(value, f"Without --token-file, the variable {TOKEN_VARIABLE}")
        return token_from(_content(self.token_file), f"The token in {self.token_file}")

    def connection(self) -> Connection:
        if (folder := self.store_keys) is None:
            return Connection(self.endpoint, self.region)
        values = {key: _content(folder / key) for key in _KEYS}
        try:
            return Connection.from_secret(self.endpoint, self.region, f"at {folder}", values)
        except Refusal as refusal:
            # A refusal would fail the revision for good, but the fault is in the Secret.
            raise StoreError(refusal.reason, refusal.message) from refusal


def size_from(text: str) -> int:
    if not re.fullmatch(SIZE_PATTERN, text):
        message = f"--size-limit {text} is not a size: write it as 100Gi or 500M."
        raise Refusal("SidecarMisconfigured", message)
    return parse_size(text)


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
