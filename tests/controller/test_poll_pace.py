import pytest

from triton_lora.controller.replica import poll_seconds


@pytest.mark.parametrize(("models", "seconds"), [(0, 2), (80, 2), (120, 3), (200, 5), (10**5, 5)])
def test_a_full_replica_is_read_less_often_but_drift_still_shows_in_time(models, seconds):
    assert poll_seconds(models) == seconds
