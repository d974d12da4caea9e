"""The operator's ways into a pod: a gRPC channel below tritonclient, and the sidecar's calls."""

import asyncio
from functools import partial

import grpc

from tests.simulation.stand_ins.clock import start
from tests.simulation.stand_ins.network import CURRENT, Unreachable
from tests.simulation.stand_ins.triton import Refused
from triton_lora.sidecar import protocol


class SimulatedChannel:
    def __init__(self, world, address, options=None):
        self._world = world
        self._ip = address.partition(":")[0]
        self._calls = {}
        self._is_closed = False

    def unary_unary(self, path, **_):
        return partial(self._call, path.rpartition("/")[2])

    def stream_stream(self, path, **_):
        return partial(_Stream, self.unary_unary(path))

    async def close(self):
        self._is_closed = True
        for call in list(self._calls):
            call.cancel()

    async def _call(self, method, request, timeout=None, **_):
        if self._is_closed:
            raise grpc.aio.UsageError("Channel is closed.")
        model = getattr(request, "model_name", None) or getattr(request, "name", "")
        what = f"{self._ip} {method.removeprefix('Repository')} {model}"
        perform = partial(self._serve, method, request, CURRENT.get().name == "operator")
        call = start(self._world.network.call("triton", what, perform, "Repository" in method))
        self._calls[call] = None
        try:
            async with asyncio.timeout(timeout):
                return await call
        except TimeoutError:
            raise _error("DEADLINE_EXCEEDED", "Deadline Exceeded") from None
        except Unreachable:
            raise _error("UNAVAILABLE", "Socket closed") from None
        except Refused as error:
            raise _error(error.code, str(error)) from None
        finally:
            del self._calls[call]

    async def _serve(self, method, request, is_remote):
        pod = await _reach(self._world, self._ip, is_remote)
        if pod.service is None:
            raise Unreachable
        work = pod.process.run(pod.service.answer(method, request))
        await asyncio.wait([work])
        if work.cancelled():
            raise Unreachable
        return work.result()


class _Stream:
    def __init__(self, call, requests, **options):
        self._responses = (await call(each, **options) async for each in requests)

    def __aiter__(self):
        return self._responses

    def cancel(self):
        pass


async def call_sidecar(world, sidecar, path, message, answer):
    async def perform():
        pod = await _reach(world, sidecar._host)
        # Through JSON, as on the wire.
        sent = type(message).model_validate(message.to_json())
        return await pod.sidecar.answer(path, sent, answer)

    what = f"{sidecar._host} {path} {getattr(message, 'model', '')}"
    is_effect = path not in (protocol.DESCRIBE, protocol.TAKE_OVER)
    try:
        async with asyncio.timeout(protocol.PATIENCE_SECONDS + 40):
            return await world.network.call("triton", what, perform, is_effect)
    except (Unreachable, TimeoutError):
        raise sidecar._unreachable("the connection was reset") from None


async def _reach(world, ip, is_remote=True):
    while is_remote and world.network.has(f"{ip} frozen"):
        await asyncio.sleep(1)
    if pod := next((each for each in world.pods if each.ip == ip), None):
        return pod
    raise Unreachable


def _error(code, details):
    nothing = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(grpc.StatusCode[code], nothing, nothing, details)
