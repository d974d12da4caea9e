"""What a plan predicts, for adapters that the operator's own decisions have rolled out."""

import json
from dataclasses import replace

import pytest

from tests.decide.world import stored_base
from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.pool import TritonPool
from triton_lora.api.recipe import Target
from triton_lora.backends.registry import Defaults
from triton_lora.decide.prediction.namespace import predict
from triton_lora.plugin.plan.manifests import Document
from triton_lora.plugin.plan.proposal import Namespace, pick_manifests, propose
from triton_lora.plugin.plan.report import Report
from triton_lora.plugin.plan.view import plan_lines, plan_markdown
from triton_lora.sandbox.session import manifest

GI = 2**30
DIGEST = "sha256:" + "1" * 64


def adapter(version, name="support", digest=None, **spec):
    source = {"uri": f"s3://adapters/{version}", "digest": digest}
    return manifest("LoraAdapter", name, **{"baseModel": "bert", "source": source} | spec)


def base(**spec):
    defaults = {"pool": "triton", "source": {"uri": "hf://acme/bert"}}
    return manifest("BaseModel", "bert", **defaults | spec)


def applied(resource, but=()):
    found = resource.to_json()
    spec = {key: value for key, value in found["spec"].items() if key not in but}
    key = "kubectl.kubernetes.io/last-applied-configuration"
    found["metadata"]["annotations"][key] = json.dumps({"spec": spec})
    return [found]


def proposed(world, objects, unapplied=()):
    manifests, problems = pick_manifests([Document("f", e) for e in objects], "default", False)
    assert problems == []
    return Namespace(
        propose(TritonPool, applied(world.pool), manifests),
        propose(BaseModel, applied(world.base), manifests),
        propose(LoraAdapter, applied(world.adapter, but=unapplied), manifests),
    )


def plan(world, *objects, unapplied=(), store=()):
    """`store` has the uploads by key. With None, it cannot be read."""
    space, report = proposed(world, objects, unapplied), Report()
    view = replace(world.pool_view, resource=space.pools["triton"].after)
    seen = space.observation({"triton": view}, Defaults())
    if store is not None:
        keys = predict(seen, world.now).questions.get("triton", {})
        seen = replace(seen, uploads={"triton": {key: dict(store).get(key) for key in keys}})
    report.add_prediction(space, predict(seen, world.now))
    result = report.plan()
    assert "unseen:" not in json.dumps(result.to_json()) + str(plan_lines(result))
    return result


def needs(result):
    return {each.name: [build.need for build in each.builds] for each in result.objects}


def reasons(result):
    return {each.reason for each in result.problems}


def with_memory(world, size, budget):
    world.base = stored_base(memory=size)
    world.replicas = {pod: replace(e, budget=budget * GI) for pod, e in world.replicas.items()}


def test_the_same_manifests_need_nothing(world):
    world.serve("v1")

    result = plan(world, base(), adapter("v1"))

    assert [(e.action, e.jobs, e.builds) for e in result.objects] == [("unchanged", [], [])] * 2


def test_a_new_address_is_unknown_until_inspected(world):
    world.serve("v1")

    (planned,) = plan(world, adapter("v2")).objects

    assert (planned.revision, planned.jobs) == (None, ["inspect"])
    assert "unknown until inspected" in planned.builds[0].message


def test_a_revert_is_a_cache_hit(world):
    world.serve("v1")
    first = world.status.serving
    world.serve("v2")

    result = plan(world, adapter("v1"))

    assert (result.objects[0].revision, result.objects[0].jobs) == (first, [])
    assert (result.totals.builds, result.totals.cache_hits) == (0, 1)


def test_a_new_scale_gives_the_revision_that_the_operator_then_makes(world):
    world.replicas["b"] = replace(world.replicas["b"], target=Target(image="t:2"))
    world.serve("v1")

    result = plan(world, adapter("v1", scale=0.5))
    unsearched = plan(world, adapter("v1", scale=0.5), store=None)

    world.serve("v1", scale=0.5)
    assert result.objects[0].revision == world.status.serving
    assert needs(result) == {"support": ["build", "build"]}
    assert needs(unsearched) == {"support": ["unknown", "unknown"]}


