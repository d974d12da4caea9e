"""A read of all statistics meets a model that is leaving. The words are real Triton's."""

import asyncio

import pytest

from tests.simulation.stand_ins.triton import Refused, SimulatedTriton
from tests.simulation.stand_ins.triton_service import TritonService, grpc_server
from triton_lora.triton.client import Triton
from triton_lora.triton.errors import TritonError

LEAVING = "Request for unknown model: 'triton-lora-trial-a' version 1 is not at ready state"


def read_despite(refusals):
    class Service(TritonService):
        def ModelStatistics(self, request):
            if refusals:
                raise Refused("UNAVAILABLE", refusals.pop())
            return super().ModelStatistics(request)

    async def story():
        async with grpc_server(Service(SimulatedTriton(lambda _: None))) as port:
            triton = Triton(f"127.0.0.1:{port}")
            try:
                return await triton.request_counts()
            finally:
                await triton.close()

    return asyncio.run(story())


def test_the_replica_does_not_count_as_unreachable_for_that():
    assert read_despite([LEAVING] * 2) == {}


@pytest.mark.parametrize("refusals", [[LEAVING] * 5, ["Server not ready"]])
def test_any_other_or_lasting_refusal_is_raised(refusals):
    with pytest.raises(TritonError):
        read_despite(refusals)
