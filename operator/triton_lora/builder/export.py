"""Exports a base to ONNX, once, in a form into which any adapter can be patched without torch."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from triton_lora.adapters.checkpoint import open_checkpoint
from triton_lora.api.recipe import EngineSettings, Fit
from triton_lora.artifacts.export_settings import export_settings
from triton_lora.artifacts.signature import TensorSpec
from triton_lora.builder.description import Description, Graph, Weight, aligned
from triton_lora.builder.evaluation import Evaluator, mapped
from triton_lora.builder.loading import load_model
from triton_lora.builder.rounding import add_rounding
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.definition import sample_inputs
from triton_lora.builder.tracing import Served, trace
from triton_lora.errors import Refusal, TritonLoraError

_STORED_TYPES = {torch.float32: "F32", torch.float16: "F16"}
_ROUNDING_FILE = "rounding.onnx"
# Two fp32 runtimes differ by about 1e-6 of the output, and a wrong graph by far more than this.
_TOLERANCE = 1e-3


def export_base(base_folder: Path, fit: Fit, engine: EngineSettings, out: Path) -> None:
    """Fills `out` with plain files. The description is written last."""
    engine = export_settings(engine)
    base = open_checkpoint(base_folder)
    task = task_definition(fit.task)
    config = base.config | fit.graph
    inputs = task.inputs(config, engine)
    out.mkdir(parents=True, exist_ok=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)

    with _refusing(f"The base could not be loaded for {fit.task}"):
        loaded = load_model(base, fit, "fp32")
    with _refusing(f"The base could not be exported to ONNX for {fit.task}"):
        served = Served(loaded.model, task, inputs)
        onnx, names = trace(served)
        stem = "base" if engine.precision == "fp32" else "reference"
        reference = _write_graph(onnx, names, served.model, out, stem)
        _check_against_torch(served, reference, out)
        add_rounding(onnx, names)
        ir.save(onnx, out / _ROUNDING_FILE)
        description = Description(
            fit=fit,
            precision=engine.precision,
            config=config,
            outputs=[_output_spec(value) for value in onnx.graph.outputs],
            reference=reference,
            served=reference,
            rounding_file=_ROUNDING_FILE,
            placeholders=sorted(loaded.placeholders.intersection(names)),
            token_embedding=_token_embedding(served.model, names),
            libraries={
                name: version(name)
                for name in ("torch", "onnxscript", task.model_class.partition(".")[0])
            },
        )
        if engine.precision != "fp32":
            del loaded, served
            # Converting the fp32 graph would lose the steps that a model keeps in fp32 on
            # purpose, such as RMS norms and rotary angles.
            served = Served(load_model(base, fit, engine.precision).model, task, inputs)
            half = _write_graph(*trace(served), served.model, out, "base")
            description = description.model_copy(update={"served": half})
    description.write(out)


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """The libraries raise errors of every type for a model that they cannot handle."""
    try:
        yield
    except (TritonLoraError, MemoryError, ImportError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise  # a full disk is no fault of the model's
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        summary = str(cause).strip().partition("\n")[0][:400]
        raise Refusal(
            "ExportFailed",
            f"{what}: {type(cause).__name__}: {summary} "
            "(check the task, and that the model needs no code of its own).",
        ) from error


def _write_graph(onnx: ir.Model, names: Sequence[str], model: Any, out: Path, stem: str) -> Graph:
    state = model.state_dict()
    weights = {}
    with open(out / f"{stem}.data", "wb") as file:
        for name in names:
            tensor = state[name].contiguous()
            offset = file.seek(aligned(file.tell()))
            file.write(tensor.numpy())
            dtype = _STORED_TYPES[tensor.dtype]
            weights[name] = Weight(dtype=dtype, shape=tuple(tensor.shape), offset=offset)
    ir.save(onnx, out / f"{stem}.onnx")
    return Graph(file=f"{stem}.onnx", data=f"{stem}.data", weights=weights)


def _check_against_torch(served: Served, graph: Graph, out: Path) -> None:
    """Probes come from this graph, so they cannot reveal a fault in it, such as a baked-in size."""
    inputs = sample_inputs(served.inputs, 3, lambda axis: axis.probed[0], np.random.default_rng(1))
    with torch.no_grad():
        expected: Mapping[str, Any] = served(*map(torch.from_numpy, inputs.values()))
    actual = Evaluator(out / graph.file).run(inputs, mapped(graph.stored(out)))
    for name, tensor in expected.items():
        wanted = tensor.numpy()
        if actual[name].shape != wanted.shape or not (
            np.linalg.norm(actual[name] - wanted) <= _TOLERANCE * np.linalg.norm(wanted)
        ):
            raise Refusal(
                "ExportFailed",
                f"The exported graph does not give the base's own {name}. Check that the base's "
                "weights are finite; if they are, this model cannot be served through ONNX.",
            )


def _output_spec(value: ir.Value) -> TensorSpec:
    dims = [dim if isinstance(dim, int) else -1 for dim in value.shape or ()]
    return TensorSpec(name=str(value.name), datatype="FP32", dims=dims[1:])


def _token_embedding(model: Any, names: Sequence[str]) -> str | None:
    if getattr(model, "main_input_name", None) != "input_ids":
        return None
    table = model.get_input_embeddings().weight
    return next((n for n, each in model.named_parameters() if each is table and n in names), None)
