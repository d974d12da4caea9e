"""What a task has to say about itself, so that it can be detected, exported and probed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from triton_lora.api.model import Json
from triton_lora.api.recipe import EngineSettings

Shape = tuple[int, ...]
Fill = Callable[["np.random.Generator", Shape], NDArray[Any]]
# The pieces of a checkpoint that only some tasks run.
Part = Literal[
    "classifier", "language-model head", "pooler", "question-answering head", "text projection"
]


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


def standard_normal(random: "np.random.Generator", shape: Shape) -> NDArray[Any]:
    return random.standard_normal(shape)


@dataclass(frozen=True)
class Input:
    name: str
    datatype: Literal["FP32", "INT64"]
    dims: tuple[int | Axis, ...]
    """Without the batch dimension, which every input has."""
    fill: Fill = standard_normal
    """Makes plausible values of a given shape."""

    def shape(self, batch: int, size_of: Callable[[Axis], int]) -> Shape:
        return (batch, *(size_of(dim) if isinstance(dim, Axis) else dim for dim in self.dims))


def sample_inputs(
    inputs: Sequence[Input],
    batch: int,
    size_of: Callable[[Axis], int],
    random: "np.random.Generator",
) -> dict[str, NDArray[Any]]:
    dtypes = {"FP32": np.float32, "INT64": np.int64}
    return {
        each.name: each.fill(random, each.shape(batch, size_of)).astype(dtypes[each.datatype])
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
    """Endings of the class names of bases made for this task. With none, it is never detected."""
    peft_task_types: tuple[str, ...] = ()
    """The `task_type`s of the PEFT adapters that fit."""
    parts: tuple[Part, ...] = ()
    """The optional parts that the graph runs. An update to any other part would be lost."""
    head: Part | None = None
    """The part that a base may lack, in which case the adapter has to bring it."""


def architectures_of(config: Json) -> list[str]:
    """The classes that a base was saved from, as transformers or diffusers records them."""
    names = config.get("architectures")
    names = names if names and isinstance(names, list) else [config.get("_class_name", "")]
    return [str(name) for name in names]
