"""What the operator asks a pod's sidecar to put into Triton's repository."""

from typing import Literal

from triton_lora.api.model import Model

ORDER_FORMAT = 1

TextFile = Literal["route.json", "model.yaml"]


class Order(Model):
    """One model's folder. The router's code is the sidecar's own, so no order holds any."""

    format: int = ORDER_FORMAT
    config: str
    """Its config.pbtxt."""
    artifact: str | None = None
    """The key of the artifact whose files go into its version folder."""
    upload: str | None = None
    texts: dict[TextFile, str] = {}
    """Further files of its version folder."""
