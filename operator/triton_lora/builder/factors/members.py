"""Writes a runtime adapter's two small ONNX models. onnxruntime serves them on every backend."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto
from onnx.helper import make_tensor_value_info, np_dtype_to_tensor_dtype

from triton_lora.builder.factors.graphs import Nodes, keep_only, set_values
from triton_lora.builder.factors.layout import Layout, hidden_name
from triton_lora.builder.factors.limits import FACTORS, SCALE, needs_merging
from triton_lora.builder.onnx.description import Description, aligned
from triton_lora.builder.onnx.patch import write_model
from triton_lora.builder.tasks.definition import NUMPY_TYPES, Input
from triton_lora.identity.signature import Signature, TensorSpec
from triton_lora.lora.formats.dtypes import Floats, encode
from triton_lora.lora.formats.tensors import StoredTensor

_DATA_FILE = "model.data"
# As the export's, which onnxruntime has read since Triton 24.08.
_OPSET, _IR_VERSION = 18, 10


def write_factors(
    factors: Mapping[str, tuple[Floats, Floats]],
    layout: Layout,
    tensors: Sequence[Input],
    out: Path,
) -> tuple[list[Path], Signature, int]:
    """Returns the model's files, its signature and the size of its factors."""
    values = _packed(factors, layout)
    # It reads only the number of rows, so it takes the smallest input.
    sent = min(tensors, key=lambda each: np.prod(each.shape(1, lambda axis: axis.typical)))
    new = Nodes()
    rows = new.op("Shape", sent.name, end=1)
    # An output that depends on no input would be kept in host memory, and not on the GPU.
    copies = rows if layout.mixes else new.op("Min", rows, new.constant([1]))
    new.op(
        "Expand", "values", new.op("Concat", copies, new.constant([1, 1]), axis=0), output=FACTORS
    )
    first = -1 if layout.mixes else 1
    datatype = layout.input.datatype
    outputs = [TensorSpec(name=FACTORS, datatype=datatype, dims=[first, *values.shape[1:]])]
    if SCALE not in tensors:
        shape = new.op("Concat", rows, new.constant([1]), axis=0)
        new.op("Expand", new.constant(1, np.float32), shape, output=SCALE.name)
        outputs.append(SCALE.spec(with_batch=True))
    signature = Signature(inputs=[sent.spec(with_batch=True)], outputs=outputs, max_batch_size=0)
    model = onnx.helper.make_model(
        onnx.helper.make_graph(new.nodes, "factors", [], []),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    return _write(model, signature, {"values": values}, out), signature, values.nbytes


def _packed(factors: Mapping[str, tuple[Floats, Floats]], layout: Layout) -> NDArray[Any]:
    rank = layout.padded(max((len(right) for _, right in factors.values()), default=1))
    shape = layout.input.shape(1, lambda axis: rank)
    values, start = np.zeros(shape, NUMPY_TYPES[layout.input.datatype]), 0
    for name, (rows, columns) in layout.layers.items():
        if name in factors:
            left, right = factors[name][0], factors[name][1].T
            # Factors of equal size leave both as far from fp16's limits as they can be.
            sizes = [np.abs(each).max(axis=0) for each in (left, right)]
            is_used = (sizes[0] > 0) & (sizes[1] > 0)
            with np.errstate(all="ignore"):
                shift = np.where(is_used, np.exp2(np.round(np.log2(sizes[1] / sizes[0]) / 2)), 1)
                both = np.concatenate([left * shift, right / shift]) * is_used
            encoded = encode(both, "F16" if layout.is_half else "F32", name)
            values[0, start : start + rows + columns, : both.shape[1]] = encoded
        start += rows + columns
    return values


def write_head(
    export: Path,
    description: Description,
    layout: Layout,
    weights: Mapping[str, Floats],
    tensors: Sequence[Input],
    out: Path,
) -> tuple[list[Path], Signature]:
    """Writes the end of the reference graph, in fp32, with the adapter's own weights."""
    model, cut = onnx.load(export / description.reference.file), layout.cut
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    types = {e.name: e.type.tensor_type for e in (*inferred.value_info, *inferred.output)}
    inputs = [each.spec(with_batch=True) for each in tensors if each.name in cut.head]
    keep_only(model.graph, cut.head.difference(cut.hidden))
    del model.graph.value_info[:]
    for number, value in enumerate(cut.hidden):
        if value not in types or types[value].elem_type != TensorProto.FLOAT:
            raise needs_merging("This model's head cannot be run apart from the rest of it")
        dims = [-1] * len(types[value].shape.dim)
        inputs.append(TensorSpec(name=hidden_name(number), datatype="FP32", dims=dims))
        model.graph.node.insert(0, onnx.helper.make_node("Identity", [inputs[-1].name], [value]))
    outputs = [e.replace(dims=[-1, *e.dims]) for e in description.outputs if e.name in cut.outputs]
    signature = Signature(inputs=inputs, outputs=outputs, max_batch_size=0)
    return _write(model, signature, weights, out), signature


def _write(
    model: onnx.ModelProto, signature: Signature, weights: Mapping[str, NDArray[Any]], out: Path
) -> list[Path]:
    def declared(spec: TensorSpec) -> onnx.ValueInfoProto:
        kind = np_dtype_to_tensor_dtype(np.dtype(NUMPY_TYPES[spec.datatype]))
        return make_tensor_value_info(spec.name, kind, [d if d > 0 else None for d in spec.dims])

    set_values(model.graph.input, map(declared, signature.inputs))
    set_values(model.graph.output, map(declared, signature.outputs))
    out.mkdir()
    stored = {}
    with (out / _DATA_FILE).open("wb") as file:
        for name, values in weights.items():
            dtype, offset = f"F{8 * values.itemsize}", file.seek(aligned(file.tell()))
            stored[name] = StoredTensor(name, out / _DATA_FILE, offset, dtype, values.shape)
            file.write(np.ascontiguousarray(values).data)
    return list(write_model(model, stored, out).values())
