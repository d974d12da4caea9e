"""Runs an export's graph on the CPU, with whichever weights it is given."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from triton_lora.lora.formats.dtypes import STORAGE
from triton_lora.lora.formats.tensors import StoredTensor
from triton_lora.verification.probes import Tensors


class Evaluator:
    """The weights are inputs, so a session opens at once and serves base and adapter alike."""

    def __init__(self, graph: Path | bytes, optimise: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # The thread count follows the node's cores, and spinning would burn a pod's CPU quota.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # In the file's order and with no planned buffer, a rounded weight lives only while used.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def run(self, inputs: Tensors, weights: Tensors) -> dict[str, NDArray[Any]]:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, {**inputs, **weights}), strict=True))


def mapped(tensors: Mapping[str, StoredTensor]) -> dict[str, NDArray[Any]]:
    """Maps the tensors' files into memory, which the kernel can drop again when it is short."""
    files = {path: np.memmap(path, mode="r") for path in {each.path for each in tensors.values()}}
    return {
        name: np.ndarray(each.shape, STORAGE[each.dtype], files[each.path], each.offset)
        for name, each in tensors.items()
    }
