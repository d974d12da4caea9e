from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_lora.controller.runtime.election import Election

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def held_by(holder, seconds=15, at=NOON):
    return Election(holder, seconds).lease_spec(at)


@pytest.mark.parametrize(
    ("sightings", "free_at"),
    [
        pytest.param([(100, None)], 100, id="no Lease"),
        pytest.param([(100, {})], 100, id="an empty one"),
        pytest.param([(100, held_by("a")), (101, held_by(""))], 101, id="released"),
        pytest.param([(100, held_by("me"))], 100, id="this pod's last container"),
        pytest.param([(100, held_by("a")), (110, held_by("a"))], 115, id="silent"),
        pytest.param([(100, held_by("a", at=NOON - timedelta(days=9)))], 115, id="a slow clock"),
        pytest.param([(100, held_by("a", at=NOON + timedelta(days=9)))], 115, id="a fast clock"),
        pytest.param(
            [(100, held_by("a")), (110, held_by("a", at=NOON + timedelta(microseconds=1)))],
            125,
            id="renewed",
        ),
        pytest.param([(100, held_by("a", seconds=60))], 160, id="the holder's own duration"),
        pytest.param([(100, held_by("a")), (101, None)], 115, id="deleted under its holder"),
    ],
)
def test_when_the_lease_may_be_taken(sightings, free_at):
    election = Election("me", 15)
    for time, spec in sightings:
        election.observe(spec, time)

    assert next(t for t in range(time, 200) if election.may_take(t)) == free_at


def test_a_renewal_keeps_the_acquisition_and_a_takeover_counts():
    first, second, later = Election("a", 15), Election("b", 15), NOON + timedelta(seconds=2)
    first.observe(taken := first.lease_spec(NOON), 0)
    second.observe(renewed := first.lease_spec(later), 0)

    assert {key for key in taken if taken[key] != renewed[key]} == {"renewTime"}
    assert second.lease_spec(later)["leaseTransitions"] == taken["leaseTransitions"] + 1


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from(["read", "send", "land"]), st.floats(0, 12)),
        max_size=60,
    )
)
def test_no_two_terms_overlap_however_late_the_requests_land(moves):
    # Each has its own duration, as during an upgrade, and a clock that runs up to 10% off.
    elections = [Election("a", 15), Election("b", 3), Election("c", 30)]
    rates = (0.9, 1.1, 1.0)
    now, version, stored = 0.0, 0, None
    read, sent, term_ends = {}, {}, {}
    for who, move, pause in moves:
        now += pause
        election, clock = elections[who], now * rates[who]
        if move == "read":
            election.observe(stored, clock)
            read[who] = version
        elif move == "send" and who in read and election.may_take(clock):
            stamp = NOON + timedelta(seconds=now, microseconds=version)
            sent[who] = (read.pop(who), election.lease_spec(stamp), clock)
        elif move == "land" and who in sent and sent[who][0] == version:
            _, stored, sent_at = sent.pop(who)
            version += 1
            election.observe(stored, clock)
            term_ends[who] = (sent_at + election.term_seconds) / rates[who]
        assert sum(end > now for end in term_ends.values()) <= 1
