"""What the operator and a pod's sidecar say to each other, and how a request is signed.

The token is never sent. A signature covers the pod's uid, so it is worthless on another pod. It
also covers a challenge that the sidecar accepts only once, so it cannot be replayed. The two clocks
need not agree.
"""

import hashlib
import hmac
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from triton_lora.api.model import Model
from triton_lora.errors import Outage, Refusal, StoreError, TritonLoraError
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.record.format import Head, Served
from triton_lora.text import secret_bytes

HEALTH = "/healthz"
CHALLENGE = "/v1/challenge"
DESCRIBE = "/v1/describe"
PULL = "/v1/pull"
KEEP = "/v1/keep"
RECORD = "/v1/record"
TAKE_OVER = "/v1/take-over"
CHALLENGE_HEADER = "Triton-Lora-Challenge"
SIGNATURE_HEADER = "Triton-Lora-Signature"
# A config takes a few kilobytes, and the names of ten thousand models take 600 kB.
LARGEST_MESSAGE = 2**20
# The sidecar answers after this long and is asked again, so that no proxy drops an idle connection.
PATIENCE_SECONDS = 20.0
# A hold outlasts the change from one leader to the next.
HOLD_SECONDS = 30.0
TOKEN_KEY = "token"
SHORTEST_TOKEN = 16
_CHALLENGE_SECONDS = 60

_Kind = Literal["refusal", "store", "outage"]
# A StoreError is also an Outage, so it comes first.
_KINDS: dict[_Kind, type[TritonLoraError]] = {
    "refusal": Refusal,
    "store": StoreError,
    "outage": Outage,
}


class Challenge(Model):
    challenge: Annotated[str, Field(max_length=256, pattern=r"^[0-9a-f.]+$")]


class Description(Model):
    repository: str
    store: str


class Pull(Model):
    """A pull request. `order` is the folder's name on the wire, which older sidecars expect."""

    model: str
    order: ModelFolder


class Progress(Model):
    whole: bool


class Keep(Model):
    models: list[str]


class RecordUpdate(Model):
    """The changes to the pool's record. A long one comes in parts."""

    since: int | None = None
    """The version that they apply to. Without it, they are the whole record."""
    version: int
    head: Head
    adapters: dict[str, Served] = {}
    removed: list[str] = []
    part: int = 0
    more: bool = False


class RecordVersion(Model):
    version: int | None = None


class TakeOver(Model):
    """Asks for a Triton that is not ready. The sidecar leaves it alone for HOLD_SECONDS."""

    at_once: bool = False
    """Otherwise the sidecar first loads all that it can."""


class Filling(Model):
    filling: bool


class Problem(Model):
    kind: _Kind
    reason: Annotated[str, Field(max_length=64, pattern=r"^[A-Z][A-Za-z]*$")]
    message: str

    @classmethod
    def of(cls, error: TritonLoraError) -> "Problem":
        kind = next((name for name, each in _KINDS.items() if isinstance(error, each)), "outage")
        return cls(kind=kind, reason=error.reason, message=error.message)

    def error(self, preface: str) -> TritonLoraError:
        return _KINDS[self.kind](self.reason, preface + self.message)


def token_from(data: bytes, place: str) -> bytes:
    """Returns the signing key in a Secret's value. It may be any bytes, so it is not decoded."""
    token = secret_bytes(data)
    if len(token) < SHORTEST_TOKEN:
        raise Outage(
            "CredentialsMissing",
            f"{place} is missing or has fewer than {SHORTEST_TOKEN} characters: set it to a random "
            "value, such as that of `openssl rand -hex 32`.",
        )
    return token


def signature(token: bytes, pod_uid: str, challenge: str, path: str, body: bytes) -> str:
    lines = ("triton-lora-sidecar", pod_uid, challenge, path, hashlib.sha256(body).hexdigest())
    return hmac.new(token, "\n".join(lines).encode(), "sha256").hexdigest()


@dataclass
class Gate:
    """Admits only requests that the operator signed for this pod, and each of them once."""

    pod_uid: str
    token: Callable[[], bytes]
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        # A new process does not know which challenges were used, so it must accept no older one.
        self._seal_key = secrets.token_bytes(32)
        self._spent: dict[str, int] = {}

    def challenge(self) -> str:
        """Returns a new challenge. It is signed and not stored, since anyone may ask for many."""
        text = f"{int(self.clock()) + _CHALLENGE_SECONDS}.{secrets.token_hex(16)}"
        return f"{text}.{self._seal(text)}"

    def admits(self, challenge: str, signatures: str, path: str, body: bytes) -> bool:
        if not (challenge.isascii() and signatures.isascii()):
            return False
        text, _, seal = challenge.rpartition(".")
        if not hmac.compare_digest(seal, self._seal(text)):
            return False
        now, expiry = self.clock(), int(text.partition(".")[0])
        if expiry <= now or challenge in self._spent:
            return False
        expected = signature(self.token(), self.pod_uid, challenge, path, body)
        if not any(hmac.compare_digest(each, expected) for each in signatures.split()[:2]):
            return False
        self._spent = {each: end for each, end in self._spent.items() if end > now}
        self._spent[challenge] = expiry
        return True

    def _seal(self, text: str) -> str:
        return hmac.new(self._seal_key, text.encode(), "sha256").hexdigest()
