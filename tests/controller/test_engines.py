import asyncio
from types import SimpleNamespace

from tests.simulation.stand_ins.clock import VirtualLoop
from triton_lora.identity.names import ROUTER, engine_model
from triton_lora.serving.engines import SharedEngines
from triton_lora.triton.errors import answered

ENGINE = engine_model("0" * 64)


class TritonWhoseRouterKeepsDying:
    address = "stand-in"

    def __init__(self):
        self.unloaded = []

    async def infer_decoupled(self, *_):
        raise answered("Stub process is not healthy.")

    async def request_counts(self):
        return dict.fromkeys((ENGINE, ROUTER))

    async def is_loaded(self, _):
        return False

    async def unload(self, model):
        self.unloaded.append(model)


def test_a_router_that_dies_again_is_replaced_at_once_and_its_engine_kept_for_a_while():
    async def story():
        triton = TritonWhoseRouterKeepsDying()
        engines = SharedEngines(SimpleNamespace(triton=triton, sidecar=object(), has_control=True))
        for _ in range(2):
            engines.suspect_router()
            await asyncio.sleep(20)
        assert triton.unloaded == [ROUTER, ROUTER]
        await asyncio.sleep(11)
        assert triton.unloaded == [ROUTER, ROUTER, ENGINE]
        engines.close()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(story())
