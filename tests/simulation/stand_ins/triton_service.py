"""Triton's gRPC methods over the state machine: messages, load threads and the time they take."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager

import grpc
import numpy as np
from tritonclient import utils
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc

from tests.simulation.stand_ins.triton import NANOSECONDS_PER_REQUEST, Refused

_LOAD_THREADS = 4


class TritonService:
    def __init__(self, triton, load_seconds=lambda name, is_inline: 0):
        self.triton = triton
        self._load_seconds = load_seconds
        self._threads = asyncio.Semaphore(_LOAD_THREADS)
        self._turns = defaultdict(asyncio.Lock)

    async def answer(self, method, request):
        """Raises Refused. As in Triton, a load goes on when its caller gives up."""
        if method in ("RepositoryModelLoad", "RepositoryModelUnload"):
            work = asyncio.ensure_future(getattr(self, method)(request))
            work.add_done_callback(lambda done: done.cancelled() or done.exception())
            return await asyncio.shield(work)
        return getattr(self, method)(request)

    async def RepositoryModelLoad(self, request):
        name, parameters = request.model_name, request.parameters
        config = parameters["config"].string_param if "config" in parameters else None
        files = {
            key.removeprefix("file:"): value.bytes_param
            for key, value in parameters.items()
            if key.startswith("file:")
        }
        async with self._turns[name], self._threads:
            await asyncio.sleep(self._load_seconds(name, config is not None))
            self.triton.load(name, config, files)
        return messages.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(self, request):
        async with self._turns[request.model_name]:
            self.triton.unload(request.model_name)
        return messages.RepositoryModelUnloadResponse()

    def ServerLive(self, request):
        return messages.ServerLiveResponse(live=True)

    def ModelReady(self, request):
        return messages.ModelReadyResponse(ready=request.name in self.triton.models)

    def ModelConfig(self, request):
        return messages.ModelConfigResponse(config=self.triton.model(request.name).config)

    def ModelStatistics(self, request):
        response = messages.ModelStatisticsResponse()
        for name, model in self.triton.models.items():
            counts = response.model_stats.add(name=name, version="1").inference_stats
            counts.success.count, counts.fail.count = model.succeeded, model.failed
            counts.success.ns = model.succeeded * NANOSECONDS_PER_REQUEST
        return response

    def ModelInfer(self, request):
        inputs = dict(
            zip((e.name for e in request.inputs), request.raw_input_contents, strict=True)
        )
        response = messages.ModelInferResponse(model_name=request.model_name)
        for name, array in self.triton.infer(request.model_name, inputs).items():
            datatype = utils.np_to_triton_dtype(array.dtype)
            response.outputs.add(name=name, datatype=datatype, shape=array.shape)
            is_text = array.dtype == np.object_
            data = utils.serialize_byte_tensor(array).item() if is_text else array.tobytes()
            response.raw_output_contents.append(data)
        return response

    def ModelStreamInfer(self, request):
        try:
            return messages.ModelStreamInferResponse(infer_response=self.ModelInfer(request))
        except Refused as error:
            return messages.ModelStreamInferResponse(error_message=str(error))


@asynccontextmanager
async def grpc_server(service, address="127.0.0.1:0"):
    """Serves on a real socket, and yields the port."""

    def unary(method):
        async def handle(request, context):
            try:
                return await service.answer(method, request)
            except Refused as error:
                await context.abort(grpc.StatusCode[error.code], str(error))

        return handle

    async def stream(requests, context):
        async for request in requests:
            yield service.ModelStreamInfer(request)

    servicer = service_pb2_grpc.GRPCInferenceServiceServicer()
    for method in filter(lambda name: name[0].isupper(), vars(TritonService)):
        setattr(servicer, method, stream if method == "ModelStreamInfer" else unary(method))
    server = grpc.aio.server()
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, server)
    port = server.add_insecure_port(address)
    await server.start()
    try:
        yield port
    finally:
        await server.stop(None)
