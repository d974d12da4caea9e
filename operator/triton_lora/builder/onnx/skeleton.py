"""Completes a skeleton, an ONNX model whose weights are used but nowhere defined.

Protobuf merges messages that follow each other, so the definitions are simply appended. They are
encoded here because importing onnx costs as much as merging a typical adapter.
"""

from collections.abc import Mapping

from triton_lora.lora.formats.tensors import StoredTensor

# Field numbers and enum values of onnx.proto, which can never change.
_MODEL_GRAPH = 7
_GRAPH_INITIALIZER = 5
_DIMS, _DATA_TYPE, _NAME, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 13, 14
_KEY, _VALUE = 1, 2
_TYPES = {"F32": 1, "F16": 10, "BF16": 16}
_EXTERNAL = 1


def with_weights(skeleton: bytes, weights: Mapping[str, StoredTensor]) -> bytes:
    """Returns the whole model, with each weight pointing into a data file beside it."""
    tensors = (_field(_GRAPH_INITIALIZER, _tensor(name, each)) for name, each in weights.items())
    return skeleton + _field(_MODEL_GRAPH, b"".join(tensors))


def _tensor(name: str, stored: StoredTensor) -> bytes:
    place = {"location": stored.path.name, "offset": stored.offset, "length": stored.nbytes}
    entries = (_field(_KEY, k.encode()) + _field(_VALUE, str(v).encode()) for k, v in place.items())
    return b"".join(
        [
            *(_field(_DIMS, size) for size in stored.shape),
            _field(_DATA_TYPE, _TYPES[stored.dtype]),
            _field(_NAME, name.encode()),
            *(_field(_EXTERNAL_DATA, entry) for entry in entries),
            _field(_DATA_LOCATION, _EXTERNAL),
        ]
    )


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
