"""Exports a base to ONNX, once, in a form into which any adapter can be patched without torch."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx_ir as ir
import torch

from triton_lora.api.recipe import EngineSettings, Fit
from triton_lora.builder.onnx.description import (
    ROUNDING_FILE,
    SKELETON_FILE,
    Description,
    Graph,
    Weight,
    aligned,
)
from triton_lora.builder.onnx.export_checks import ask_library, ask_torch, check_graph
from triton_lora.builder.onnx.loading import load_model
from triton_lora.builder.onnx.tracing import Served, trace
from triton_lora.builder.probes.rounding import add_rounding
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.tasks.text import SEPARATOR
from triton_lora.errors import Refusal, TritonLoraError
from triton_lora.identity.keys import export_settings
from triton_lora.identity.signature import TensorSpec
from triton_lora.lora.base.checkpoint import Checkpoint, open_checkpoint
from triton_lora.lora.merge import write_plain

_STORED_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def export_base(base_folder: Path, fit: Fit, engine: EngineSettings, out: Path) -> None:
    """Fills `out` with plain files. The description is written last."""
    base = open_checkpoint(base_folder)
    out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent) as scratch:
        plain = base if base.is_plain else write_plain(base, Path(scratch, "base"))
        _export(plain, fit, export_settings(engine), out)


def _export(base: Checkpoint, fit: Fit, engine: EngineSettings, out: Path) -> None:
    task = task_definition(fit.task)
    config = fit.config_of(base.config)
    # encode() is given single texts, and keeps a separator inside one in segment 0.
    with_pairs = fit.sentence is None if engine.text_pairs is None else engine.text_pairs
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)

    with _refusing(f"The base could not be loaded for {fit.task}"):
        loaded = load_model(base, fit, "fp32", with_pairs)
    if loaded.segments and loaded.segments.separator is not None:
        config[SEPARATOR] = loaded.segments.separator
    inputs = task.inputs(config, engine)
    with _refusing(f"The base could not be exported to ONNX for {fit.task}"):
        served = Served(loaded.model, task, inputs)
        traced, names = trace(served)
        stem = "base" if engine.precision == "fp32" else "reference"
        reference = _write_graph(traced, names, served.model, out, stem)
        known = [*ask_torch(served), *ask_library(served, loaded.tokenizer, with_pairs)]
        description = Description(
            fit=fit,
            precision=engine.precision,
            config=config,
            outputs=[_output_spec(value) for value in traced.graph.outputs],
            reference=reference,
            served=reference,
            placeholders=sorted(loaded.placeholders.intersection(names)),
            token_embedding=_token_embedding(served.model, names),
            libraries={
                name: version(name)
                for name in ("torch", "onnx", "onnxscript", task.model_class.partition(".")[0])
            },
        )
        # The check reads the weights from the file, which would be a second copy.
        del loaded
        _release(served)
        check_graph(reference, "fp32", known, out)
        add_rounding(traced, names, engine.precision)
        ir.save(traced, out / ROUNDING_FILE)
        if engine.precision != "fp32":
            # Converting the fp32 graph would lose the steps that a model keeps in fp32 on
            # purpose, such as RMS norms and rotary angles.
            served = Served(load_model(base, fit, engine.precision, with_pairs).model, task, inputs)
            half = _write_graph(*trace(served), served.model, out, "base")
            _release(served)
            check_graph(half, engine.precision, known[:1], out)
            description = description.replace(served=half)
    _write_skeleton(description.served, out)
    description.write(out)


def _release(served: Served) -> None:
    """Frees the weights, to which torch's tracer keeps references."""
    for parameter in served.parameters():
        parameter.data = torch.empty(0)


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    """Turns the libraries' errors into a refusal. They raise any type for an unusable model."""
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


def _write_graph(traced: ir.Model, names: Sequence[str], model: Any, out: Path, stem: str) -> Graph:
    state = model.state_dict()
    weights = {}
    with open(out / f"{stem}.data", "wb") as file:
        for name in names:
            tensor = state[name].contiguous()
            offset = file.seek(aligned(file.tell()))
            file.write(tensor.reshape(-1).view(torch.uint8).numpy())
            dtype = _STORED_TYPES[tensor.dtype]
            weights[name] = Weight(dtype=dtype, shape=tuple(tensor.shape), offset=offset)
    ir.save(traced, out / f"{stem}.onnx")
    return Graph(file=f"{stem}.onnx", data=f"{stem}.data", weights=weights)


def _write_skeleton(graph: Graph, out: Path) -> None:
    model = onnx.load(out / graph.file)
    del model.graph.input[-len(graph.weights) :]
    onnx.save(model, out / SKELETON_FILE)


def _output_spec(value: ir.Value) -> TensorSpec:
    dims = [dim if isinstance(dim, int) else -1 for dim in value.shape or ()]
    return TensorSpec(name=str(value.name), datatype="FP32", dims=dims[1:])


def _token_embedding(model: Any, names: Sequence[str]) -> str | None:
    if getattr(model, "main_input_name", None) != "input_ids":
        return None
    table = model.get_input_embeddings().weight
    return next((n for n, each in model.named_parameters() if each is table and n in names), None)
