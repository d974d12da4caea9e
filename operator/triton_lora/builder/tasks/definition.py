"""What a task has to say about itself, so that it can be detected, exported and probed."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from triton_lora.api.model import Json
from triton_lora.api.recipe import EngineSettings
from triton_lora.errors import Refusal
from triton_lora.identity.signature import TensorSpec

NUMPY_TYPES = {"FP16": np.float16, "FP32": np.float32, "INT64": np.int64}

Shape = tuple[int, ...]
Fill = Callable[["np.random.Generator", Shape], NDArray[Any]]
IN_BLOCKS = r"(layers?|blocks|h)\.[0-9]+\."
"""Finds the weights of a transformer's numbered blocks."""
# The pieces of a checkpoint that only some tasks run.
Part = Literal[
    "classifier", "language-model head", "pooler", "question-answering head", "text projection"
]
# Which model types each of transformers' auto classes loads, so that a base can be judged without
# that library. tests/builder/generate_model_types.py writes it.
TABLE = Path(__file__).with_name("model_types.json")
ENCODER_DECODERS = "is_encoder_decoder"


@dataclass(frozen=True)
class Axis:
    """A dimension whose size varies from request to request."""

    name: str
    smallest: int
    typical: int
    """The size that TensorRT tunes its kernels for."""
    largest: int
    probed: tuple[int, int]
    """The two sizes that probes use. Their cost grows with these."""
    traced: int
    """The size of the example that is exported. It must take the model's most general path."""
    limit: int | None = None
    """Beyond this no backend may answer. TensorRT stops at `largest` already."""

    def within_range(self) -> "Axis":
        """Moves the tuned and the probed sizes into what the engine takes."""
        first, second = (min(max(size, self.smallest), self.largest) for size in self.probed)
        if first == second:
            second = min(first + 2, self.largest) if first < self.largest else self.smallest
        typical = min(max(self.typical, self.smallest), self.largest)
        return replace(self, typical=typical, probed=(first, second))


def require_ordered(what: str, *sizes: int | None) -> None:
    given = [size for size in sizes if size is not None]
    if given != sorted(given):
        raise Refusal(
            "InvalidRange",
            f"min{what}, opt{what} and max{what} must be in that order, and with the defaults "
            f"they give {', '.join(map(str, given))}. Correct them.",
        )


def standard_normal(random: "np.random.Generator", shape: Shape) -> NDArray[Any]:
    return random.standard_normal(shape)


@dataclass(frozen=True)
class Input:
    name: str
    datatype: Literal["FP16", "FP32", "INT64"]
    dims: tuple[int | Axis, ...]
    """Without the batch dimension, which every input has."""
    fill: Fill = standard_normal
    """Makes plausible values of a given shape."""
    choices: int | None = None
    """Set where the values are numbers of things, counted from 0."""
    is_shared: bool = False
    """Whether it has one row for the whole batch."""

    def shape(self, batch: int, size_of: Callable[[Axis], int]) -> Shape:
        sizes = (size_of(dim) if isinstance(dim, Axis) else dim for dim in self.dims)
        return (1 if self.is_shared else batch, *sizes)

    def spec(self, with_batch: bool = False) -> TensorSpec:
        """`with_batch` is for a model that Triton does not batch."""
        dims = self.shape(-1, lambda axis: -1)[0 if with_batch else 1 :]
        return TensorSpec(name=self.name, datatype=self.datatype, dims=list(dims))


def sample_inputs(
    inputs: Sequence[Input],
    batch: int,
    size_of: Callable[[Axis], int],
    random: "np.random.Generator",
) -> dict[str, NDArray[Any]]:
    return {
        each.name: each.fill(random, each.shape(batch, size_of)).astype(NUMPY_TYPES[each.datatype])
        for each in inputs
    }


@dataclass(frozen=True)
class TaskDefinition:
    model_class: str
    """The class that loads the base, as `library.Name`."""
    accepts: Callable[[Json], bool]
    """Whether a base with this config can do the task."""
    needs: str
    """What `accepts` looks for, in words that complete "the task needs ..."."""
    inputs: Callable[[Json, EngineSettings], Sequence[Input]]
    """The inputs for a base's config. Refuses settings that the model cannot meet."""
    forward: Callable[..., Mapping[str, Any]]
    """Takes the torch model and the inputs by name, and returns the outputs by name."""
    architectures: tuple[str, ...] = ()
    """Endings of the class names of bases made for this task. With none, modules.json decides."""
    peft_task_types: tuple[str, ...] = ()
    """The `task_type`s of the PEFT adapters that fit."""
    parts: tuple[Part, ...] = ()
    """The optional parts that the graph runs. An update to any other part would be lost."""
    head: Part | None = None
    """The part that a base may lack, in which case the adapter has to bring it."""
    usual_modules: str = "(?i)att(n|ention)"
    """Finds the layers that trainers adapt by default, in the names of the weights."""
    mixes_adapters: bool = True
    """Whether each row of a batch has its own factors. Those of most generators are too large."""


def architectures_of(config: Json) -> list[str]:
    """Returns the classes that a base was saved from, as transformers or diffusers records them."""
    names = config.get("architectures")
    names = names if names and isinstance(names, list) else [config.get("_class_name", "")]
    return [str(name) for name in names]


def loads_as(model_class: str, config: Json) -> bool:
    """Returns whether an auto class loads the config. For any other class, its task decides."""
    types = _table().get(model_class)
    return types is None or config.get("model_type") in types


def is_encoder_decoder(config: Json) -> bool:
    """Reads the flag, which a config.json leaves out where it is its model type's default."""
    default = config.get("model_type") in _table()[ENCODER_DECODERS]
    return bool(config.get("is_encoder_decoder", default))


@cache
def _table() -> dict[str, list[str]]:
    return {name: types.split() for name, types in json.loads(TABLE.read_bytes()).items()}
