"""The soak's verdict can fail. A soak that passes shows nothing otherwise."""

import math

import pytest

from benchmarks.parts.soak_tally import Change, Kill, Request, Tally


@pytest.fixture
def tally():
    """`new` is requested at 10 and Ready at 12. Pod `hit` is down from 20 to 25."""
    changes = [Change("old", -math.inf, -math.inf), Change("new", 10, 12)]
    return Tally(changes={"a": changes}, kills=[Kill("sidecar", "hit", 20, 25)])


def request(at, version=None, error=None, pod="hit", route="HTTP"):
    return Request("a", route, pod, at, at + 1, version, error)


@pytest.mark.parametrize(
    ("sent", "problem"),
    [
        (request(5, "old"), None),
        (request(5, "new"), "answered as new, not as old"),
        (request(9.5, "new"), None),
        (request(11.5, "old"), None),
        (request(13, "old"), "answered as old, not as new"),
        (request(13), "answered as no version"),
        (request(21, "old"), "answered as old"),
        (request(18, error="reset"), "failed with reset"),
        (request(19.5, error="reset"), None),
        (request(21, error="reset"), None),
        (request(21, error="reset", pod="other"), "failed with reset"),
        (request(21, error="503", pod="gateway", route="gateway"), "failed with 503"),
        (request(26, error="reset"), "failed with reset"),
    ],
)
def test_only_a_right_answer_or_a_failure_on_a_pod_that_is_down_passes(tally, sent, problem):
    tally.requests.append(sent)

    assert [problem in each for each in tally.problems()] == ([True] if problem else [])


def test_a_change_that_never_gets_ready_allows_both_versions_but_fails_the_soak(tally):
    tally.changes["a"].append(Change("old", 30))
    tally.requests += [request(31, "old"), request(32, "new")]
    tally.stuck.append("a did not get Ready")

    assert [*tally.problems()] == ["a did not get Ready"]


def test_a_swap_counts_only_where_both_clients_went_from_one_version_to_the_next(tally):
    def answers(pod, http, grpc):
        return [request(0, http, pod=pod), request(0, grpc, pod=pod, route="gRPC")]

    tally.confirm("Merged", answers("one", "new", "new") + answers("two", "new", "new"))
    assert tally.swaps.total() == 0

    tally.changes["a"].append(Change("old", 30, 31))
    for _ in range(2):
        tally.confirm("Merged", answers("one", "old", "old") + answers("two", "old", "new"))
    assert tally.swaps == {"Merged": 1}
