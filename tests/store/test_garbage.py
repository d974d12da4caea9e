"""The rules of the clean-up, on the records that a real cluster wrote."""

import json
from datetime import timedelta

import pytest

from tests.decide.world import START
from tests.identity.test_format_1 import MODELS, RECORDS, opened
from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.pool import TritonPool
from triton_lora.api.sources import Source, SourceAccess
from triton_lora.decide.revision.resolve import next_inspect_job
from triton_lora.errors import Refusal
from triton_lora.identity import layout
from triton_lora.identity.jobs import BuildStep, Fetch, InspectStep, JobRequest, SnapshotStep
from triton_lora.identity.keys import artifact_key, export_key, timing_cache_key
from triton_lora.identity.manifests import Bundle, Copy
from triton_lora.store.gc.garbage import find_garbage, marks_of, next_due
from triton_lora.store.gc.inventory import inventory_of
from triton_lora.store.gc.keep import JobUse, Loaded, Usage, retention_of, what_to_keep
from triton_lora.store.objects import OpenUpload, StoredObject

DAY = timedelta(days=1)
POOL, BASE, ADAPTER = map(opened, (TritonPool, BaseModel, LoraAdapter))
REVISION = ADAPTER.status.current
RECIPE, BUILD = REVISION.recipe, REVISION.builds[0]
ARTIFACT = artifact_key(RECIPE, BUILD.target)
FETCH = Fetch(source=Source(uri="s3://adapters/x"), access=SourceAccess())
INSPECT = InspectStep(fetch=FETCH, base=RECIPE.base, options=RECIPE.options, engine=RECIPE.engine)
TOO_NEW = Refusal("StoreFormatTooNew", "A later release wrote it.")
NEEDED = {"models", "artifacts", "exports", "samples", "adapters", "bases", "timing", "logs"}


class Store:
    """A stand-in for the listing: the recorded manifests, and the files that they name."""

    def __init__(self):
        self.records = {
            key: MODELS.get(key.split("/")[1], Bundle).from_bytes(json.dumps(each).encode(), key)
            for key, each in RECORDS.items()
        }
        bundles = [each for each in self.records.values() if isinstance(each, Bundle)]
        for model in (key.split("/")[-1][:-5] for key in RECORDS if "/models/" in key):
            published = self.records[layout.publication_key(model)].to_json()
            self.records[layout.copy_key(model)] = Copy(**published, files=["model.onnx"])
        self.keys = {file.key for each in bundles for file in each.files.values()}
        self.keys |= {
            layout.config_key(BUILD.model),
            layout.model_file_key(BUILD.model, "model.onnx"),
            layout.timing_cache_key(timing_cache_key(RECIPE, BUILD.target)),
            layout.log_key(BUILD.log.split("/")[-2], "20260101T000000Z-abcd"),
        }
        self.open_uploads = []
        self.written = START - 30 * DAY

    @property
    def inventory(self):
        objects = [StoredObject(k, 1, "", self.written) for k in {*self.keys, *self.records}]
        return inventory_of(objects, self.records, self.open_uploads)

    def garbage(self, marks=(), now=START, grace=DAY, retained=(), **usage):
        keep = what_to_keep(Usage(POOL, **usage), retained)
        return find_garbage(self.inventory, keep, dict(marks), grace, now)

    def kept(self, **usage):
        unused = {each.item.id for each in self.garbage(**usage)}
        return [item for item in self.inventory.items if item.id not in unused]

    def due(self, **usage):
        return [e.item for e in self.garbage(grace=timedelta(0), **usage) if e.is_due(START)]


@pytest.fixture
def store():
    return Store()


def kinds(items):
    return {item.kind for item in items}


def with_status(resource, **changes):
    return resource.replace(status=resource.status.replace(**changes))


def job(step, name="a-job", **more):
    return JobUse(name, JobRequest(store=POOL.spec.store, step=step), START, **more)


