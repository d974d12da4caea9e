"""The spec that undo writes must lead the operator back, and its owner must be told."""

import pytest

from triton_lora.api.conditions import Failure
from triton_lora.errors import Refusal
from triton_lora.plugin.gitops import applied_fields, authored_metadata, gitops_owner
from triton_lora.plugin.history import entries_of
from triton_lora.plugin.rollback import base_differences, revision_to_restore, rollback_spec

OLD, NEW = "sha256:" + "1" * 64, "sha256:" + "2" * 64


def undo(world, to=None):
    way = rollback_spec(world.adapter, revision_to_restore(world.adapter, to))
    world.apply("", **way.spec.to_json())
    return way


def test_goes_back_to_the_options_too_and_needs_no_job(world):
    world.serve("v1", scale=0.5)
    first = world.status.serving
    world.serve("v2", alpha=8.0, deletionPolicy="Retain")

    way = undo(world)

    assert (world.status.target, world.wanted_jobs) == (first, [])
    assert (way.spec.source.digest, way.spec.deletion_policy) == (None, "Retain")


@pytest.mark.parametrize("failure", [None, Failure(reason="Misfit", message="No.")])
def test_an_update_that_has_not_taken_over_is_what_is_undone(world, failure):
    world.serve("v1")
    world.serve("v2")
    serving = world.status.serving
    world.apply("v3")
    world.finish_jobs(failure)

    undo(world)

    assert (world.status.target, world.decision.state.kind) == (serving, "ready")


@pytest.mark.parametrize("is_still_followed", [True, False])
def test_a_source_that_has_moved_is_pinned(world, is_still_followed):
    world.digests["s3://adapters/main"] = OLD
    world.serve("main", interval="1m")
    first = world.status.serving
    world.digests["s3://adapters/main"] = NEW
    world.wait(61)
    world.finish()
    if not is_still_followed:
        world.apply("main")

    way = undo(world)
    world.finish()

    assert (way.spec.source.digest, way.spec.source.interval) == (OLD, None)
    assert world.status.serving == first


def test_undoing_an_undo_takes_the_steps_and_says_so(world):
    world.serve("v1")
    world.serve("v2")
    world.edit(rollout={"steps": [{"pause": {}}]})
    assert undo(world).notes == ()
    world.finish()
    assert [each.undone for each in entries_of(world.adapter)] == [False, True, False]

    (note,) = undo(world).notes

    assert "takes the rollout's steps" in note
    assert world.work().reason == "Paused"
    assert not entries_of(world.adapter)[0].rollback


def test_what_cannot_be_restored_is_refused(world):
    world.apply("v1")
    with pytest.raises(Refusal, match="has served yet"):
        undo(world)
    world.finish()
    with pytest.raises(Refusal, match="the only revision"):
        undo(world)
    with pytest.raises(Refusal, match=f"They are: {world.status.serving}"):
        undo(world, to="")
    assert revision_to_restore(world.adapter, world.status.serving[:4]).id == world.status.serving


def test_a_difference_in_the_base_is_named(world):
    world.serve("v1")
    assert base_differences(world.status.current, world.base) == []
    world.edit_base(engine={"precision": "fp16"}, serving={"instances": 2})
    world.finish()

    assert base_differences(world.status.history[1], world.base) == [
        "engine.precision was fp32 and is fp16",
        "serving.instances was 1 and is 2",
    ]


def found(**metadata):
    return {"metadata": {"name": "a", "namespace": "ml"} | metadata}


FLUX = {"kustomize.toolkit.fluxcd.io/name": "apps", "kustomize.toolkit.fluxcd.io/namespace": "flux"}
INSTANCE = {"app.kubernetes.io/instance": "shop"}
TRACKING = {"argocd.argoproj.io/tracking-id": "shop:triton-lora.dev/LoraAdapter:ml/a"}


@pytest.mark.parametrize(
    ("metadata", "owner"),
    [
        ({"annotations": TRACKING}, "Argo CD (Application shop)"),
        (
            {"labels": INSTANCE, "managedFields": [{"manager": "argocd-controller"}]},
            "Argo CD (Application shop)",
        ),
        ({"labels": FLUX}, "Flux (Kustomization flux/apps)"),
        ({"labels": {"helm.toolkit.fluxcd.io/name": "x"}}, "Flux (HelmRelease ml/x)"),
        ({"managedFields": [{"manager": "kustomize-controller"}]}, "Flux"),
        ({"labels": FLUX | {"kustomize.toolkit.fluxcd.io/reconcile": "disabled"}}, "None"),
        ({"labels": INSTANCE, "managedFields": [{"manager": "helm"}]}, "None"),
    ],
)
def test_the_owner_is_read_from_its_marks(metadata, owner):
    assert str(gitops_owner(found(**metadata))) == owner


def test_the_manifest_for_git_has_no_marks_of_tools():
    annotations = TRACKING | {"triton-lora.dev/abort": "x"}
    stored = found(uid="1", labels=FLUX | {"team": "a"}, annotations=annotations)

    assert authored_metadata(stored) == {"name": "a", "namespace": "ml", "labels": {"team": "a"}}


def test_only_what_was_applied_counts_as_applied():
    managers = [
        {"operation": "Apply", "fieldsV1": {"f:spec": {".": {}, "f:source": {"f:uri": {}}}}},
        {"operation": "Update", "fieldsV1": {"f:spec": {"f:suspend": {}}}},
    ]

    assert applied_fields(found(managedFields=managers)) == {"source": {"uri": {}}}
