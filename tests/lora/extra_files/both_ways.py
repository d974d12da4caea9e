"""Merges a folder where it lies, and again from the files that a Job fetches of it."""

import pytest

from tests.lora.models import merge
from tests.sources.samples import read
from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora.merge import prepare_merge
from triton_lora.sources import Access, fetch, local_copy


def fetch_adapter(folder, adapter):
    fetched = fetch(str(folder / adapter), folder / "fetched", kind="adapter", access=Access())
    with local_copy(str(folder / adapter), kind="adapter") as in_place:
        assert in_place.digest == fetched.digest
    return fetched.path


def merge_both_ways(folder, adapter="adapter", **options):
    """Leaves the result in `out` and the fetched files in `fetched`, and gives the notes."""
    notes = merge(folder, adapter, **options).notes
    fetched = fetch_adapter(folder, adapter)
    prepare_merge(folder / "base", fetched, MergeOptions(**options)).write(folder / "again")
    assert read(folder / "again") == read(folder / "out")
    return " ".join(notes)


def refusal_both_ways(folder, adapter="adapter"):
    refusals = []
    for path in (fetch_adapter(folder, adapter), folder / adapter):
        with pytest.raises(Refusal) as caught:
            prepare_merge(folder / "base", path, MergeOptions()).write(folder / "out")
        refusals.append(caught.value)
    assert refusals[0].reason == refusals[1].reason
    assert not (folder / "out").exists()
    return refusals[1]
