import pytest

from triton_lora.controller.replicas.replica import poll_seconds
from triton_lora.triton.client import READ_SECONDS


@pytest.mark.parametrize(("models", "seconds"), [(0, 2), (80, 2), (120, 3), (160, 4), (10**5, 4)])
def test_a_full_replica_is_read_less_often_but_a_frozen_one_shows_within_10_s(models, seconds):
    assert poll_seconds(models) == seconds
    assert poll_seconds(models) + READ_SECONDS < 10
