"""What the operator asks a pod's sidecar to put into Triton's repository."""

from typing import Literal

from triton_lora.api.model import Model

MODEL_FOLDER_FORMAT = 1

TextFile = Literal["route.json", "model.yaml"]


class ModelFolder(Model):
    """One model's folder. It carries no code: the sidecar has its own copy of the router."""

    format: int = MODEL_FOLDER_FORMAT
    config: str
    """Its config.pbtxt."""
    artifact: str | None = None
    """The key of the artifact whose files go into its version folder."""
    upload: str | None = None
    texts: dict[TextFile, str] = {}
    """Further files of its version folder."""
