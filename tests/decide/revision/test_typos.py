"""Slips in a manifest get the fix, or make no difference."""

import pytest


@pytest.mark.parametrize(("name", "ending"), [("rerankr", "mean reranker?"), ("llama", "created.")])
def test_a_missing_base_is_compared_with_those_that_exist(world, name, ending):
    world.base = None
    assert world.apply("v1", baseModel=name).message.endswith(ending)


@pytest.mark.parametrize(
    ("pasted", "meant"),
    [
        ("https://huggingface.co/acme/lora", "hf://acme/lora"),
        ("https://huggingface.co/acme/lora/tree/main/", "hf://acme/lora"),
        ("https://hf.co/acme/lora/tree/v2/step-9", "hf://acme/lora@v2/step-9"),
        ("https://hf.co/acme/lora/tree/refs%2Fpr%2F1", "hf://acme/lora@refs%2Fpr%2F1"),
        ("https://huggingface.co/gpt2/blob/main/a%20b.bin", "hf://gpt2/a b.bin"),
        ("https://huggingface.co/a/b/resolve/main/c.bin?download=true", "hf://a/b/c.bin"),
    ],
)
def test_a_pasted_hub_page_gets_its_address(world, pasted, meant):
    state = world.apply("v1", source={"uri": pasted})
    assert state.message.endswith(f"Write it as {meant}.")


@pytest.mark.parametrize("uri", ["https://example.com/acme/lora", "https://hf.co/datasets/a/b"])
def test_another_site_is_for_an_admin_to_allow(world, uri):
    assert "An admin can add" in world.apply("v1", source={"uri": uri}).message


@pytest.mark.parametrize("ending", [" ", "\t", "\u00a0"])
def test_a_space_after_an_address_changes_nothing(world, ending):
    world.serve("v1")
    assert (world.apply("v1" + ending).kind, world.wanted_jobs) == ("ready", [])
