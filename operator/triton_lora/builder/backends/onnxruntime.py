"""Triton's onnxruntime backend reads the merged ONNX model as it is."""

from collections.abc import Sequence
from pathlib import Path

from triton_lora.api.recipe import EngineSettings
from triton_lora.builder.backends import Packaged
from triton_lora.builder.tasks.definition import Input


def package(
    onnx: dict[str, Path],
    inputs: Sequence[Input],
    engine: EngineSettings,
    out: Path,
    timings: bytes = b"",
) -> Packaged:
    return Packaged(files=onnx, toolchain={})
