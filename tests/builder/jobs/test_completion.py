"""What an earlier release stored gets the files that it lacks, and no others. On real MinIO."""

import shutil

import pytest
from sentence_transformers.sentence_transformer import modules

from tests.builder.jobs.conftest import Jobs
from tests.builder.test_sentence_modules import WIDTH, save_base, train
from tests.sources.samples import fails
from tests.sources.servers import closed_port
from triton_lora.api.recipe import EngineSettings, MergeOptions
from triton_lora.api.sources import Source, SourceAccess
from triton_lora.builder.jobs import steps
from triton_lora.builder.jobs.context import JobContext
from triton_lora.errors import Outage
from triton_lora.identity import jobs
from triton_lora.identity.layout import manifest_key
from triton_lora.identity.manifests import Bundle

NEWLY_READ = shutil.ignore_patterns("modules.json", "[0-9]_*", "*sentence*.json")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    base = save_base(folder / "base", modules.Pooling(WIDTH), modules.Dense(WIDTH, 8))
    train(base, folder / "adapter")
    return folder


@pytest.fixture
def run(store, saved, tmp_path, monkeypatch):
    run = Jobs(store, tmp_path)
    shutil.copytree(saved, run.volume)
    shutil.copytree(saved, run.volume / "old", ignore=NEWLY_READ)
    monkeypatch.setenv(jobs.volume_variable("source"), str(run.volume))
    return run


def fetch(path, digest=None):
    source = Source(uri=f"pvc://claim/{path}", digest=digest)
    return jobs.Fetch(source=source, access=SourceAccess())


def complete_base(run, old, digest=None):
    step = jobs.SnapshotStep(fetch=fetch("base", digest), completes=old)
    return steps.snapshot(step, run.context())


def inspect(run, path, **more):
    engine, base = EngineSettings(backend="onnxruntime"), run.snapshot("base")
    step = jobs.InspectStep(
        fetch=fetch(path), base=base, options=MergeOptions(), engine=engine, **more
    )
    return steps.inspect(step, run.context())


def test_a_base_gets_its_modules(run):
    old = run.snapshot("old/base")
    assert complete_base(run, old).digest == run.snapshot("base") != old


def test_an_adapter_gets_its_trained_dense_layer(run):
    old = inspect(run, "old/adapter")
    new = inspect(run, "adapter", pinned=old.digest, completion=fetch("adapter"))
    assert [each.fit.sentence.layers[0].base_folder for each in (old, new)] == ["2_Dense", None]
    fresh = inspect(run, "adapter", rejected=["sha256:" + "0" * 64, old.digest])
    assert (new.digest, new.completed_from) == (fresh.digest, fresh.completed_from)
    assert new.completed_from == old.digest


def test_an_outage_is_not_taken_for_a_source_that_has_gone(run):
    old = run.snapshot("old/base")
    with closed_port() as port:
        access = SourceAccess(endpoint=f"http://127.0.0.1:{port}")
        request = jobs.Fetch(source=Source(uri="hf://acme/bert"), access=access)
        with pytest.raises(Outage):
            steps.snapshot(jobs.SnapshotStep(fetch=request, completes=old), run.context())


def test_a_base_that_lacks_nothing_is_not_downloaded(run, monkeypatch):
    digest = run.snapshot("base")
    monkeypatch.delattr(JobContext, "fetch")
    result = complete_base(run, digest)
    assert (result.digest, result.notes) == (digest, [])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (shutil.rmtree, "could not be read again (SourceNotFound)"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "has other files now"),
    ],
)
def test_a_source_that_has_gone_or_changed_leaves_the_stored_files(run, change, cause):
    old = inspect(run, "old/adapter")
    change(run.volume / "adapter")
    kept = inspect(run, "adapter", pinned=old.digest, completion=fetch("adapter"))
    assert (kept.digest, kept.fit, kept.unconfirmed) == (old.digest, old.fit, True)
    assert cause in kept.notes[0]


def test_a_source_that_is_not_allowed_is_not_read(run):
    old, closed = inspect(run, "old/adapter"), fetch("adapter").model_copy(update={"allowed": []})
    kept = inspect(run, "adapter", pinned=old.digest, completion=closed)
    assert (kept.digest, "SourceNotAllowed" in kept.notes[0]) == (old.digest, True)
    with fails("SourceNotAllowed"):
        run.context().fetch(closed, "adapter")


def test_a_pinned_digest_is_told_the_new_one(run):
    old = run.snapshot("old/base")
    with fails("DigestMismatch", run.snapshot("base")):
        complete_base(run, old, digest=old)


def test_a_lost_copy_is_not_replaced_by_other_files(run):
    with fails("DigestMismatch"):
        complete_base(run, "sha256:" + "0" * 64)


def test_lost_files_come_back_only_with_their_digest(run):
    store, digest = run.context().store, inspect(run, "adapter").digest
    store.delete([manifest_key("adapters", digest)])
    with fails("DigestMismatch"):
        inspect(run, "old/adapter", pinned=digest, pinned_at=fetch("old/adapter", digest).source)
    inspect(run, "adapter", pinned=digest, pinned_at=fetch("adapter", digest).source)
    assert store.find("adapters", digest, Bundle)
