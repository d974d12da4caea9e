"""The pool's record: what each of its replicas should load when its Triton starts empty.

In the store it has two lines: the signatures, and the record that they cover. The signatures keep
whoever can write to the store from choosing what a pod loads.
"""

import hashlib
import hmac
import json
import zlib
from collections.abc import Iterable, Mapping

from triton_lora.api.adapter import Revision
from triton_lora.api.model import Model
from triton_lora.api.pool import PoolSpec
from triton_lora.api.recipe import Target
from triton_lora.backends.registry import Defaults
from triton_lora.errors import Refusal
from triton_lora.identity.manifests import Record

FALLBACK_CONFIG_MAP = "triton-lora-records"
"""Has a pool's record, compressed, while the one in its store is out of date."""


class Served(Model):
    """One adapter. Its revision is never a canary."""

    revision: Revision
    memory: dict[str, int] = {}
    """The bytes that each of its models and shared engines counts against a budget."""
    parts: str | None = None
    placement: list[str] | None = None
    no_room: list[str] | None = None
    """The pods whose memory the operator has given to other adapters."""
    broken: bool | None = None
    """It fails on every replica, so it keeps none of them unready."""


class RecordedPod(Model):
    name: str
    uid: str
    node: str | None = None
    target: Target
    gpu_label: str | None = None
    budget: int | None = None
    asks_for_gpu: bool = False


class Head(Model):
    """What the record says of the pool itself."""

    installation: str
    spec: PoolSpec
    defaults: Defaults
    pods: list[RecordedPod] = []
    withdrawn: bool | None = None
    """The pool was deleted, so nobody would take a deleted adapter out of this record."""


class PoolRecord(Record):
    version: int
    """Grows with every change, also from one operator process to the next."""
    head: Head
    adapters: dict[str, Served] = {}


class _Seal(Record):
    signatures: list[str]


def text_of(model: Model) -> str:
    return model.model_dump_json(by_alias=True, exclude_none=True)


def record_bytes(version: int, head: Head, adapters: Mapping[str, str]) -> bytes:
    """Returns a PoolRecord as JSON. `adapters` has each one's text, so that none is made twice."""
    start = text_of(PoolRecord(version=version, head=head)).removesuffix("}}")
    entries = ",".join(f"{json.dumps(name)}:{adapters[name]}" for name in sorted(adapters))
    return f"{start}{entries}}}}}".encode()


def sealed(body: bytes, store: str, tokens: Iterable[bytes]) -> bytes:
    seal = _Seal(signatures=[_signature(each, store, body) for each in tokens])
    return text_of(seal).encode() + b"\n" + body


def unsealed(data: bytes, store: str, token: bytes, place: str) -> PoolRecord:
    first, _, body = data.partition(b"\n")
    expected = _signature(token, store, body).encode()
    given = _Seal.from_bytes(first, place).signatures
    if not any(hmac.compare_digest(each.encode(), expected) for each in given):
        raise Refusal("RecordRejected", f"{place} is not signed for this store with this token.")
    return PoolRecord.from_bytes(body, place)


def fallback_key(store: str, endpoint: str | None) -> str:
    """Returns the record's key in the ConfigMap, which the pools of a namespace share."""
    place = f"{store.rstrip('/')}\n{(endpoint or '').rstrip('/').lower()}"
    return hashlib.sha256(place.encode()).hexdigest()[:16]


def fallback_bytes(body: bytes, store: str, tokens: Iterable[bytes]) -> bytes:
    return zlib.compress(sealed(body, store, tokens))


def record_in_fallback(data: bytes, store: str, token: bytes) -> PoolRecord:
    place = f"The record in the ConfigMap {FALLBACK_CONFIG_MAP}"
    try:
        return unsealed(zlib.decompress(data), store, token, place)
    except zlib.error as error:
        raise Refusal("RecordRejected", f"{place} is damaged: {error}.") from error


def _signature(token: bytes, store: str, body: bytes) -> str:
    signed = f"triton-lora-record\n{store.rstrip('/')}\n".encode() + body
    return hmac.new(token, signed, "sha256").hexdigest()
