"""Only going back to an earlier revision skips the steps, and going back needs no store."""

import pytest

from triton_lora.api.conditions import Failure

STEPS = {"steps": [{"replicas": 1}, {"pause": {}}]}
OUTAGE = Failure(reason="StoreUnreachable", message="It is down.")


def takes_steps(world):
    """Lets the rollout end."""
    is_paused = world.work().reason == "Paused"
    assert world.status.rollouts[0].rollback != is_paused
    if is_paused:
        world.command("promote", f"{world.status.target}/{len(world.status.rollouts)}")
    world.finish()
    return is_paused


@pytest.mark.parametrize("is_from_format_1", [False, True])
@pytest.mark.parametrize(
    ("served", "next_one", "is_rollback"),
    [
        ("12", "1", True),
        ("121", "2", False),
        ("1212", "1", True),
        ("12121", "2", False),
        ("1231", "2", False),
        ("1231", "3", False),
        ("1232", "1", True),
        ("12312", "3", False),
        ("1213", "2", False),
        ("1213", "1", True),
        ("12123", "2", True),
    ],
)
def test_which_return_is_a_rollback(world, served, next_one, is_rollback, is_from_format_1):
    for version in served:
        world.serve(version)
    if is_from_format_1:
        world.forget("undone")
    world.apply(next_one, rollout=STEPS)
    assert world.wanted_jobs == []
    assert takes_steps(world) != is_rollback


def test_a_revision_stays_undone_when_its_rollouts_have_left_the_log(world):
    for version in "121":
        world.serve(version)
    for number in range(25):
        world.build(f"superseded-{number}")
    world.apply("2", rollout=STEPS)
    assert takes_steps(world)


def test_going_back_to_old_files_under_new_settings_undoes_the_new_files_too(world):
    world.serve("1")
    world.serve("2")
    world.edit_base(serving={"instances": 2})
    world.finish()
    world.serve("1")
    world.apply("2", rollout=STEPS)
    assert takes_steps(world)


def test_an_edit_of_the_base_that_was_reverted_takes_the_steps_again(world):
    world.serve("1", rollout=STEPS)
    took = []
    for instances in (2, 1, 2):
        world.edit_base(serving={"instances": instances})
        took.append(takes_steps(world))
    assert took == [True, False, True]


def test_an_undone_change_of_interface_needs_consent_again(world):
    world.serve("1")
    world.tensors = ("output logits FP32 [3]",)
    world.serve("2", rollout={"allowInterfaceChange": True})
    world.serve("1")
    assert world.apply("2").reason == "InterfaceChanged"


@pytest.mark.parametrize("is_from_format_1", [False, True])
def test_an_abort_needs_no_store_after_a_restart(world, is_from_format_1):
    world.serve("1")
    world.apply("2", rollout=STEPS)
    world.work()
    if is_from_format_1:
        world.forget("served")
    world.store_problem = OUTAGE
    world.restart_operator()
    world.command("abort")
    assert [(step.pod, step.has_served) for step in world.decision.actions] == [("a", True)]


def test_with_the_store_up_a_restarted_operator_probes_the_old_revision_first(world):
    world.serve("1")
    world.apply("2", rollout=STEPS)
    world.work()
    world.restart_operator()
    world.command("abort")
    assert world.steps == [("Stage", "a")]


@pytest.mark.parametrize("how", ["unloaded", "restarted"])
def test_a_model_that_was_loaded_anew_has_not_served(world, how):
    old = world.serve("1")
    world.serve("2")
    loaded = world.loaded_models["a"].loaded
    if how == "unloaded":
        world.hold("a", loaded=loaded - {old})
    else:
        world.change("a", incarnation="a/1")
    world.restart_operator()
    world.hold("a", loaded=loaded)
    world.store_problem = OUTAGE
    world.apply("1")
    assert world.steps == [("Stage", "a")]
