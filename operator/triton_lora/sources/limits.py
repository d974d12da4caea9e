"""How much one source may hold, so that a wrong address cannot fill a node."""

from dataclasses import dataclass
from typing import Literal

from triton_lora.errors import Refusal

Kind = Literal["base", "adapter", "samples"]

MIB = 2**20
GIB = 2**30
# The shard index of the largest public models is about 15 MiB.
MAX_JSON_BYTES = 64 * MIB


@dataclass(frozen=True)
class Limits:
    bytes: int
    """What is downloaded, and again what an archive unpacks to."""
    files: int
    """Entries in a listing or an archive, whether they matter or not."""

    def check_bytes(self, count: int, place: str) -> None:
        if count > self.bytes:
            size = f"{self.bytes / GIB:g} GiB" if self.bytes >= GIB else f"{self.bytes / MIB:g} MiB"
            raise Refusal(
                "SourceTooLarge",
                f"{place} is larger than the limit of {size}: "
                "check that the address names the right files.",
            )

    def check_files(self, count: int, place: str) -> None:
        if count > self.files:
            raise Refusal(
                "SourceTooLarge",
                f"{place} holds more than the limit of {self.files} files: "
                "name a folder or an archive that holds less.",
            )


LIMITS: dict[Kind, Limits] = {
    # A 70B model's rank-64 adapter is 3.1 GiB in fp32, and its two saved embeddings 7.8 GiB.
    "adapter": Limits(bytes=16 * GIB, files=10_000),
    # A 405B model is 756 GiB in bf16.
    "base": Limits(bytes=1024 * GIB, files=50_000),
    # The operator holds these in memory while it verifies.
    "samples": Limits(bytes=32 * MIB, files=10_000),
}
