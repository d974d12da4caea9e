from hypothesis import given
from hypothesis import strategies as st

from triton_lora.controller.ledger import Ledger
from triton_lora.decide.claims import sum_of
from triton_lora.decide.observation import Claim, Claims

NAMES = "abcd"
SIZES = st.integers(0, 3)
ENGINES = st.sampled_from([{}, {"small": 10}, {"large": 100}, {"small": 10, "large": 100}])
CLAIM = st.builds(Claim, SIZES, SIZES, st.booleans(), ENGINES)
CLAIMS = st.builds(
    Claims, st.dictionaries(st.sampled_from("xy"), CLAIM), st.booleans(), st.booleans()
)


@given(st.lists(st.tuples(st.sampled_from(NAMES), st.none() | CLAIMS), max_size=12))
def test_the_running_totals_equal_a_sum_over_all_other_adapters(changes):
    ledger, standing = Ledger(lambda _: None), {}
    for name, claims in changes:
        if claims:
            ledger.record(name, claims)
        else:
            ledger.forget(name)
        standing[name] = claims or Claims()
    for name in NAMES:
        assert ledger.others(name) == sum_of(v for k, v in standing.items() if k != name)


def test_a_change_wakes_only_those_that_wait_or_could_give_what_is_short():
    woken = []
    ledger = Ledger(woken.append)
    ledger.record("settled", Claims({"x": Claim(1, 1)}))
    ledger.record("doubled", Claims({"x": Claim(1, 2)}))
    ledger.record("elsewhere", Claims({"y": Claim(1, 2)}))
    ledger.record("waiting", Claims(waiting=True))
    ledger.record("new", Claims({"x": Claim(1, 1)}))
    assert woken == ["waiting"]

    woken.clear()
    ledger.forget("waiting")
    ledger.record("new", Claims({"x": Claim(1, 2, short=True)}, waiting=True))
    assert woken == ["doubled"]
