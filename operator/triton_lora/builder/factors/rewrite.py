"""Rewrites an export's graph so that each chosen layer computes `y + (x A) B`."""

import math
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_tensor_value_info

from triton_lora.builder.factors.graphs import (
    Nodes,
    Product,
    attributes_of,
    cut_before,
    find_products,
    keep_only,
    set_values,
)
from triton_lora.builder.factors.layout import Layout, hidden_name
from triton_lora.builder.factors.limits import FACTORS, SCALE
from triton_lora.builder.onnx.description import Weight
from triton_lora.builder.onnx.patch import ONNX_TYPES


def load_trunk(path: Path, weights: Collection[str], layout: Layout) -> onnx.ModelProto:
    """Returns an export's graph without its head. What the head takes becomes an FP32 output."""
    model = onnx.load(path)
    graph = model.graph
    cut = cut_before(graph, layout.head, weights)
    keep_only(graph, cut.trunk)
    outputs = [each for each in graph.output if each.name not in cut.outputs]
    for number, value in enumerate(cut.hidden):
        name = hidden_name(number)
        graph.node.append(onnx.helper.make_node("Cast", [value], [name], to=TensorProto.FLOAT))
        outputs.append(make_tensor_value_info(name, TensorProto.FLOAT, None))
    set_values(graph.output, outputs)
    set_values(
        graph.input, [e for e in graph.input if e.name in cut.trunk or e.name not in weights]
    )
    return model


def take_factors(graph: onnx.GraphProto, weights: Mapping[str, Weight], layout: Layout) -> None:
    """Adds the inputs for factors and strength to a trunk. Its weights stay inputs."""
    products = find_products(graph, layout.layers)
    by_output = {each.node.output[0]: each for found in products.values() for each in found}
    branches = _Branches(weights, layout)
    for node in graph.node:
        branches.nodes.append(node)
        if product := by_output.get(node.output[0]):
            result, node.output[0] = node.output[0], f"{node.output[0]}:base"
            branches.op("Add", node.output[0], branches.update(product, node), output=result)
    branches.put_into(graph)
    rows, width = "batch" if layout.mixes else 1, layout.input.dims[0]
    assert isinstance(width, int)
    kind = TensorProto.FLOAT16 if layout.is_half else TensorProto.FLOAT
    inputs = [
        *(each for each in graph.input if each.name not in weights),
        make_tensor_value_info(FACTORS, kind, [rows, width, "rank"]),
        make_tensor_value_info(SCALE.name, TensorProto.FLOAT, ["batch", 1]),
        *(each for each in graph.input if each.name in weights),
    ]
    set_values(graph.input, inputs)


class _Branches(Nodes):
    """The nodes that compute each layer's update."""

    def __init__(self, weights: Mapping[str, Weight], layout: Layout) -> None:
        super().__init__()
        self._weights, self._stored = weights, "F16" if layout.is_half else "F32"
        sizes = [size for shape in layout.layers.values() for size in shape]
        self._factors = {name: (f"{name}:left", f"{name}:right") for name in layout.layers}
        parts = [part for pair in self._factors.values() for part in pair]
        self.nodes.append(
            onnx.helper.make_node("Split", [FACTORS, self.constant(sizes)], parts, axis=1)
        )
        strength = SCALE.name if layout.by_row else self.first_row(SCALE.name)
        self._rows = self.op("Shape", strength, end=1)
        self._rank = self.op("Shape", FACTORS, start=2)
        strength = self.reshape(strength, 0, 1, 1)
        self._strength = cache(lambda dtype: self.op("Cast", strength, to=ONNX_TYPES[dtype]))
        self._by_row = cache(
            lambda width: self.op("Concat", self._rows, self.constant([-1, width]), axis=0)
        )

    def update(self, product: Product, node: onnx.NodeProto) -> str:
        weight = self._weights[product.weight]
        left, right = (
            each
            if weight.dtype == self._stored
            else self.op("Cast", each, to=ONNX_TYPES[weight.dtype])
            for each in self._factors[product.weight]
        )
        strength, x = self._strength(weight.dtype), node.input[0]
        if node.op_type == "Conv":
            narrow = self._convolve(node, weight, right)
            update = self.op("MatMul", left, self.op("Mul", narrow, strength))
        else:
            down, up = (left, right) if product.inputs_first else (right, left)
            width = weight.shape[0 if product.inputs_first else 1]
            narrow = self.op("MatMul", self.op("Reshape", x, self._by_row(width)), down)
            update = self.op("MatMul", self.op("Mul", narrow, strength), self._flipped(up))
        return self.op("Reshape", update, self.op("Shape", node.output[0]))

    def _convolve(self, node: onnx.NodeProto, weight: Weight, down: str) -> str:
        """Returns [batch, rank, pixels], using only convolutions with constant kernels.

        TensorRT needs a kernel's shape when it builds, and no kernel can differ from row to row.
        """
        x, (_, channels, *kernel), given = node.input[0], weight.shape, attributes_of(node)
        taps, is_strided = math.prod(kernel), math.prod(given.get("strides", ())) > 1
        flat = self.reshape(x, 0, 0, -1)
        if taps == 1 and not (is_strided or any(given.get("pads", ()))):
            return self.op("MatMul", self._flipped(down), flat)
        batch, sides = self.op("Shape", x, end=1), self.op("Shape", x, start=2)

        def picking(value: str, *channels: int) -> str:
            ones = self.constant(np.eye(taps).reshape(*channels, *kernel), np.float32)
            return self.op(
                "Conv", value, self.op("Cast", ones, to=ONNX_TYPES[weight.dtype]), **given
            )

        if is_strided:
            # Lays the pixels under each place of the kernel side by side. They are few here.
            patches = picking(self.reshape(x, -1, 1, sides), taps, 1)
            columns = self.reshape(patches, batch, channels * taps, -1)
            return self.op("MatMul", self._flipped(down), columns)
        # Narrows for each tap first, and then shifts the taps into place and adds them.
        by_tap = self.op("Transpose", self.reshape(down, 0, channels, taps, -1), perm=[0, 3, 2, 1])
        narrow = self.op("MatMul", self.reshape(by_tap, 0, -1, channels), flat)
        added = picking(self.reshape(narrow, -1, taps, sides), 1, taps)
        return self.reshape(added, batch, self._rank, -1)

    def _flipped(self, factor: str) -> str:
        return self.op("Transpose", factor, perm=[0, 2, 1])
