"""The names of our models inside Triton. An adapter's own name can collide with none of them."""

import re
from typing import Literal

from triton_lora.api.adapter import RESERVED_PREFIX

READINESS_MODEL = f"{RESERVED_PREFIX}ready"
ROUTER = f"{RESERVED_PREFIX}generate"
ENGINE_PREFIX = f"{RESERVED_PREFIX}engine-"
DIGEST_LENGTH = 12
Member = Literal["factors", "head"]
"""A runtime adapter's own small models, which run before and after the shared engine."""
SHARED_MODEL = rf"{RESERVED_PREFIX}(engine|factors|head)-[0-9a-f]{{{DIGEST_LENGTH}}}"
"""Matches the models that stay loaded as long as any revision leads to them."""
_REVISION = re.compile(rf"(.+)--[0-9a-f]{{{DIGEST_LENGTH}}}")


def revision_model(adapter: str, digest: str) -> str:
    return f"{adapter}--{digest[:DIGEST_LENGTH]}"


def engine_model(digest: str) -> str:
    return ENGINE_PREFIX + digest[:DIGEST_LENGTH]


def member_model(member: Member, digest: str) -> str:
    """`digest` may also be the name of the revision's model, which ends in it."""
    return f"{RESERVED_PREFIX}{member}-{digest[-DIGEST_LENGTH:]}"


def trial_alias(adapter: str) -> str:
    return f"{RESERVED_PREFIX}trial-{adapter}"


def adapter_of(model: str) -> str:
    """Returns the adapter that a revision's model belongs to, or any other name unchanged."""
    match = _REVISION.fullmatch(model) if "--" in model else None
    return match[1] if match else model
