"""The entries of a stack are allowed, pinned, rejected, kept and restored as `source` is."""

from tests.decide.world import POOL, World
from triton_lora.controller.jobs.manifest import job_manifest
from triton_lora.controller.settings import Settings
from triton_lora.plugin.rollback import revision_to_restore, rollback_spec
from triton_lora.store.gc.keep import Usage, what_to_keep

NEON = "s3://adapters/neon"
PAUSED = {"steps": [{"replicas": 1}, {"pause": {}}]}


def entry(uri=NEON, **more):
    return {"source": {"uri": uri}} | more


def test_an_entry_stays_pinned_when_its_files_are_overwritten():
    world = World()
    world.serve("v1", stack=[entry()])
    world.digests[NEON] = "other bytes"
    world.apply("v1", stack=[entry(scale=0.5)])

    (run,) = world.decision.jobs
    assert run.request.step.stack[0].pinned == NEON
    assert ("adapters", NEON) in what_to_keep(Usage(POOL, adapters=[world.adapter])).names


def test_an_entry_skips_what_the_adapter_skips_unless_it_says_otherwise():
    world = World()
    world.serve("v1", skipComponents=["unet"], scale=2, stack=[entry(), entry(skipComponents=[])])

    options = [each.options for each in world.status.current.recipe.stack]
    assert [(each.scale, each.skip_components) for each in options] == [(1, ["unet"]), (1, [])]


def test_an_entry_needs_an_allowed_source_and_gets_only_its_own_secret():
    world = World()
    assert world.apply("v1", stack=[entry("https://a.example/x")]).reason == "SourceNotAllowed"
    allowed = [{"prefix": "s3://adapters/"}, {"prefix": "s3://other", "secretRef": {"name": "k"}}]
    world.edit_pool(allowedSources=allowed)
    world.apply("v1", stack=[entry(), entry("s3://other/x")])

    (run,) = world.decision.jobs
    (container,) = job_manifest(run, Settings(builder_image="b", tensorrt_image="t"))["spec"][
        "template"
    ]["spec"]["containers"]
    assert container["envFrom"] == [{"prefix": "TRITON_LORA_STACK1_", "secretRef": {"name": "k"}}]


def test_an_aborted_entry_stays_away_at_another_strength_and_in_other_company():
    world = World()
    world.serve("v1", rollout=PAUSED)
    world.apply("v1", rollout=PAUSED, stack=[entry()])
    assert world.work().reason == "Paused"
    world.command("abort")

    world.apply("v1", rollout=PAUSED, stack=[entry("s3://adapters/oil"), entry(scale=0.5)])
    assert world.work().reason == "Aborted"
    world.apply("v1", rollout=PAUSED, stack=[entry("s3://adapters/oil")])
    assert world.work().reason == "Paused"


def test_undo_restores_the_stack_and_the_strength_input_without_a_job():
    world, allowing = World(), {"allowInterfaceChange": True}
    first = {"mode": "Runtime", "scalePerRequest": True, "stack": [entry(scale=0.5)]}
    world.serve("v1", rollout=allowing, **first)
    earlier = world.status.serving
    world.serve("v1", rollout=allowing, stack=[entry("s3://adapters/oil"), entry()])

    spec = rollback_spec(world.adapter, revision_to_restore(world.adapter, None)).spec
    world.edit(**spec.to_json())

    assert {key: spec.to_json()[key] for key in first} == first
    assert (world.status.target, world.decision.jobs) == (earlier, ())