@pytest.mark.parametrize(
    "adapter", [ADAPTER, with_status(ADAPTER, history=[], candidate=REVISION)], ids=["old", "new"]
)
def test_a_revision_keeps_all_that_it_is_made_of_and_no_more(store, adapter):
    kept = store.kept(adapters=[adapter])
    assert kinds(kept) == NEEDED
    assert [item.name for item in kept if item.kind == "models"] == [BUILD.model]
    assert kinds(store.due(adapters=[adapter])) == {"models", "artifacts"}


def test_a_model_is_kept_before_status_names_it(store):
    coming = with_status(ADAPTER, history=[], candidate=REVISION.replace(builds=[]))
    assert {BUILD.model, ARTIFACT} <= {item.name for item in store.kept(adapters=[coming])}


def test_a_base_keeps_its_snapshots_and_a_replica_what_it_has_loaded(store):
    assert kinds(store.kept(bases=[BASE])) == {"bases"}
    assert [e.name for e in store.kept(loaded=Loaded(frozenset({BUILD.model})))] == [BUILD.model]
    assert kinds(store.due(loaded=Loaded(unread_pods=("a",)))) == NEEDED - {"models"}


def test_only_a_pool_with_another_store_takes_an_adapter_out_of_the_count(store):
    moved = with_status(ADAPTER, pool="other")
    other = POOL.to_json() | {"metadata": {"name": "other"}}
    other["spec"]["store"]["uri"] = "s3://models/other"
    assert kinds(store.kept(adapters=[moved])) == NEEDED
    pools = [TritonPool.model_validate(other)]
    assert store.kept(adapters=[moved], pools=pools) == []
    away = BASE.replace(spec=BASE.spec.replace(pool="other"))
    assert kinds(store.kept(bases=[away], pools=pools)) == {"bases"}


@pytest.mark.parametrize(
    ("policy", "kept"), [("Delete", set()), ("Retain", NEEDED), ("Orphan", NEEDED)]
)
def test_the_deletion_policy_decides_what_outlasts_an_adapter(store, policy, kept):
    spec = ADAPTER.spec.replace(deletion_policy=policy)
    retention = retention_of(ADAPTER.replace(spec=spec))
    assert kinds(store.kept(retained=filter(None, [retention]))) == kept


def test_the_grace_period_counts_from_the_last_use(store):
    first = store.garbage()
    assert not any(each.is_due(START) for each in first)
    assert next_due(first, START) == START + DAY
    later = START + DAY
    assert all(each.is_due(later) for each in store.garbage(marks_of(first), later))

    marks = marks_of(store.garbage(marks_of(first), START + DAY / 2, adapters=[ADAPTER]))
    due = [each.item.name for each in store.garbage(marks, later) if each.is_due(later)]
    assert due
    assert not {BUILD.model, ARTIFACT, export_key(RECIPE)} & set(due)


def test_a_mark_does_not_count_for_what_was_written_after_it(store):
    marks = marks_of(store.garbage())
    store.written = START + DAY / 2
    assert next_due(store.garbage(marks, START + DAY), START + DAY) == store.written + DAY


def test_an_export_stays_as_long_as_an_artifact_points_into_it(store):
    marks = {e.item.id: START - DAY for e in store.garbage() if e.item.name != ARTIFACT}
    (export,) = [each for each in store.garbage(marks) if each.item.kind == "exports"]
    assert "refers to it" in export.held

    del store.records[layout.manifest_key("exports", export_key(RECIPE))]
    assert "exports" in kinds(store.kept(adapters=[ADAPTER]))


def test_what_refers_to_something_goes_before_it(store):
    order = list(dict.fromkeys(item.kind for item in store.due()))
    assert order[:3] == ["models", "artifacts", "exports"]


