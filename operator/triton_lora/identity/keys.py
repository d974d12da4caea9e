"""Content hashes, which decide what is found in the store and what is built again."""

import hashlib
import json

from triton_lora.api.adapter import PinnedSamples
from triton_lora.api.model import Model
from triton_lora.api.recipe import EngineSettings, Recipe, Target
from triton_lora.api.serving import ServingSettings

# Raise this only when the same inputs must give other bytes: it rebuilds everything.
BUILD_FORMAT = 1
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def fingerprint(*parts: Model | str | int | None) -> str:
    plain = [part.to_json() if isinstance(part, Model) else part for part in parts]
    text = _CANONICAL.encode(plain)
    return hashlib.sha256(text.encode()).hexdigest()


def short_fingerprint(*parts: Model | str | int | None) -> str:
    return fingerprint(*parts)[:12]


def revision_id(recipe: Recipe, serving: ServingSettings, samples: PinnedSamples | None) -> str:
    return short_fingerprint(BUILD_FORMAT, recipe, serving, samples)


def model_digest(revision: str, artifact: str, upload: str, engine: str | None = None) -> str:
    """Hashes the upload too, so a rebuilt artifact gets a new name and no folder is rewritten."""
    return fingerprint(revision, artifact, upload, *([engine] if engine else []))


def timing_cache_key(recipe: Recipe, target: Target) -> str:
    return fingerprint(recipe.base, target)


def artifact_key(recipe: Recipe, target: Target) -> str:
    return fingerprint(BUILD_FORMAT, recipe, target)


def export_key(recipe: Recipe) -> str:
    return fingerprint(BUILD_FORMAT, recipe.base, recipe.fit, export_settings(recipe.engine))


def export_settings(engine: EngineSettings) -> EngineSettings:
    """Returns the settings with all that does not affect the export reset to its default.

    Every axis that can vary is exported without bounds, and both backends start from the same
    graph. So a change of backend, batch size or sequence length needs no new export.
    """
    return EngineSettings(stated_precision=engine.precision, text_pairs=engine.text_pairs)
