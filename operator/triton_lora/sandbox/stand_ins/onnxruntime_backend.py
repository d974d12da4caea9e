"""STAND-IN for Triton's onnxruntime backend, which comes only in NVIDIA's container image.

Triton loads this file as a python-based backend, in the sandbox's own Python. The repository
manager, schedulers, ensembles and front ends around it are the real ones.
"""

from pathlib import Path
from typing import Any

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        model = Path(arguments["model_repository"], arguments["model_version"], "model.onnx")
        options = onnxruntime.SessionOptions()
        # Every loaded model is a process, and they share the machine with a whole cluster.
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"]
        )
        self._outputs = [output.name for output in self._session.get_outputs()]

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = [self._answer(request) for request in requests]
        # Triton counts a returned error as a success. Only a raised one counts as the real
        # backend's do, and it fails the whole batch.
        if all(each.has_error() for each in responses):
            raise triton.TritonModelException(responses[0].error().message())
        return responses

    def _answer(self, request: Any) -> Any:
        try:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            outputs = self._session.run(self._outputs, inputs)
        except Exception as error:  # one bad request must not fail the others in its batch
            return triton.InferenceResponse(error=triton.TritonError(str(error)))
        return triton.InferenceResponse(
            [triton.Tensor(name, value) for name, value in zip(self._outputs, outputs, strict=True)]
        )
