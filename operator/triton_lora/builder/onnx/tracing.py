"""Turns a torch model into an ONNX graph that takes its weights as inputs.

ONNX's optimiser transposes, folds and deduplicates any weight whose values it can see, and an
adapter could not be patched into the result. As inputs, the weights keep their names and layouts.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import torch

from triton_lora.builder.tasks.definition import Axis, Input, TaskDefinition, sample_inputs

# The first with LayerNormalization and all that torch emits natively. TensorRT 10 reads it.
OPSET = 18
# Not 1, which the tracer would take for a constant.
_TRACED_BATCH = 2
_PREFIX = "model."


class Served(torch.nn.Module):  # type: ignore[misc]
    """A model behind its task's inputs and outputs, whose floats are FP32 at any precision."""

    def __init__(self, model: Any, task: TaskDefinition, inputs: Sequence[Input]) -> None:
        super().__init__()
        self.model = model
        self.task = task
        self.inputs = inputs
        self.eval()

    def forward(self, *tensors: Any) -> dict[str, Any]:
        named = {each.name: tensor for each, tensor in zip(self.inputs, tensors, strict=True)}
        outputs = self.task.forward(self.model, **named)
        return {name: tensor.float() for name, tensor in outputs.items()}


def trace(served: Served) -> tuple[ir.Model, list[str]]:
    """Returns the graph, and the names of the weights that it takes after the real inputs."""
    example = sample_inputs(
        served.inputs, _TRACED_BATCH, lambda axis: axis.traced, np.random.default_rng(0)
    )
    varying = tuple(
        dict.fromkeys(_varying_axes(each), torch.export.Dim.DYNAMIC) for each in served.inputs
    )
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.export.export(
            served,
            tuple(map(torch.from_numpy, example.values())),
            dynamic_shapes=(varying,),
            strict=False,
        )
        model: ir.Model = torch.onnx.export(
            program,
            input_names=list(example),
            output_names=program.call_spec.out_spec.context,  # the keys of the returned dict
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        ).model

    graph = model.graph
    state = served.model.state_dict()
    for name, value in list(graph.initializers.items()):
        tensor = state.get(name.removeprefix(_PREFIX))
        if tensor is not None and tensor.is_floating_point():
            del graph.initializers[name]
            value.const_value = None
            graph.inputs.append(value)
    onnxscript.optimizer.optimize(model)
    _shield_cubic_resizes(graph)

    weights = []
    for value in list(graph.inputs[len(example) :]):
        if value.uses():
            weights.append(str(value.name).removeprefix(_PREFIX))
            value.name = weights[-1]
        else:
            graph.inputs.remove(value)
    _name_axes(graph, served.inputs)
    for node in ir.traversal.RecursiveGraphIterator(graph):
        node.metadata_props.clear()  # stack traces, which are most of the file
    graph.metadata_props.clear()
    return model, weights


def _shield_cubic_resizes(graph: ir.Graph) -> None:
    """onnxruntime moves a Transpose past a Resize, into a layout that its cubic mode refuses.

    Flattening the input and shaping it again stops that.
    """
    for node in list(graph):
        if node.op_type == "Resize" and node.attributes.get_string("mode") == "cubic":
            shape = ir.node("Shape", node.inputs[:1])
            flat = ir.node("Flatten", node.inputs[:1])
            same = ir.node("Reshape", [*flat.outputs, *shape.outputs])
            graph.insert_before(node, [shape, flat, same])
            node.replace_input_with(0, same.outputs[0])


def _varying_axes(each: Input) -> dict[int, str]:
    dims = enumerate(each.dims, start=1)
    return {0: "batch"} | {index: dim.name for index, dim in dims if isinstance(dim, Axis)}


def _name_axes(graph: ir.Graph, inputs: Sequence[Input]) -> None:
    """Gives equal axes equal names, from which TensorRT learns that they are equal."""
    for value, each in zip(graph.inputs, inputs, strict=False):
        names = (dim.name if isinstance(dim, Axis) else dim for dim in each.dims)
        value.shape = ir.Shape(["batch", *names])
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # these use the tracer's symbols; runtimes infer their own
    for value in graph.outputs:
        dims = list(value.shape or ())
        value.shape = ir.Shape(
            ["batch", *(dim if isinstance(dim, int) else None for dim in dims[1:])]
        )
