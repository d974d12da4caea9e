import pytest

from tests.decide.world import World


@pytest.fixture
def world():
    return World()
