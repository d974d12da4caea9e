import itertools

import pytest

from tests.gitops import argocd
from tests.gitops import situations as s

STAGED = {"promote", "promote-full", "abort", "suspend"}
OFFERS = [
    (s.first_rollout, {"suspend"}),
    (s.serving, {"suspend"}),
    (s.draining, {"suspend"}),
    (s.inspecting_an_update, {"suspend"}),
    (s.loading_an_update, {"abort", "suspend"}),
    (s.loading_a_canary, STAGED - {"promote"}),
    (s.paused, STAGED),
    (lambda: s.at_step({"pause": {"duration": "1m"}}), STAGED),
    (s.inconclusive, STAGED),
    (s.refused, {"retry", "suspend"}),
    (s.refused_update, {"retry", "suspend"}),
    (s.aborted, {"retry", "suspend"}),
    (s.failed_analysis, {"retry", "suspend"}),
    (lambda: s.suspended(s.paused()), {"abort", "resume"}),
    (lambda: s.suspended(s.serving()), {"resume"}),
]
_VERSIONS = map(str, itertools.count(1))


def run(action, world):
    """Returns why the operator ignored it, if it did."""
    patch = argocd.patch_for(action, s.stored(world.adapter, next(_VERSIONS)))
    if action in ("suspend", "resume"):
        assert patch == {"spec": {"suspend": action == "suspend" or None}}
        world.edit(**patch["spec"])
        return ()
    ((key, value),) = patch["metadata"]["annotations"].items()
    assert patch == {"metadata": {"annotations": {key: value}}}
    return world.command(key.removeprefix("triton-lora.dev/"), value)


@pytest.mark.parametrize(("situation", "offered"), OFFERS)
def test_only_actions_that_take_effect_are_offered(situation, offered):
    assert argocd.enabled_actions(s.stored(situation().adapter)) == offered
    for action in offered:
        assert run(action, situation()) == ()


def test_no_command_is_offered_on_the_status_of_an_earlier_spec():
    adapter = s.stored(s.paused().adapter)
    adapter["metadata"]["generation"] += 1
    assert argocd.enabled_actions(adapter) == {"suspend"}
    del adapter["status"]
    assert argocd.enabled_actions(adapter) == {"suspend"}


def test_each_promote_passes_one_pause():
    world = s.paused()
    run("promote", world)
    assert (world.work().reason, world.status.progress.passed) == ("Paused", 2)
    run("promote", world)
    world.finish()
    assert world.serving == {"a": "v2", "b": "v2"}


def test_promote_full_passes_all():
    world = s.paused()
    run("promote-full", world)
    world.finish()
    assert world.serving == {"a": "v2", "b": "v2"}


def test_abort_and_retry_work_again_and_again():
    world = s.paused()
    for _ in range(2):
        run("abort", world)
        assert world.work().reason == "Aborted"
        assert world.serving == {"a": "v1", "b": "v1"}
        run("retry", world)
        assert world.work().reason == "Paused"


def test_retry_looks_at_a_refused_source_again():
    world = s.refused_update()
    run("retry", world)
    assert world.wanted_jobs == ["inspect"]


def test_resume_goes_on_where_suspend_stopped():
    world = s.paused()
    run("suspend", world)
    assert world.work().reason == "Suspended"
    run("resume", world)
    assert world.work().reason == "Paused"


@pytest.mark.parametrize("action", ["promote", "promote-full", "abort"])
def test_an_action_is_bound_to_the_revision_that_it_saw(action):
    world = s.paused()
    patch = argocd.patch_for(action, s.stored(world.adapter))
    ((key, value),) = patch["metadata"]["annotations"].items()
    world.apply("v3", rollout=s.MANUAL)
    world.work()

    assert world.command(key.removeprefix("triton-lora.dev/"), value)
    assert (world.work().reason, world.status.progress.passed) == ("Paused", 1)


@pytest.mark.parametrize("action", ["promote", "promote-full", "abort"])
def test_an_action_that_comes_too_late_says_so(action):
    with pytest.raises(argocd.lua51.LuaError, match="no rollout is under way"):
        argocd.patch_for(action, s.stored(s.serving().adapter))
