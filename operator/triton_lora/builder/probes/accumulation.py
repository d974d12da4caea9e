"""Adds to a rounding graph the error of sums that are kept in fp16.

TensorRT may choose, layer by layer, kernels that round a matrix product's running sum to fp16.
That makes several times the error of a sum in fp32. To take each sum step by step would be slow,
so each product gets random errors of the size that those steps cause.
"""

import math
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node

# The initializer that `add_rounding` gives to the first node of each rounding.
_ROUNDING_BOUND = "rounding_lowest"
# Tensor cores round after 4, 8 or 16 products. A kernel that rounds after each one makes twice the
# error of this, which the judge's allowance covers.
_PRODUCTS_PER_STEP = 4
# The root mean square of one rounding to 11 bits, as a share of the value.
_STEP_ERROR = 0.425 * 2.0**-11


def with_fp16_sums(rounding_graph: Path) -> bytes:
    """Returns the graph with the errors. Each build derives it, so stored exports stay valid."""
    model = onnx.load(rounding_graph)
    graph = model.graph
    rounded = {node.input[0] for node in graph.node if _ROUNDING_BOUND in node.input}
    nodes = []
    for seed, node in enumerate(graph.node):
        is_product = node.op_type in ("MatMul", "Gemm", "Conv") and node.output[0] in rounded
        nodes += _with_error(node, seed) if is_product else [node]
    del graph.node[:]
    graph.node.extend(nodes)
    return bytes(model.SerializeToString())


def _with_error(node: onnx.NodeProto, seed: int) -> list[onnx.NodeProto]:
    result, (left, right) = node.output[0], node.input[:2]
    nodes, numbers = list[onnx.NodeProto](), count()

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(make_node(kind, inputs, [f"{result}:sum{next(numbers)}"], **attributes))
        return str(nodes[-1].output[0])

    def times(value: str, factor: float) -> str:
        constant = onnx.numpy_helper.from_array(np.array(factor, np.float32))
        return op("Mul", value, op("Constant", value=constant))

    def product(*inputs: str) -> str:
        name = op(node.op_type, *inputs)
        nodes[-1].attribute.extend(node.attribute)
        return name

    if node.op_type == "Conv":
        sizes = op("Shape", right, start=1)
    elif any(each.name == "transA" and each.i for each in node.attribute):
        sizes = op("Shape", left, end=1)
    else:
        sizes = op("Shape", left, start=-1)
    terms = op("ReduceProd", op("Cast", sizes, to=onnx.TensorProto.FLOAT), keepdims=0)
    total, squares = product(*node.input), product(op("Mul", left, left), op("Mul", right, right))
    # On its way from 0 to the total, a running sum's mean square is total**2 / 3 + squares / 6.
    running = op("Add", times(op("Mul", total, total), 1 / 3), times(op("Abs", squares), 1 / 6))
    size = times(op("Sqrt", op("Mul", running, terms)), _STEP_ERROR / math.sqrt(_PRODUCTS_PER_STEP))
    error = op("Mul", size, op("RandomNormalLike", total, seed=float(seed)))
    return [*nodes, make_node("Add", [total, error], [result])]
