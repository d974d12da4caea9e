"""Admits only requests that the operator signed for this pod, and each of them once."""

import hmac
import secrets
import time
from collections.abc import Callable

from triton_lora.sidecar.protocol import signature

_CHALLENGE_SECONDS = 60


class Gate:
    def __init__(
        self, pod_uid: str, token: Callable[[], bytes], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._pod_uid = pod_uid
        self._token = token
        self._clock = clock
        # A new process does not know which challenges were used, so it must accept no older one.
        self._seal_key = secrets.token_bytes(32)
        self._spent: dict[str, int] = {}

    def challenge(self) -> str:
        """Returns a new challenge. It is signed and not stored, since anyone may ask for many."""
        text = f"{int(self._clock()) + _CHALLENGE_SECONDS}.{secrets.token_hex(16)}"
        return f"{text}.{self._seal(text)}"

    def admits(self, challenge: str, signatures: str, path: str, body: bytes) -> bool:
        if not (challenge.isascii() and signatures.isascii()):
            return False
        text, _, seal = challenge.rpartition(".")
        if not hmac.compare_digest(seal, self._seal(text)):
            return False
        now, expiry = self._clock(), int(text.partition(".")[0])
        if expiry <= now or challenge in self._spent:
            return False
        expected = signature(self._token(), self._pod_uid, challenge, path, body)
        if not any(hmac.compare_digest(each, expected) for each in signatures.split()[:2]):
            return False
        self._spent = {each: end for each, end in self._spent.items() if end > now}
        self._spent[challenge] = expiry
        return True

    def _seal(self, text: str) -> str:
        return hmac.new(self._seal_key, text.encode(), "sha256").hexdigest()
