"""The store's records. A bundle exists only once its manifest does, which is written last."""

import json
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import ValidationError

from triton_lora.api.adapter import DeviceMemory, Revision
from triton_lora.api.model import Model, Time
from triton_lora.api.recipe import Precision, Recipe, Target
from triton_lora.errors import Refusal
from triton_lora.identity.names import Member
from triton_lora.identity.signature import Signature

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
    """Each attempt uploads under a name of its own, so that nothing is ever overwritten."""
    files: dict[str, StoredFile]


class BaseBundle(Bundle):
    index: StoredFile
    """The config and every tensor's shape: enough to check an adapter without the weights."""


class VllmFacts(Model):
    weight_bytes: int
    """In the engine's type, which need not be that of the files."""
    vocabulary_size: int
    max_num_tokens: int
    lora_modules: list[str] | None = None


class EngineFacts(Model):
    """An engine's limits, as read back from the build, which may differ from the request."""

    precision: Precision
    tensor_parallelism: int
    max_batch_size: int
    max_input_length: int
    max_sequence_length: int
    end_ids: list[int]
    """Each of these tokens ends an answer."""
    kv_bytes_per_token: int
    """The sum over all tensor-parallel ranks."""
    max_lora_rank: int | None = None
    largest_lora_bytes: int | None = None
    """The size of an adapter with that rank on every module that is enabled."""
    llmapi: bool = False
    max_num_tokens: int | None = None
    """The tokens in one step of llmapi. A build of release 0.2 has none."""
    vllm: VllmFacts | None = None


class Artifact(Bundle):
    """A built model. `files` are those of a Triton version folder."""

    recipe: Recipe
    target: Target
    signature: Signature
    probes: StoredFile
    toolchain: dict[str, str]
    inconclusive: bool = False
    job: str | None = None
    device_memory: DeviceMemory | None = None
    llm: EngineFacts | None = None
    """Set for the engine of a language model, or the checkpoint that is served in its place."""
    task_id: int | None = None
    """Set for a language model's packed runtime adapter."""
    members: dict[Member, Signature] | None = None
    """The models of an adapter for an engine that takes factors. Each has a folder in `files`."""

    def only(self, member: Member | None) -> Self:
        """Returns it with one member's files, or for None with those that are no member's."""
        if member:
            own = {n: file for n, file in self.files.items() if n.startswith(f"{member}/")}
            return self.replace(files={name.partition("/")[2]: own[name] for name in own})
        return self.replace(files={}) if self.members else self


class Publication(Record):
    """Says that a model's folder in Triton's repository is complete."""

    artifact: str
    upload: str


class Copy(Publication):
    """Marks a model's folder as ours, even a partial one. It is written first and removed last."""

    files: list[str]


class Owner(Record):
    """Names the pool that uses the store."""

    installation: str
    """The uid of the cluster's kube-system namespace."""
    namespace: str
    pool: str
    uid: str


class Retention(Record):
    """The revisions whose files must outlast their adapter."""

    namespace: str
    adapter: str
    uid: str
    revisions: list[Revision]


class Marks(Record):
    """When the clean-up first saw each item unused."""

    unused_since: dict[str, Time] = {}


BundleKind = Literal["bases", "adapters", "samples", "exports", "artifacts"]


@dataclass(frozen=True)
class StoredArtifact:
    key: str
    artifact: Artifact
    uri: str
    """The address of its manifest."""
