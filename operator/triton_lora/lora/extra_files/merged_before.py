"""Detects that a base holds an adapter already, so that it is not applied twice.

The weights cannot tell: a trained update is correlated with its base too. The evidence is the
record that `merge` leaves in config.json, or the adapter's own file in the base's folder.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.lora.adapter import Part, read_adapter
from triton_lora.lora.formats.tensors import StoredTensor
from triton_lora.lora.layouts.folders import PEFT_WEIGHTS

RECORD = "_merged_adapters"
"""The key in config.json. diffusers warns of an unknown key unless it starts with an underscore."""
_SCALES = "_merged_adapter_scales"
"""The scale of each recorded adapter, where it is not 1."""


def fingerprint(part: Part) -> str | None:
    """Hashes the first row of every factor, so names, order and file format do not matter."""
    digests = sorted(
        hashlib.sha256(tensor.rows(0, 1).tobytes()).digest()
        for module in part.modules
        for tensor in _factors(module.delta)
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32] if digests else None


def _recorded(config: Json) -> list[str]:
    record = config.get(RECORD)
    return list(map(str, record)) if isinstance(record, list) else []


def update_record(config: Json, adapter: str, scale: float) -> None:
    """Records a merge in the config. An adapter that is taken out in full leaves the record."""
    saved = config.pop(_SCALES, None)
    saved = saved if isinstance(saved, dict) else {}
    scales = {name: saved.get(name, 1) for name in _recorded(config)}
    before = scales.get(adapter, 0)
    scales[adapter] = round((before if isinstance(before, int | float) else 1) + scale, 9)
    if scales[adapter] <= 0:
        del scales[adapter]
    config.pop(RECORD, None)
    if scales:
        config[RECORD] = list(scales)
    if others := {name: each for name, each in scales.items() if each != 1}:
        config[_SCALES] = others


def adapters_in(folder: Path) -> list[str] | None:
    """Returns the fingerprints of the PEFT adapter in a base's folder, if there is one."""
    for name in PEFT_WEIGHTS:
        if (folder / name).is_file():
            try:
                return list(filter(None, map(fingerprint, read_adapter(folder / name).parts)))
            except Refusal:
                return None  # It cannot be an adapter that we would apply.
    return None


def require_not_merged(adapter: str | None, config: Json, in_folder: list[str] | None) -> None:
    if adapter in _recorded(config):
        raise Refusal(
            "AlreadyMerged",
            f"The base holds this adapter already, as {RECORD} in its config.json records, so it "
            "would be applied twice. Use the base that the adapter was trained on.",
        )
    if adapter in (in_folder or ()):
        raise Refusal(
            "AlreadyMerged",
            "This same adapter lies in the base's folder, as it does where a trainer saves the "
            "merged model, so it would be applied twice. Use the base that it was trained on. If "
            "these weights are not merged, move the adapter's files out of their folder.",
        )


def _factors(delta: object) -> Iterator[StoredTensor]:
    if isinstance(delta, StoredTensor):
        yield delta
    elif is_dataclass(delta):
        for field in fields(delta):
            yield from _factors(getattr(delta, field.name))
