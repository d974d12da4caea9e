"""No credentials go to a prefix that no admin has listed, and what serves goes on serving."""

import re

import pytest
import yaml

from tests.decide.world import POOL, stored_base
from triton_lora.api.pool import TritonPool
from triton_lora.api.sources import Source
from triton_lora.decide.revision.allowed_sources import permitted_fetch
from triton_lora.errors import Refusal

TEAM = [{"prefix": "s3://team", "secretRef": {"name": "team"}}]


def pool_with(allowed):
    spec = POOL.spec.to_json() | {"allowedSources": allowed}
    return TritonPool.model_validate(POOL.to_json() | {"spec": spec})


def fetch(uri, of_pool=None, of_base=None):
    return permitted_fetch(Source(uri=uri), stored_base(allowedSources=of_base), pool_with(of_pool))


def line_in(message):
    return yaml.safe_load(re.search("`(.*)`", message)[1])


def test_by_default_only_the_hub_is_read_and_with_no_credentials():
    assert fetch("hf://anyone/lora").access.to_json() == {}
    with pytest.raises(Refusal, match="the TritonPool triton allows only public hf://"):
        fetch("s3://payroll/2026")


@pytest.mark.parametrize(
    "uri",
    [
        "s3://adapters",
        "s3://adapters/a, {b}: #c/v1",
        "https://files.test:8443/a/b.zip?signature=hunter2",
        "oci://registry.test/team/lora:1",
        "pvc://claim/lora",
    ],
)
def test_the_refusal_gives_a_line_that_allows_the_source_and_takes_nothing_away(uri):
    with pytest.raises(Refusal) as first:
        fetch(uri)
    allowed = line_in(first.value.message)["allowedSources"]
    assert fetch(uri, allowed).source.uri == uri
    assert fetch("hf://anyone/lora", allowed)
    assert "hunter2" not in first.value.message

    with pytest.raises(Refusal) as later:
        fetch(uri, TEAM)
    assert fetch(uri, TEAM + line_in(later.value.message)).source.uri == uri


def test_a_pools_list_gives_credentials_and_never_widens_that_of_a_base():
    assert fetch("s3://team/a", TEAM).access.secret_ref.name == "team"
    with pytest.raises(Refusal, match="the BaseModel bert allows s3://other"):
        fetch("s3://team/a", TEAM, [{"prefix": "s3://other"}])


def test_a_typo_in_a_pools_list_is_placed_and_takes_nothing_out_of_service(world):
    world.serve("v1")
    state = world.edit_pool(allowedSources=[{"prefix": "s3://Adapters"}])
    assert "spec.allowedSources of the TritonPool triton" in state.message
    assert world.status.condition("Available").status == "True"


@pytest.mark.parametrize(
    "spec", [{}, {"source": {"uri": "hf://a/b"}, "samples": {"uri": "s3://abc/d"}}]
)
def test_a_new_adapter_starts_no_job_until_its_prefix_is_allowed(world, spec):
    world.pool = pool_with(None)
    world.apply("v1")
    state = world.edit(**spec)
    assert (state.kind, state.reason, world.wanted_jobs) == ("stalled", "SourceNotAllowed", [])
    world.edit_pool(**line_in(state.message))
    assert world.wanted_jobs == ["inspect"]


def test_what_is_in_the_store_is_ready_fills_new_replicas_and_can_be_reverted_to(world):
    first = world.serve("v1")
    world.serve("v2")
    state = world.edit_pool(allowedSources=None)
    assert state.kind == "ready"
    assert "allowedSources" in state.message

    del world.loaded_models["b"]
    world.decide()
    assert world.steps == [("Stage", "b")]
    world.finish()
    assert world.serve("v1") == first

    assert (world.apply("v3").reason, world.wanted_jobs) == ("SourceNotAllowed", [])
    assert world.status.condition("Available").status == "True"


def test_a_followed_source_is_not_read_until_its_prefix_is_allowed(world):
    world.serve("v1", interval="1m")
    world.edit_pool(allowedSources=None)
    assert (world.wait(600).kind, world.wanted_jobs) == ("ready", [])
    assert "allowedSources" not in world.edit_pool().message
    assert world.wanted_jobs == ["inspect"]
