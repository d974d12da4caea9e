import math
import os
import random

import pytest

from tests.chaos.arena import Arena
from tests.chaos.relay import Relay
from tests.soak import SOAK

# A round takes three minutes, so the soak has fewer of them than of anything else.
ROUNDS = math.ceil(SOAK * 0.3)
FIRST_SEED = int(os.environ.get("CHAOS_SEED", "0"))


@pytest.fixture(params=range(FIRST_SEED, FIRST_SEED + ROUNDS), ids="seed {}".format)
def seed(request):
    return request.param


@pytest.fixture
def chance(seed, request):
    return random.Random(request.node.name)


@pytest.fixture(scope="module")
def shared_arena(sandbox):
    with Relay(sandbox.state.host, sandbox.state.ports["s3"]) as relay:
        arena = Arena(sandbox, relay)
        yield arena
        arena.remove()


@pytest.fixture
def arena(shared_arena, cluster):
    return shared_arena
