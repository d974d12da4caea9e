"""The records of the store. Each is written last and once: without it, nothing exists."""

import json
from typing import Literal, Self

from pydantic import ValidationError

from triton_lora.api.model import Model
from triton_lora.api.recipe import Recipe, Target
from triton_lora.artifacts.signature import Signature
from triton_lora.errors import Refusal

STORE_FORMAT = 1


class Record(Model):
    format: int = STORE_FORMAT

    def to_bytes(self) -> bytes:
        return json.dumps(self.to_json(), indent=1).encode()

    @classmethod
    def from_bytes(cls, data: bytes, place: str) -> Self:
        try:
            version = Record.model_validate_json(data).format
            if version > STORE_FORMAT:
                raise Refusal(
                    "StoreFormatTooNew",
                    f"{place} has format {version}, which a later release wrote: upgrade.",
                )
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise Refusal(
                "StoreCorrupt", f"{place} is damaged: delete it, so that it is made again."
            ) from error


class StoredFile(Model):
    key: str
    """Relative to the store, so that the store can be copied elsewhere."""
    size: int
    sha256: str


class Bundle(Record):
    """A folder of files."""

    upload: str
    """Each try uploads under a name of its own, so that nothing is ever overwritten."""
    files: dict[str, StoredFile]


class BaseBundle(Bundle):
    index: StoredFile
    """The config and every tensor's shape: enough to check an adapter without the weights."""


class Artifact(Bundle):
    """`files` are those of a Triton version folder."""

    recipe: Recipe
    target: Target
    signature: Signature
    probes: StoredFile
    toolchain: dict[str, str]
    inconclusive: bool = False
    job: str | None = None


class Publication(Record):
    """Says that a model's folder in Triton's repository is whole."""

    artifact: str
    upload: str


BundleKind = Literal["bases", "adapters", "samples", "exports", "artifacts"]