def test_an_upload_is_abandoned_once_no_job_may_be_writing_it(store):
    folder = layout.upload_folder("artifacts", ARTIFACT, "0" * 12)
    store.keys.add(f"{folder}/files/model.onnx")
    store.open_uploads.append(OpenUpload(f"{folder}/files/big", "id", START))
    loose, step = (
        {f"{folder}/", f"{folder}/files/big?id"},
        BuildStep(recipe=RECIPE, target=BUILD.target),
    )

    assert loose <= {item.id for item in store.kept(jobs=[job(step)])}
    assert kinds(store.kept(jobs=[job(step)])) == NEEDED - {"models", "samples", "logs"}
    due = store.due(adapters=[ADAPTER], jobs=[job(step, ended=True)])
    assert loose <= {item.id for item in due}


@pytest.mark.parametrize(
    ("step", "kind"), [(INSPECT, "adapters"), (SnapshotStep(fetch=FETCH), "bases")]
)
def test_a_job_that_fetches_holds_all_that_it_could_find_without_renewing_the_grace(
    store, step, kind
):
    marks = marks_of(store.garbage(now=START - DAY))
    (held,) = [each for each in store.garbage(marks, jobs=[job(step)]) if each.item.kind == kind]
    assert (held.is_due(START), held.since) == (False, START - DAY)


@pytest.mark.parametrize("checked_before", [None, START - DAY, START + timedelta(seconds=3)])
@pytest.mark.parametrize("seconds", [1, 0, -30], ids=["later", "same second", "clock behind"])
def test_a_job_that_has_ended_holds_until_its_result_is_in_status(store, checked_before, seconds):
    waiting = with_status(ADAPTER, history=[], resolved_at=checked_before)
    name = next_inspect_job(ADAPTER.name, waiting.status)
    ended = job(INSPECT, name, ended=True, claims={ADAPTER.metadata.uid: ADAPTER.status.attempt})
    assert "adapters" not in kinds(store.due(adapters=[waiting], jobs=[ended]))
    told = with_status(waiting, resolved_at=START + timedelta(seconds=seconds))
    assert "adapters" in kinds(store.due(adapters=[told], jobs=[ended]))


def test_what_only_looks_like_ours_is_not_counted(store):
    foreign = {
        "resnet/config.pbtxt",
        "support--0123456789ab/config.pbtxt",
        "support--0123456789ab/1/model.onnx",
        f"{BUILD.model}/1/notes.txt",
        f"{BUILD.model}/2/model.onnx",
        ".triton-lora/notes.txt",
        ".triton-lora/artifacts/mine/manifest.json",
        f".triton-lora/artifacts/{ARTIFACT}/backup/files/model.onnx",
        ".triton-lora/logs/a-job/mine.log",
        f"nested/{layout.timing_cache_key('0' * 64)}",
    }
    store.keys |= foreign
    store.open_uploads = [OpenUpload(key, "id", START) for key in foreign]
    assert not foreign & {key for item in store.due() for key in (*item.keys, item.path)}


def test_half_a_copy_is_known_by_the_record_that_came_before_it(store):
    model = "support--0123456789ab"
    store.keys.add(layout.model_file_key(model, "model.onnx"))
    store.records[layout.copy_key(model)] = Copy(artifact="a", upload="u", files=["model.onnx"])
    (item,) = [each for each in store.due() if each.name == model]
    assert (item.keys, item.record) == ((f"{model}/1/model.onnx",), None)


def test_a_folder_without_a_copy_record_is_left_alone(store):
    del store.records[layout.copy_key(BUILD.model)]
    assert BUILD.model not in {item.name for item in store.due()}


def test_a_record_of_a_later_release_protects_its_files_and_what_it_may_refer_to(store):
    store.records[layout.manifest_key("artifacts", ARTIFACT)] = TOO_NEW
    store.records[layout.publication_key(BUILD.model)] = TOO_NEW
    assert not {ARTIFACT, BUILD.model, export_key(RECIPE)} & {item.name for item in store.due()}


@pytest.mark.parametrize("key", [layout.FORMAT_KEY, layout.retention_key("default", "a", "uid")])
def test_nothing_is_judged_without_a_record_that_may_keep_anything(store, key):
    store.records[key] = TOO_NEW
    with pytest.raises(Refusal, match="later release"):
        store.due()
