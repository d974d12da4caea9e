"""The query of an https:// address stays in the spec, and going back works without it."""

import json

import pytest

from tests.decide.world import World
from triton_lora.api.adapter import AdapterStatus, Origin, Samples
from triton_lora.api.sources import Source, hide_query
from triton_lora.errors import Refusal
from triton_lora.plugin.rollback import revision_to_restore, rollback_spec
from triton_lora.store.gc.keep import retention_of

OLD, NEW = (f"https://files.test/lora?signature=hunter{each}" for each in "12")
DIGESTS = {OLD: "sha256:" + "1" * 64, NEW: "sha256:" + "2" * 64}


@pytest.fixture
def world():
    world = World()
    world.digests = dict(DIGESTS)
    world.apply("", source={"uri": OLD}, deletionPolicy="Retain")
    world.edit_base(allowedSources=[{"prefix": "https://files.test"}])
    world.finish()
    return world


def inspection(world):
    (run,) = world.decision.jobs
    return run.request.step


def undo(world):
    way = rollback_spec(world.adapter, revision_to_restore(world.adapter, None))
    world.apply("", **way.spec.to_json())
    return way.spec


def test_neither_status_nor_the_stores_records_get_it(world):
    world.edit(source={"uri": NEW}, samples={"uri": NEW})
    world.finish_jobs()

    assert world.status.candidate.origin.samples
    for record in (world.status, retention_of(world.adapter)):
        assert "files.test/lora" in json.dumps(record.to_json())
        assert "hunter" not in json.dumps(record.to_json())


def test_another_query_is_another_source_and_the_same_one_stays_pinned(world):
    world.edit(scale=0.5)
    assert inspection(world).pinned == DIGESTS[OLD]

    world.edit(source={"uri": NEW})
    assert (inspection(world).pinned, inspection(world).fetch.source.uri) == (None, NEW)


def test_a_status_with_the_query_opens_without_it_and_a_revert_needs_no_job(world):
    first = world.status.serving
    world.serve("", source={"uri": NEW})
    stored = json.dumps(world.status.to_json())
    for uri in (OLD, NEW):
        stored = stored.replace(hide_query(uri), uri)
    assert "hunter" in stored

    assert AdapterStatus.model_validate_json(stored) == world.status
    world.apply("", source={"uri": OLD})
    assert (world.status.target, world.wanted_jobs) == (first, [])


def test_undo_goes_back_through_the_stores_copy(world):
    first = world.status.serving
    world.serve("", source={"uri": NEW})

    undo(world)

    assert inspection(world).pinned == DIGESTS[OLD]
    world.finish()
    assert world.status.serving == first


def test_undo_keeps_a_query_that_the_spec_still_has(world):
    world.serve("", source={"uri": OLD}, scale=0.5)

    assert (undo(world).source.to_json(), world.wanted_jobs) == ({"uri": OLD}, [])


def test_undo_refuses_samples_that_it_could_not_read_again(world):
    origin = Origin(base_model="bert", source=Source(uri=OLD), samples=Samples(uri=NEW))
    revision = world.status.current.replace(origin=origin)

    with pytest.raises(Refusal, match="apply its manifest again"):
        rollback_spec(world.adapter, revision)
    world.edit(samples={"uri": NEW})
    assert rollback_spec(world.adapter, revision).spec.samples.uri == NEW


def test_the_longest_address_still_fits_and_other_schemes_have_no_query():
    longest = "https://files.test/".ljust(1022, "a") + "?b"

    assert Source(uri=hide_query(longest)).uri != hide_query(longest.replace("?b", "?c"))
    assert hide_query("s3://adapters/what?now") == "s3://adapters/what?now"
