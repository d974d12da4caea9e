"""The index of a base whose weights are packed by AWQ, GPTQ, compressed-tensors or FP8.

Nothing can be merged into such weights. Their shapes are enough to check a runtime adapter.
"""

from collections.abc import Mapping
from pathlib import Path

from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex, TensorInfo, read_tensors
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.formats.tensors import Shape, StoredTensor

_METHODS = ("awq", "gptq", "compressed-tensors", "fp8")
_WORD_BITS = 32


def read_quantised_index(folder: Path) -> BaseIndex | None:
    """Returns None for a base that is not quantised in one of these ways."""
    path = folder / "config.json"
    config = read_json(path, "CorruptBase") if path.is_file() else {}
    settings = config.get("quantization_config")
    if not isinstance(settings, dict) or settings.get("quant_method") not in _METHODS:
        return None
    stored, tensors = read_tensors(folder), {}
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        if kind in ("qweight", "weight_packed"):
            shape = _unpacked_shape(module, stored, settings)
            tensors[f"{module}.weight"] = TensorInfo(shape=shape, dtype="F16")
        elif kind in ("weight", "bias"):
            is_float = tensor.dtype in ("F32", "F16", "BF16")
            tensors[name] = TensorInfo(
                shape=tensor.shape, dtype=tensor.dtype if is_float else "F16"
            )
    return BaseIndex(config=config, tensors=tensors, quantised=True)


def _unpacked_shape(
    module: str, stored: Mapping[str, StoredTensor], settings: Mapping[str, object]
) -> Shape:
    """Returns [out, in]."""
    if shape := stored.get(f"{module}.weight_shape"):
        return tuple(map(int, shape.stored_rows(0, shape.shape[0]).ravel()))
    packed, bits = stored.get(f"{module}.qweight"), settings.get("bits", 4)
    if packed is None or len(packed.shape) != 2 or bits not in (2, 3, 4, 8):
        raise Refusal(
            "UnsupportedBase",
            f"The base's {module} is packed in a way that is not known. Use a base in AWQ, GPTQ, "
            "FP8 or compressed-tensors' integer formats.",
        )
    assert isinstance(bits, int)
    rows, columns = packed.shape
    # AWQ packs along the outputs, and GPTQ along the inputs.
    if settings["quant_method"] == "awq":
        return columns * _WORD_BITS // bits, rows
    return columns, rows * _WORD_BITS // bits
