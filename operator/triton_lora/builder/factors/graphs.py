"""Reads and cuts an export's graph, whose weights are inputs."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.helper import get_attribute_value, make_node

# These read only a tensor's shape.
_SHAPE_OPS = ("Shape", "Size")


class Nodes:
    """Collects new nodes, in the order in which they run."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._numbers = count()

    def op(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"lora:{kind}{next(self._numbers)}"
        self.nodes.append(make_node(kind, inputs, [output], **attributes))
        return output

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.asarray(values, dtype)))

    def reshape(self, value: str, *sizes: int | str) -> str:
        """A size is a number, or the name of a list of numbers. 0 keeps the axis as it is."""
        parts = [each if isinstance(each, str) else self.constant([each]) for each in sizes]
        return self.op("Reshape", value, self.op("Concat", *parts, axis=0))

    def first_row(self, value: str) -> str:
        return self.op("Slice", value, self.constant([0]), self.constant([1]))

    def put_into(self, graph: onnx.GraphProto) -> None:
        kept = [onnx.NodeProto.FromString(node.SerializeToString()) for node in self.nodes]
        del graph.node[:]
        graph.node.extend(kept)


class Product(NamedTuple):
    """A node that multiplies its first input by a weight."""

    node: onnx.NodeProto
    weight: str
    inputs_first: bool
    """Whether the weight is stored as [in, out], as GPT-2's are."""


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: get_attribute_value(each) for each in node.attribute}


def find_products(graph: onnx.GraphProto, weights: Iterable[str]) -> dict[str, list[Product]]:
    """Returns the uses of each weight that only linear or convolution layers use."""
    readers = defaultdict(list)
    for node in graph.node:
        for index, name in enumerate(node.input):
            if node.op_type not in _SHAPE_OPS and (node.op_type, index) != ("CastLike", 1):
                readers[name].append((node, index))

    def uses(weight: str, value: str, is_flipped: bool) -> list[Product | None]:
        found: list[Product | None] = []
        for node, index in readers[value]:
            kind, given = node.op_type, attributes_of(node)
            if kind == "Cast" or (kind == "Transpose" and given.get("perm", [1, 0]) == [1, 0]):
                found += uses(weight, node.output[0], is_flipped != (kind == "Transpose"))
                continue
            is_plain = (given.get("group", 1), given.get("alpha", 1), given.get("transA", 0))
            fits = kind in ("MatMul", "Gemm", "Conv") and index == 1 and is_plain == (1, 1, 0)
            inputs_first = kind != "Conv" and is_flipped == bool(given.get("transB"))
            found.append(Product(node, weight, inputs_first) if fits else None)
        return found

    every = {weight: uses(weight, weight, False) for weight in weights}
    return {name: [*filter(None, found)] for name, found in every.items() if found and all(found)}


def computed_from(graph: onnx.GraphProto, names: Iterable[str], by_shape: bool = True) -> set[str]:
    """Returns these values, and all that depend on them. `by_shape` counts their shapes too."""
    reached = set(names)
    for node in graph.node:
        if not reached.isdisjoint(node.input) and (by_shape or node.op_type not in _SHAPE_OPS):
            reached.update(node.output)
    return reached


class Cut(NamedTuple):
    """Where a graph is cut into the trunk, which the engine runs, and the head."""

    hidden: list[str]
    """The values that pass from the trunk to the head, in the order of their first use."""
    outputs: list[str]
    """The graph's outputs that the head computes."""
    trunk: set[str]
    head: set[str]
    """The values that each side uses."""


def cut_before(graph: onnx.GraphProto, head: Iterable[str], weights: Collection[str]) -> Cut:
    """Cuts off all that depends on the weights `head`."""
    after, learned = computed_from(graph, head), computed_from(graph, weights)
    requested = computed_from(graph, (e.name for e in graph.input if e.name not in weights))
    read = (name for node in graph.node if node.output[0] in after for name in node.input)
    hidden = list(
        dict.fromkeys(e for e in read if e in learned and e in requested and e not in after)
    )
    outputs = [each.name for each in graph.output if each.name in after]
    others = [each.name for each in graph.output if each.name not in after]
    return Cut(hidden, outputs, _needed(graph, others + hidden), _needed(graph, outputs, hidden))


def _needed(graph: onnx.GraphProto, wanted: Iterable[str], given: Sequence[str] = ()) -> set[str]:
    needed = set(wanted)
    for node in reversed(graph.node):
        if needed.intersection(node.output).difference(given):
            needed.update(node.input)
    return needed


def keep_only(graph: onnx.GraphProto, needed: set[str]) -> None:
    """Drops the nodes and constants that give none of these values."""
    kept = Nodes()
    kept.nodes = [node for node in graph.node if not needed.isdisjoint(node.output)]
    kept.put_into(graph)
    for values in (graph.initializer, graph.value_info):
        for index in reversed(range(len(values))):
            if values[index].name not in needed:
                del values[index]


def set_values(values: Any, wanted: Iterable[onnx.ValueInfoProto]) -> None:
    """Replaces a graph's inputs or outputs."""
    copies = [onnx.ValueInfoProto.FromString(each.SerializeToString()) for each in wanted]
    del values[:]
    values.extend(copies)


def with_updates(model: onnx.ModelProto, weights: Iterable[str], scale: str | None) -> bytes:
    """Returns the graph with the inputs `<weight>:left` and `<weight>:right` for these weights.

    It adds their product to the weight, times the first row of the input `scale`. That merges an
    adapter without the engine's code, and without a copy of the weights.
    """
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph, new, waiting = model.graph, Nodes(), set(weights)
    merged: dict[str, str] = {}
    inputs = [f"{name}:{side}" for name in sorted(waiting) for side in ("left", "right")]
    for name in [*inputs, *filter(None, [scale])]:
        graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    for node in graph.node:
        for name in sorted(waiting.intersection(node.input) - merged.keys()):
            left = new.op("Mul", f"{name}:left", new.first_row(scale)) if scale else f"{name}:left"
            delta = new.op(
                "Reshape", new.op("MatMul", left, f"{name}:right"), new.op("Shape", name)
            )
            merged[name] = new.op("Add", name, delta)
        node.input[:] = [merged.get(name, name) for name in node.input]
        new.nodes.append(node)
    new.put_into(graph)
    return bytes(model.SerializeToString())
