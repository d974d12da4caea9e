from hypothesis import given
from hypothesis import strategies as st

from triton_lora.controller.pools.reservations import PoolReservations
from triton_lora.decide.capacity.demand import Demand, Goal, Wait
from triton_lora.decide.capacity.memory import sum_of
from triton_lora.decide.observation import Reservation, Reservations

NAMES = "abcd"
SIZES = st.integers(0, 3)
ENGINES = st.sampled_from([{}, {"small": 10}, {"large": 100}, {"small": 10, "large": 100}])
CLAIM = st.builds(Reservation, SIZES, SIZES, st.booleans(), ENGINES)
CLAIMS = st.builds(
    Reservations,
    st.dictionaries(st.sampled_from("xy"), CLAIM),
    st.sampled_from([None, Wait()]),
    st.booleans(),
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


def on_x(steady, peak=None, short=False):
    return Reservations({"x": Reservation(steady, peak or steady, short)})


def waiting_for(size):
    demand = Demand("x", 10, size, None, 0, 0, {})
    return Reservations(waiting=Wait((Goal((demand,), frozenset({"now"})),)))


def test_room_goes_to_the_oldest_that_fits_and_then_what_is_left_to_the_next():
    woken = []
    reservations = PoolReservations(woken.append)
    reservations.record("full", on_x(10))
    for name, size in {"huge": 7, "old": 4, "large": 3, "small": 2, "young": 2}.items():
        reservations.record(name, waiting_for(size))
    reservations.record("full", on_x(4))
    assert woken == ["old"]
    reservations.record("old", on_x(4))
    reservations.record("small", on_x(2))
    assert woken == ["old", "small"]


def test_a_reconcile_that_records_nothing_passes_the_turn_on_unless_it_began_before_it():
    woken = []
    reservations = PoolReservations(woken.append)
    reservations.record("full", on_x(10))
    for name in ("old", "young"):
        reservations.record(name, waiting_for(10))
    with reservations.reconciling("old"):
        reservations.forget("full")
    assert woken == ["old"]
    with reservations.reconciling("old"):
        pass
    assert woken == ["old", "young"]


def test_a_pod_that_ran_out_of_memory_is_tried_again_only_when_its_own_load_falls():
    woken = []
    reservations = PoolReservations(woken.append)
    reservations.record("here", on_x(2))
    reservations.record("elsewhere", Reservations({"y": Reservation(1, 1)}))
    reservations.record("failed", Reservations(waiting=Wait(peaks={"x": 2})))
    reservations.forget("elsewhere")
    reservations.record("here", on_x(3))
    assert woken == []
    reservations.record("here", on_x(1))
    assert woken == ["failed"]


def test_the_end_of_a_drain_wakes_one_adapter_for_the_next():
    woken = []
    reservations = PoolReservations(woken.append)
    reservations.record("first", Reservations(unreadies=True))
    for name in ("second", "third"):
        reservations.record(name, Reservations(waiting=Wait(for_drain=True)))
    reservations.forget("first")
    reservations.record("second", Reservations(unreadies=True))
    assert woken == ["second"]


def test_a_shortage_wakes_only_those_that_could_give_and_have_not_seen_one():
    woken = []
    reservations = PoolReservations(woken.append)
    reservations.record("settled", on_x(1))
    reservations.record("doubled", on_x(1, 2, short=True))
    reservations.record("elsewhere", Reservations({"y": Reservation(1, 2)}))
    for number in range(5):
        reservations.record(f"short-{number}", on_x(1, short=True))
    assert woken == ["doubled"]