def test_new_adapters_find_known_bytes_and_share_new_ones(world):
    world.digests["s3://adapters/v1"] = DIGEST
    world.serve("v1")

    result = plan(world, adapter("copy", "a", DIGEST), adapter("v2", "b"), adapter("v2", "c"))

    assert needs(result) == {"a": ["history"], "b": ["unknown"], "c": ["shared"]}


@pytest.mark.parametrize(
    ("change", "jobs", "need"),
    [
        ({"engine": {"precision": "fp16"}}, ["inspect", "export"], "build"),
        ({"serving": {"instances": 2}}, [], "history"),
        ({"source": {"uri": "hf://acme/roberta"}}, ["inspect"], "unknown"),
    ],
)
def test_a_change_of_the_base_is_a_wave_over_its_adapters(world, change, jobs, need):
    world.serve("v1")

    planned, affected = plan(world, base(**change)).objects

    assert "rolls 1 adapter out again" in planned.notes[0]
    assert planned.jobs == (["snapshot"] if "source" in change else [])
    assert (affected.action, affected.jobs, affected.builds[0].need) == ("affected", jobs, need)


def test_a_coming_image_is_built_for(world):
    world.serve("v1")
    pool = manifest("TritonPool", "triton", **world.pool.spec.to_json() | {"prebuildFor": ["t:2"]})

    (build,) = plan(world, pool).objects[1].builds

    assert (build.target.image, build.need) == ("t:2", "build")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (adapter("v1", baseModel="absent"), "BaseModelNotFound"),
        (adapter("v1", source={"uri": "https://example.test/a"}), "SourceNotAllowed"),
        (adapter("../v1"), "InvalidSource"),
        (adapter("v1", replicas=3), "NotEnoughReplicas"),
        (base(pool="absent"), "PoolChanged"),
        (base(allowedSources=[]), "SourceNotAllowed"),
        (base(engine={"maxBatchSize": 2}), "InterfaceChanged"),
    ],
)
def test_what_would_stall_is_a_problem(world, change, reason):
    world.serve("v1")

    result = plan(world, change)

    assert not result.ok
    assert reason in reasons(result)


def test_old_and_new_count_together(world):
    with_memory(world, "4Gi", budget=10)
    world.serve("v1")

    result = plan(world, adapter("v2"))

    assert result.ok
    assert [(e.now, e.after, e.peak) for e in result.memory] == [(4 * GI, 4 * GI, 8 * GI)] * 2


def test_adapters_that_fit_only_one_by_one_do_not_fit(world):
    with_memory(world, "4Gi", budget=10)
    world.serve("v1")

    assert plan(world, adapter("v2", "a")).ok
    result = plan(world, adapter("v2", "a"), adapter("v3", "b"))
    assert reasons(result) == {"NoRoom"}
    assert "Revision (new) needs 4Gi" in result.problems[0].message
    assert "other adapters take 8Gi" in result.problems[0].message


def test_placed_adapters_spread_into_the_room_that_there_is(world):
    with_memory(world, "4Gi", budget=10)
    world.serve("v1")

    result = plan(world, adapter("v2", "a", replicas=1), adapter("v3", "b", replicas=1))

    assert result.ok
    assert [each.after for each in result.memory] == [8 * GI] * 2


def test_a_single_replica_without_room_for_two_copies_needs_consent(world):
    del world.replicas["b"]
    with_memory(world, "6Gi", budget=10)
    world.serve("v1")

    assert reasons(plan(world, adapter("v2"))) == {"DowntimeNeeded"}
    assert plan(world, adapter("v2", rollout={"allowDowntime": True})).ok


