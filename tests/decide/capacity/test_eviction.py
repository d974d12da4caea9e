import pytest

from triton_lora.decide.capacity.eviction import folders_to_keep, spare_models
from triton_lora.identity.names import READINESS_MODEL, engine_model

OLD, NEW, REVISION = engine_model("0" * 12), engine_model("1" * 12), "x--0123456789ab"


@pytest.mark.parametrize(
    ("held", "engines", "spare"),
    [
        (set(), {REVISION: NEW}, {OLD}),
        ({OLD}, {REVISION: NEW}, set()),
        (set(), {REVISION: None}, {OLD, NEW}),
        (set(), {}, set()),
    ],
)
def test_an_engine_goes_only_when_it_is_known_that_nothing_needs_it(held, engines, spare):
    assert (
        spare_models({OLD, NEW, REVISION, "x"}, held, {r: {e} for r, e in engines.items()}) == spare
    )


def test_a_restarted_triton_keeps_all_its_folders():
    assert folders_to_keep({REVISION}, {NEW}) is None
    assert folders_to_keep({REVISION, READINESS_MODEL}, {NEW}) >= {REVISION, NEW}
