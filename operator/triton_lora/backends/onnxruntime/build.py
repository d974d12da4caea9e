"""Triton's onnxruntime backend reads the merged ONNX model, with a check of the text's length."""

from collections.abc import Sequence
from pathlib import Path

from triton_lora.api.recipe import Precision
from triton_lora.builder.interface import BuildInputs
from triton_lora.builder.onnx.build import GraphBuilder, Packaged
from triton_lora.builder.onnx.description import MODEL_FILE
from triton_lora.builder.tasks.definition import Axis, Input
from triton_lora.errors import Refusal


class OnnxRuntimeBuilder(GraphBuilder):
    def require_precision(self, stated: Precision | None, setting: str) -> None:
        if stated == "bf16":
            raise Refusal(
                "UnsupportedPrecision",
                "onnxruntime lacks bf16 for most operators. Use fp16 or fp32, or the tensorrt "
                "backend.",
            )

    def package(
        self, onnx: dict[str, Path], tensors: Sequence[Input], inputs: BuildInputs, out: Path
    ) -> Packaged:
        limits = {
            each.name: axis.limit
            for each in tensors
            if isinstance(axis := each.dims[0], Axis) and axis.limit
        }
        if limits:
            _limit_lengths(onnx[MODEL_FILE], limits)
        return Packaged(onnx, {})


BUILDER = OnnxRuntimeBuilder()


def _limit_lengths(path: Path, limits: dict[str, int]) -> None:
    """Makes a longer text fail first, in a node whose name is the message.

    ONNX has no assertion, but onnxruntime's error names the node that failed. Without this, a
    model would fail on some index deep inside, or answer from positions that it never learnt.
    """
    import onnx
    from onnx.helper import make_node

    model = onnx.load(path, load_external_data=False)
    checks = []
    for name, limit in limits.items():
        message = (
            f"The text is too long: this model takes at most {limit} tokens. Truncate it ({name})"
        )
        start, end, axis, cut, shape, checked = (
            f"{name}:{part}" for part in ("start", "end", "axis", "cut", "shape", "checked")
        )
        checks += [
            make_node("Constant", [], [start], value_ints=[0]),
            make_node("Constant", [], [end], value_ints=[limit]),
            make_node("Constant", [], [axis], value_ints=[1]),
            make_node("Slice", [name, start, end, axis], [cut]),
            make_node("Shape", [name], [shape]),
            make_node("Reshape", [cut, shape], [checked], name=message),
        ]
        for node in model.graph.node:
            node.input[:] = [checked if each == name else each for each in node.input]
    for check in reversed(checks):
        model.graph.node.insert(0, check)
    path.write_bytes(model.SerializeToString())
