from hypothesis import given
from hypothesis import strategies as st

from triton_lora.controller.pools.reservations import PoolReservations
from triton_lora.decide.capacity.memory import sum_of
from triton_lora.decide.observation import Reservation, Reservations

NAMES = "abcd"
SIZES = st.integers(0, 3)
ENGINES = st.sampled_from([{}, {"small": 10}, {"large": 100}, {"small": 10, "large": 100}])
CLAIM = st.builds(Reservation, SIZES, SIZES, st.booleans(), ENGINES)
CLAIMS = st.builds(
    Reservations, st.dictionaries(st.sampled_from("xy"), CLAIM), st.booleans(), st.booleans()
)


@given(st.lists(st.tuples(st.sampled_from(NAMES), st.none() | CLAIMS), max_size=12))
def test_the_running_totals_equal_a_sum_over_all_other_adapters(changes):
    reservations, standing = PoolReservations(lambda _: None), {}
    for name, claims in changes:
        if claims:
            reservations.record(name, claims)
        else:
            reservations.forget(name)
        standing[name] = claims or Reservations()
    for name in NAMES:
        assert reservations.others(name) == sum_of(v for k, v in standing.items() if k != name)


def test_a_change_wakes_only_those_that_wait_or_could_give_what_is_short():
    woken = []
    reservations = PoolReservations(woken.append)
    reservations.record("settled", Reservations({"x": Reservation(1, 1)}))
    reservations.record("doubled", Reservations({"x": Reservation(1, 2)}))
    reservations.record("elsewhere", Reservations({"y": Reservation(1, 2)}))
    reservations.record("waiting", Reservations(waiting=True))
    reservations.record("new", Reservations({"x": Reservation(1, 1)}))
    assert woken == ["waiting"]

    woken.clear()
    reservations.forget("waiting")
    reservations.record("new", Reservations({"x": Reservation(1, 2, short=True)}, waiting=True))
    assert woken == ["doubled"]
