"""The tensors that a built model takes and gives."""

import hashlib
import json

from triton_lora.api.model import Model

_LABELS_SHOWN = 120


class TensorSpec(Model):
    name: str
    datatype: str
    """As Triton's inference protocol names it: FP32, INT64 and so on."""
    dims: list[int]
    """Without the batch dimension; -1 where the size varies."""
    optional: bool | None = None


class Signature(Model):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    max_batch_size: int
    labels: list[str] | None = None
    """A classifier's labels, in the order of its logits."""

    def describe(self) -> tuple[str, ...]:
        return tuple(
            f"{side} {tensor.name} {tensor.datatype} {tensor.dims}"
            for side, tensors in (("input", self.inputs), ("output", self.outputs))
            for tensor in tensors
        )

    def describe_labels(self) -> str | None:
        """Returns a text that fits in status, and that changes with any label or their order."""
        if self.labels is None:
            return None
        text = json.dumps(self.labels)
        if len(text) <= _LABELS_SHOWN:
            return text
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        return f"{text[:_LABELS_SHOWN]}... ({len(self.labels)} labels, digest {digest})"
