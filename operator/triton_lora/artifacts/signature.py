"""The tensors that a built model takes and gives."""

from triton_lora.api.model import Model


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

    def describe(self) -> tuple[str, ...]:
        return tuple(
            f"{side} {tensor.name} {tensor.datatype} {tensor.dims}"
            for side, tensors in (("input", self.inputs), ("output", self.outputs))
            for tensor in tensors
        )
