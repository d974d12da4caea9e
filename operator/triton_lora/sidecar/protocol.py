"""What the operator and a pod's sidecar say to each other, and how the operator signs it.

The token never travels. A signature covers the pod's uid, so that it is worthless on another pod,
and a challenge that the sidecar takes only once, so that it is worthless later. No clocks have to
agree.
"""

import hashlib
import hmac
from typing import Annotated, Literal

from pydantic import Field

from triton_lora.api.model import Model
from triton_lora.errors import Outage, Refusal, StoreError, TritonLoraError
from triton_lora.identity.model_folder import ModelFolder

HEALTH = "/healthz"
CHALLENGE = "/v1/challenge"
DESCRIBE = "/v1/describe"
PULL = "/v1/pull"
KEEP = "/v1/keep"
CHALLENGE_HEADER = "Triton-Lora-Challenge"
SIGNATURE_HEADER = "Triton-Lora-Signature"
# A config takes a few kilobytes, and the names of ten thousand models take 600.
LARGEST_MESSAGE = 2**20
# A longer pull is asked for again, so that no proxy takes its connection for idle.
PATIENCE_SECONDS = 20.0
TOKEN_KEY = "token"
SHORTEST_TOKEN = 16


class Challenge(Model):
    challenge: Annotated[str, Field(max_length=256, pattern=r"^[0-9a-f.]+$")]


class Description(Model):
    repository: str
    store: str


class Pull(Model):
    model: str
    order: ModelFolder


class Progress(Model):
    whole: bool


class Keep(Model):
    models: list[str]


class Problem(Model):
    kind: Literal["refusal", "store", "outage"]
    reason: Annotated[str, Field(max_length=64, pattern=r"^[A-Z][A-Za-z]*$")]
    message: str

    @classmethod
    def of(cls, error: TritonLoraError) -> "Problem":
        if isinstance(error, StoreError):
            return cls(kind="store", reason=error.reason, message=error.message)
        if isinstance(error, Refusal):
            return cls(kind="refusal", reason=error.reason, message=error.message)
        return cls(kind="outage", reason=error.reason, message=error.message)

    def error(self, preface: str) -> TritonLoraError:
        kinds = {"refusal": Refusal, "store": StoreError, "outage": Outage}
        return kinds[self.kind](self.reason, preface + self.message)


def token_from(data: bytes, place: str) -> bytes:
    token = data.removeprefix(b"\xef\xbb\xbf").strip()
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
