"""What the operator asks a pod's sidecar to put into Triton's repository."""

from typing import Literal

from triton_lora.api.model import Model
from triton_lora.identity.names import Member

MODEL_FOLDER_FORMAT = 3

TextFile = Literal["route.json", "model.yaml", "engine.json", ".keep"]


class ModelFolder(Model):
    """One model's folder. It carries no code: the sidecar has its own copy of our python models."""

    format: int = 1
    """2 with `member` or `.keep`, and 3 with `code`. Earlier sidecars still take all else."""
    config: str
    """Its config.pbtxt."""
    artifact: str | None = None
    """The key of the artifact whose files go into its version folder."""
    upload: str | None = None
    member: Member | None = None
    """Which of the artifact's models this is, if it has several."""
    texts: dict[TextFile, str] = {}
    """Further files of its version folder."""
    code: Literal["vllm"] | None = None
    """The backend whose engine model goes into the version folder."""