def test_a_larger_figure_for_what_serves_can_overdraw_the_budget(world):
    with_memory(world, "4Gi", budget=10)
    world.serve("v1")

    assert reasons(plan(world, base(memory="11Gi"))) == {"NoRoom"}


def test_a_field_stays_unless_an_apply_had_set_it(world):
    world.serve("v1", scale=0.5)

    (kept,) = plan(world, adapter("v1"), unapplied=["scale"]).objects
    (removed,) = plan(world, adapter("v1")).objects

    assert (kept.action, removed.action) == ("unchanged", "update")
    assert "scale stays 0.5" in kept.notes[0]


def notes_on_the_adapter(result):
    return " ".join(next(each.notes for each in result.objects if each.name == "support"))


def test_only_going_back_is_predicted_as_a_rollback(world):
    rollout = {"steps": [{"pause": {}}]}
    world.serve("v1")
    world.serve("v2")
    assert "skips the steps" in notes_on_the_adapter(plan(world, adapter("v1", rollout=rollout)))
    world.serve("v1")
    assert "takes 1 step" in notes_on_the_adapter(plan(world, adapter("v2", rollout=rollout)))


@pytest.mark.parametrize(
    "edit",
    [
        {"serving": {"instances": 2}},
        {"engine": {"precision": "fp16"}},
        {"source": {"uri": "hf://acme/bert@2"}},
    ],
)
def test_an_abort_is_predicted_to_outlast_an_edit_of_the_base(world, edit):
    world.serve("v1")
    world.build("v2")
    world.command("abort")
    assert "stay stalled (Aborted)" in notes_on_the_adapter(plan(world, base(**edit)))


def memory(result):
    (figures,) = {(each.now, each.after, each.peak) for each in result.memory}
    return figures


def test_a_model_of_unknown_size_frees_no_memory(world):
    world.serve("v1")

    result = plan(world, base(engine={"maxBatchSize": 64}))

    assert memory(result) == (150, 150, 150)
    assert result.memory[0].unknown == ["support"]


def test_new_samples_need_no_build_and_no_second_copy(world):
    world.serve("v1")

    result = plan(world, adapter("v1", samples={"uri": "s3://adapters/samples.json"}))

    (planned,) = result.objects
    assert (planned.jobs, planned.builds, memory(result)) == (["inspect"], [], (150, 150, 150))
    assert "already loaded" in planned.notes[0]


def test_steps_are_printed_in_words(world):
    world.serve("v1")
    steps = [{"replicas": 1}, {"analysis": {"duration": "5m", "minRequests": 20}}, {"pause": {}}]

    (change,) = plan(world, adapter("v1", rollout={"steps": steps})).objects[0].changes

    assert (
        change.new == "[switch 1 replica; analyse for 5m (minRequests: 20); pause until promoted]"
    )


@pytest.mark.parametrize(
    ("change", "hint"),
    [
        ({"baseModel": "berrt"}, "Did you mean bert?"),
        (
            {"source": {"uri": "https://huggingface.co/acme/a/tree/main"}},
            "Write it as hf://acme/a.",
        ),
    ],
)
def test_a_slip_gets_the_operators_help(world, change, hint):
    world.serve("v1")

    (problem,) = plan(world, adapter("v1", **change)).problems

    assert hint in problem.message


def test_a_space_after_an_address_changes_nothing(world):
    world.serve("v1")

    assert plan(world, adapter("v1 ")).objects[0].action == "unchanged"


def test_markdown_shows_a_users_text_as_text(world):
    world.serve("v1")

    text = plan_markdown(plan(world, adapter("a|b<img>[c](d)@all#1`e`")))

    assert text.startswith("### Plan: 0 to 1 builds, 0 cache hits.")
    (row,) = (line for line in text.splitlines() if line.startswith("| source.uri"))
    assert row.endswith(r"a\|b\<img\>\[c\](d)@&#8203;all\#&#8203;1\`e\` |")
