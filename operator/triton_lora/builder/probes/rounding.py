"""Makes an fp32 graph round as a GPU does, to measure the error of half precision on a CPU.

Running an fp16 graph would not do: onnxruntime computes most of it in fp32, and so reports less
noise than a GPU makes. fp16 and TF32 both keep 11 significant bits, so one graph serves for both;
bf16 keeps 8.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from triton_lora.api.recipe import Precision
from triton_lora.builder.onnx.description import SIGNIFICANT_BITS

# The results that a half-precision engine writes to memory.
_ROUNDED = {
    "Add",
    "Conv",
    "Gather",
    "Gemm",
    "InstanceNormalization",
    "LayerNormalization",
    "MatMul",
    "Mul",
    "Softmax",
}
# Attention masks hold fp32's lowest value, which the split would turn into NaN.
_LARGEST = 1e30


def add_rounding(model: ir.Model, weights: Collection[str], precision: Precision) -> None:
    """Rounds, in place, the weights and whatever is computed from them."""
    graph = model.graph
    # Veltkamp's split: with c = x * (2**n + 1), c - (c - x) is x rounded to 24 - n bits.
    # Unlike a cast it keeps fp32's range, as TF32 and a model's own fp32 islands do.
    splitter = _constant(graph, "splitter", 2.0 ** (24 - SIGNIFICANT_BITS[precision]) + 1)
    stored = ir.DataType.BFLOAT16 if precision == "bf16" else ir.DataType.FLOAT16
    bounds = [_constant(graph, "lowest", -_LARGEST), _constant(graph, "highest", _LARGEST)]
    # What depends on no weight, such as rotary and timestep angles, is kept in fp32 by models.
    learned = {value for value in graph.inputs if value.name in weights}
    unrounded = set(learned)
    for node in list(graph):
        if node.op_type in ("Shape", "Size") or learned.isdisjoint(node.inputs):
            continue
        learned.update(node.outputs)
        # A lookup reads a few rows, so its result is rounded instead of the whole table.
        if node.op_type != "Gather":
            for index, value in enumerate(node.inputs):
                if value in unrounded:
                    half = ir.node("Cast", [value], {"to": stored})
                    full = ir.node("Cast", half.outputs, {"to": ir.DataType.FLOAT})
                    graph.insert_before(node, [half, full])
                    node.replace_input_with(index, full.outputs[0])
        result = node.outputs[0]
        if node.op_type in _ROUNDED and result.dtype == ir.DataType.FLOAT:
            readers = list(result.uses())
            bounded = ir.node("Clip", [result, *bounds])
            scaled = ir.node("Mul", [bounded.outputs[0], splitter])
            excess = ir.node("Sub", [scaled.outputs[0], bounded.outputs[0]])
            rounded = ir.node("Sub", [scaled.outputs[0], excess.outputs[0]])
            graph.insert_after(node, [bounded, scaled, excess, rounded])
            learned.update(rounded.outputs)
            for reader, index in readers:
                reader.replace_input_with(index, rounded.outputs[0])
    NameFixPass()(model)


def widened(path: Path) -> bytes:
    """Converts a bf16 graph to fp32: onnxruntime has hardly any bf16 operators for the CPU."""

    def wide(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        is_narrow = tensor.dtype == ir.DataType.BFLOAT16
        return (
            ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name) if is_narrow else tensor
        )

    model = ir.load(path)
    values = [*model.graph.inputs, *model.graph.initializers.values()]
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        values += node.outputs
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, wide(attribute.value))
            elif name in ("to", "dtype") and attribute.value == ir.DataType.BFLOAT16:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
    for value in values:
        if value.const_value is not None:
            value.const_value = wide(value.const_value)
        if value.dtype == ir.DataType.BFLOAT16:
            value.dtype = ir.DataType.FLOAT
    return bytes(ir.to_proto(model).SerializeToString())


def _constant(graph: ir.Graph, name: str, number: float) -> ir.Value:
    value = ir.val(f"rounding_{name}", const_value=ir.tensor(np.array(number, np.float32)))
    graph.register_initializer(value)
    return value
