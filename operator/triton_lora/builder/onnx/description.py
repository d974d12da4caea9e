"""What an export's folder holds. It is all that a build knows of the base's graph."""

import math
from pathlib import Path

from pydantic import ValidationError

from triton_lora.api.model import Json, Model
from triton_lora.api.recipe import Fit, Precision
from triton_lora.errors import Refusal
from triton_lora.identity.signature import TensorSpec
from triton_lora.lora.formats.dtypes import STORAGE
from triton_lora.lora.formats.tensors import Shape, StoredTensor

FORMAT = 1
DESCRIPTION_FILE = "export.json"
# What a build calls the whole model.
MODEL_FILE = "model.onnx"
# The reference graph, made to round as half precision does.
ROUNDING_FILE = "rounding.onnx"
# The served graph without its weight inputs, which a build completes.
SKELETON_FILE = "skeleton.onnx"
# What a GPU keeps of a number. For fp32, TensorRT multiplies in TF32.
SIGNIFICANT_BITS = {"fp32": 11, "fp16": 11, "bf16": 8}


class Weight(Model):
    dtype: str
    """As safetensors names it."""
    shape: Shape
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * STORAGE[self.dtype].itemsize


class Graph(Model):
    """An ONNX file that takes its weights as inputs, and the file with the base's values."""

    file: str
    data: str
    weights: dict[str, Weight]
    """By their names in the torch model."""

    def stored(self, folder: Path) -> dict[str, StoredTensor]:
        path = folder / self.data
        return {
            name: StoredTensor(name, path, weight.offset, weight.dtype, weight.shape)
            for name, weight in self.weights.items()
        }


class Description(Model):
    format: int = FORMAT
    fit: Fit
    precision: Precision
    config: Json
    """The base's config.json, with the changes that `fit` asks for."""
    outputs: list[TensorSpec]
    reference: Graph
    """In fp32. Merges start from these weights, and probes get their answers from this graph."""
    served: Graph
    """At `precision`. For fp32 it is the reference."""
    placeholders: list[str]
    """Weights that the base lacks, such as a new head. An adapter must replace them all."""
    token_embedding: str | None = None
    """The weight in which `input_ids` are looked up."""
    libraries: dict[str, str]

    def write(self, folder: Path) -> None:
        (folder / DESCRIPTION_FILE).write_text(self.model_dump_json(by_alias=True))


def read_description(folder: Path) -> Description:
    try:
        description = Description.model_validate_json((folder / DESCRIPTION_FILE).read_bytes())
    except (FileNotFoundError, ValidationError) as error:
        raise _unusable(f"has no readable {DESCRIPTION_FILE}") from error
    if description.format != FORMAT:
        raise _unusable(f"is in format {description.format}, and this release reads {FORMAT}")
    for graph in (description.reference, description.served):
        for name in (graph.file, graph.data, ROUNDING_FILE, SKELETON_FILE):
            if not (folder / name).is_file():
                raise _unusable(f"lacks {name}")
        size = max(weight.offset + weight.nbytes for weight in graph.weights.values())
        if (folder / graph.data).stat().st_size < size:
            raise _unusable(f"has a truncated {graph.data}")
    return description


def _unusable(finding: str) -> Refusal:
    return Refusal(
        "UnusableExport", f"The base's export {finding}. Delete it, so that it is made again."
    )


def aligned(offset: int) -> int:
    """Returns the next offset at which a weight can be mapped for vector instructions."""
    return -(-offset // 64) * 64
