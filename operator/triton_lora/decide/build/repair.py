"""When a failed action is a sign of damaged files in the store, and what can be done about them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from triton_lora.errors import Refusal, TritonLoraError
from triton_lora.identity import layout
from triton_lora.identity.manifests import StoredArtifact, StoredFile
from triton_lora.triton.errors import NoAnswer, shows

_SIGNS_OF_DAMAGE = ("StoreCorrupt", "LoadFailed", "WrongAnswers", "FlipFailed")
# A damaged upload stays until it is collected. With this many, the store damages what it is
# given, and a further build would only waste a GPU.
_MOST_UPLOADS = 3


@dataclass(frozen=True)
class Repair:
    """What to check."""

    has_folder: bool
    """Triton reads a copy of the artifact from the store. A sidecar reads the artifact itself."""
    by_digest: bool = False
    """Otherwise by size: an action that is tried often must not read gigabytes each time."""
    config: bool = False
    """Only if Triton cannot read it, since another release may word a sound one otherwise."""


def repair_for(error: TritonLoraError, has_sidecar: bool) -> Repair | None:
    if has_sidecar:
        # It checks every digest itself.
        return Repair(has_folder=False) if error.reason == "StoreCorrupt" else None
    # A crash must be counted at once, before the restart ends the action.
    if error.reason not in _SIGNS_OF_DAMAGE or isinstance(error.__cause__, NoAnswer):
        return None
    by_digest = isinstance(error, Refusal) or shows(error, "unreadable model")
    return Repair(True, by_digest, config=shows(error, "unreadable config"))


def require_rebuildable(
    stored: StoredArtifact, damaged: Sequence[StoredFile], uploads: int, uri: Callable[[str], str]
) -> None:
    """Refuses where a new build would not help. `uploads` counts the artifact's builds so far."""
    if source := next((each.key for each in damaged if layout.is_source(each.key)), None):
        raise Refusal(
            "StoreCorrupt",
            f"{uri(source)} is missing or not as it was written: delete "
            f"{uri(layout.manifest_of(source))} and {stored.uri}, then retry the BaseModel.",
        )
    if uploads >= _MOST_UPLOADS:
        raise Refusal(
            "StoreCorrupt",
            f"{uri(damaged[0].key)} is not as it was written, though it was built again before: "
            f"check the store, then delete {stored.uri} and retry.",
        )
