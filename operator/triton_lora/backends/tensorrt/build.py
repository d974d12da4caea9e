"""Builds a TensorRT engine, with calls that TensorRT 10, 11 and TensorRT-RTX all have.

The network is strongly typed: it computes in the types that the ONNX file names.
"""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from triton_lora.api.recipe import EngineSettings, Target
from triton_lora.backends.releases import release_of
from triton_lora.builder.interface import BuildInputs
from triton_lora.builder.onnx.build import GraphBuilder, Packaged
from triton_lora.builder.onnx.description import MODEL_FILE
from triton_lora.builder.tasks.definition import Input, Shape
from triton_lora.errors import Outage, Refusal

log = logging.getLogger(__name__)

PLAN_FILE = "model.plan"
RTX_VARIABLE = "TRITON_LORA_TENSORRT_RTX"
# NVIDIA's TensorRT images say their release here.
_RELEASE_VARIABLE = "NVIDIA_TENSORRT_VERSION"
# The builder logs these. To ask the engine would mean loading it, on a GPU that may be shared.
_MEMORY_LINE = re.compile(r"Total (Activation|Device Persistent) Memory: ([0-9]+)( bytes)?\s*$")
_TIMINGS_FORMAT = b"triton-lora timing cache 1"


class TensorRtBuilder(GraphBuilder):
    def require_toolchain(self, target: Target) -> None:
        """An engine from another TensorRT would take minutes to build, and then not load."""
        version, release = import_tensorrt()[1].__version__, os.environ.get(_RELEASE_VARIABLE, "")
        if target.tensorrt:
            if f"{version}.".startswith(f"{target.tensorrt}."):
                return
            problem = f"has TensorRT {version}, and {target.image} has {target.tensorrt}"
        else:
            ours, theirs = release_of(f"tensorrt:{release}"), release_of(target.image)
            if not (ours and theirs) or ours == theirs:
                return
            problem = f"has TensorRT {version} of release {ours}, and {target.image} is of {theirs}"
        raise Refusal(
            "TensorRtMismatch",
            f"The builder image {problem}. Build it on the server's release, or name another in "
            "the TritonPool's builders.",
        )

    def package(
        self, onnx: dict[str, Path], tensors: Sequence[Input], inputs: BuildInputs, out: Path
    ) -> Packaged:
        known = inputs.read_timings()
        packaged, timings = compile_engine(onnx, tensors, inputs.recipe.engine, out, known)
        if timings != known:
            inputs.write_timings(timings)
        return packaged


BUILDER = TensorRtBuilder()


def compile_engine(
    onnx: dict[str, Path],
    inputs: Sequence[Input],
    engine: EngineSettings,
    out: Path,
    timings: bytes,
) -> tuple[Packaged, bytes]:
    """Returns the engine, and the timing cache with what this build has added."""
    product, trt = import_tensorrt()
    errors: list[str] = []
    memory: dict[str, int] = {}
    logger = _recording_logger(trt, errors, memory)
    try:
        builder = trt.Builder(logger)
    except (TypeError, RuntimeError) as error:  # the bindings' ways to say that it returned null
        raise Outage(
            "NoGpu",
            f"TensorRT could not start: {errors[0] if errors else error}. "
            "It needs an NVIDIA GPU and a driver that is new enough for it.",
        ) from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    with TemporaryDirectory(dir=out) as folder:
        for name, path in onnx.items():
            _link(path, Path(folder, name))  # the parser looks for data beside the model
        if not parser.parse_from_file(str(Path(folder, MODEL_FILE))):
            # The logger's first line only says where the parser was.
            causes = [str(parser.get_error(index)) for index in range(parser.num_errors)]
            raise _failure("read the ONNX model", causes + errors)
        config = builder.create_builder_config()
        profile = builder.create_optimization_profile()
        for each in inputs:
            profile.set_shape(each.name, *shape_range(each, engine))
        config.add_optimization_profile(profile)
        before_cache = len(errors)
        cache = _use_timings(config, unseal(timings, trt.__version__))
        # A cache that was turned down is logged as an error, and is no cause of any failure.
        del errors[before_cache:]
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise _failure("build the engine", errors)
    (out / PLAN_FILE).write_bytes(plan)
    learnt = cache.serialize() if cache is not None else None
    activations = sum(memory.values()) if "Activation" in memory else None
    packaged = Packaged({PLAN_FILE: out / PLAN_FILE}, {product: trt.__version__}, activations)
    return packaged, seal(b"" if learnt is None else bytes(learnt), trt.__version__)


def _use_timings(config: Any, timings: bytes) -> Any:
    """Returns the cache that the build will add to. Keep it until the build has ended."""
    log.info("The timing cache has %d bytes", len(timings))
    for attempt in (timings, b""):
        cache = config.create_timing_cache(attempt)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None


def import_tensorrt() -> tuple[str, Any]:
    """Returns the product's name and its Python module."""
    try:
        if os.environ.get(RTX_VARIABLE) == "1":
            import_module("tensorrt_rtx_libs")  # loads the libraries that the bindings link to
            return "tensorrt-rtx", import_module("tensorrt_rtx_bindings")
        return "tensorrt", import_module("tensorrt")
    except ImportError as error:
        raise Refusal(
            "TensorRtMissing",
            f"TensorRT cannot be imported: {error}. Build in an image with the TensorRT version "
            "of your Triton, or use the onnxruntime backend.",
        ) from error


def _recording_logger(trt: Any, errors: list[str], memory: dict[str, int]) -> Any:
    """Returns a logger that fills both: a failed call tells only the logger why."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                log.info("TensorRT: %s", message)
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                errors.append(message)
            if figure := _MEMORY_LINE.search(message):
                memory[figure[1]] = max(memory.get(figure[1], 0), int(figure[2]))

    return Logger()


def shape_range(each: Input, engine: EngineSettings) -> tuple[Shape, Shape, Shape]:
    """Returns the engine's smallest shape, the one that it is tuned for, and the largest."""
    return (
        each.shape(1, lambda axis: axis.smallest),
        each.shape(engine.opt_batch_size or engine.max_batch_size, lambda axis: axis.typical),
        each.shape(engine.max_batch_size, lambda axis: axis.largest),
    )


def _failure(step: str, errors: Sequence[str]) -> Refusal:
    # Later errors follow from the first, and may blame the driver for a fault in the graph.
    first = errors[0].strip()[:600] if errors else "it gave no reason"
    return Refusal(
        "EngineBuildFailed",
        f"TensorRT could not {step}: {first}. If it ran out of memory, lower the engine's "
        "limits; otherwise try a newer TensorRT, or the onnxruntime backend.",
    )


def _link(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # another file system
        shutil.copyfile(source, target)


def seal(timings: bytes, version: str) -> bytes:
    """Returns the kernel timings as they are stored, with their version and checksum."""
    digest = hashlib.sha256(timings).hexdigest()
    return b"\n".join([_TIMINGS_FORMAT, version.encode(), digest.encode(), timings])


def unseal(stored: bytes, version: str) -> bytes:
    """Returns the timings, or nothing if they are stale or damaged: TensorRT would trust them."""
    timings = stored.split(b"\n", 3)[-1]
    return timings if seal(timings, version) == stored else b""
