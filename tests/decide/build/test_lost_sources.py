"""Where lost files are fetched from, and with whose credentials."""

import pytest

from tests.decide.world import World, stored_base
from triton_lora.api.model import SecretRef
from triton_lora.api.sources import Source
from triton_lora.decide.base import earlier_snapshot_step

OWN, STACKED = (f"sha256:{each * 64}" for each in "ab")


@pytest.mark.parametrize(
    ("uri", "digest", "fetched"),
    [
        ("hf://acme/lora@main", OWN, "hf://acme/lora@1"),
        ("hf://acme/neon", STACKED, "hf://acme/neon@2"),
        ("hf://other/lora", OWN, "hf://other/lora"),
        ("s3://adapters/lora", OWN, "s3://adapters/lora"),
    ],
)
def test_a_source_is_held_to_its_commit_and_its_digest(uri, digest, fetched):
    world = World()
    world.build("v1")
    built = world.status.candidate
    revision = built.replace(
        recipe=built.recipe.replace(adapter=OWN),
        resolved="hf://acme/lora@1",
        pins={STACKED: "hf://acme/neon@2"},
    )
    assert revision.pin(Source(uri=uri), digest) == Source(uri=fetched, digest=digest)


@pytest.mark.parametrize(
    ("then", "now", "has_secret"),
    [
        ("https://a.example/1.zip", "https://a.example/2.zip", True),
        ("https://a.example/1.zip", "https://b.example/2.zip", False),
        ("https://a.example/1.zip", "hf://acme/bert", False),
        ("hf://acme/old@1", "hf://acme/bert", True),
    ],
)
def test_an_earlier_base_gets_no_secret_that_is_meant_for_another_server(then, now, has_secret):
    base = stored_base()
    source = base.spec.source.replace(uri=now, secret_ref=SecretRef(name="token"))
    snapshot = base.status.snapshots[0].replace(source=Source(uri=then), resolved=then)
    base = base.replace(
        spec=base.spec.replace(source=source), status=base.status.replace(snapshots=[snapshot])
    )
    fetch = earlier_snapshot_step(base, snapshot.digest).fetch
    assert (fetch.source.uri, fetch.source.digest) == (then, snapshot.digest)
    assert bool(fetch.access.secret_ref) == has_secret


@pytest.mark.parametrize(("signature", "is_known"), [("one", True), ("another", False)])
def test_an_earlier_base_is_never_fetched_from_an_address_with_a_hidden_query(signature, is_known):
    base, then = stored_base(), "https://a.example/1.zip?signature=one"
    recorded = Source(uri=then).recorded()
    snapshot = base.status.snapshots[0].replace(source=recorded, resolved=recorded.uri)
    source = base.spec.source.replace(uri=f"https://a.example/1.zip?signature={signature}")
    base = base.replace(
        spec=base.spec.replace(source=source), status=base.status.replace(snapshots=[snapshot])
    )
    step = earlier_snapshot_step(base, snapshot.digest)
    assert (step and step.fetch.source.uri) == (then if is_known else None)
