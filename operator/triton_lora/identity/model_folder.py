"""What the operator asks a pod's sidecar to put into Triton's repository."""

from typing import Literal

from triton_lora.api.model import Model
from triton_lora.identity.names import Member

MODEL_FOLDER_FORMAT = 2

TextFile = Literal["route.json", "model.yaml", ".keep"]


class ModelFolder(Model):
    """One model's folder. It carries no code: the sidecar has its own copy of the router."""

    format: int = 1
    """2 only where `member` or `.keep` is used, so that earlier sidecars still take all else."""
    config: str
    """Its config.pbtxt."""
    artifact: str | None = None
    """The key of the artifact whose files go into its version folder."""
    upload: str | None = None
    member: Member | None = None
    """Which of the artifact's models this is, if it has several."""
    texts: dict[TextFile, str] = {}
    """Further files of its version folder."""
