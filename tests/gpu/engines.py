"""Runs a TensorRT engine on the GPU, with torch for its buffers."""

import numpy as np
import torch


def bind(trt, built):
    """Returns a function that puts inputs on the GPU. It returns the launch, and the outputs."""
    runtime = trt.Runtime(trt.Logger(trt.Logger.WARNING))
    engine = runtime.deserialize_cuda_engine(built.files["model.plan"].read_bytes())
    context = engine.create_execution_context()

    def prepare(inputs, _alive=(runtime, engine)):
        buffers = {name: torch.tensor(np.asarray(each)).cuda() for name, each in inputs.items()}
        for name, buffer in buffers.items():
            assert context.set_input_shape(name, tuple(buffer.shape))
        outputs = [each.name for each in built.signature.outputs]
        for name in outputs:
            buffers[name] = torch.empty(tuple(context.get_tensor_shape(name)), device="cuda")

        def launch():
            for name, buffer in buffers.items():
                context.set_tensor_address(name, buffer.data_ptr())
            assert context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
            torch.cuda.synchronize()

        return launch, {name: buffers[name] for name in outputs}

    return prepare


def open_engine(trt, built):
    prepare = bind(trt, built)

    def infer(inputs):
        launch, outputs = prepare(inputs)
        launch()
        return {name: each.cpu().numpy() for name, each in outputs.items()}

    return infer
