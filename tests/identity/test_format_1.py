"""What a cluster stored in format 1 must open whole, and go on serving. Never edit those files."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.crds import KINDS
from triton_lora.api.pool import TritonPool
from triton_lora.builder.onnx.description import Description
from triton_lora.decide.adapter import decide_adapter
from triton_lora.decide.base import decide_base
from triton_lora.decide.observation import (
    AdapterObservation,
    BaseObservation,
    JobView,
    LoadedModels,
    PoolView,
    ReplicaView,
)
from triton_lora.errors import Refusal
from triton_lora.identity.jobs import JobResult
from triton_lora.identity.keys import artifact_key, export_key, model_digest, revision_id
from triton_lora.identity.layout import manifest_key, publication_key
from triton_lora.identity.manifests import (
    Artifact,
    BaseBundle,
    Bundle,
    Copy,
    Marks,
    Owner,
    Publication,
    Record,
    Retention,
)
from triton_lora.identity.names import revision_model
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.verification.probes import Probes, is_conclusive
from triton_lora.verification.samples import samples_from_bytes

FOLDER = Path(__file__).with_name("format-1")
RECORDS = json.loads((FOLDER / "records.json").read_text())
MODELS = {"artifacts": Artifact, "bases": BaseBundle, "models": Publication, "format.json": Record}


def stored(kind):
    return json.loads((FOLDER / f"{kind.kind}.json").read_text())


def opened(kind):
    return kind.model_validate(stored(kind))


def keeps(new, old):
    """Later releases may add to it."""
    if isinstance(old, dict):
        return all(key in new and keeps(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(keeps, new, old))
    return new == old


@pytest.mark.parametrize("kind", KINDS)
def test_a_resource_opens_whole(kind):
    assert all(keeps(opened(kind).to_json()[p], stored(kind)[p]) for p in ("spec", "status"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_resource_opens_whole_after_an_aborted_rollout(kind):
    found = json.loads((FOLDER / "aborted-rollout.json").read_text())[kind.kind]
    again = kind.model_validate(found).to_json()
    assert all(keeps(again[part], found[part]) for part in ("spec", "status"))


def test_the_records_of_the_clean_up_open_whole():
    models = {"copies": Copy, "owners": Owner, "retained": Retention, "unused": Marks}
    records = json.loads((FOLDER / "cleanup-records.json").read_text())
    assert {key.split("/")[1] for key in records} == set(models)
    for key, record in records.items():
        model = models[key.split("/")[1]]
        assert keeps(model.from_bytes(json.dumps(record).encode(), key).to_json(), record), key


def test_every_record_opens_whole():
    for key, record in RECORDS.items():
        model = MODELS.get(key.split("/")[1], Bundle)
        assert keeps(model.from_bytes(json.dumps(record).encode(), key).to_json(), record), key


@pytest.mark.parametrize(
    ("name", "model"), [("export.json", Description), ("index.json", BaseIndex)]
)
def test_the_descriptions_of_a_base_open_whole(name, model):
    text = (FOLDER / name).read_text()
    again = model.model_validate_json(text).model_dump_json(by_alias=True)
    assert keeps(json.loads(again), json.loads(text))


def test_probes_and_samples_open():
    assert is_conclusive(Probes.from_bytes((FOLDER / "probes.safetensors").read_bytes()))
    (sample,) = samples_from_bytes((FOLDER / "samples.safetensors").read_bytes())
    assert (set(sample.inputs), set(sample.expected)) == (
        {"input_ids", "attention_mask"},
        {"logits"},
    )


def test_the_same_recipe_leads_to_the_same_places():
    revision = opened(LoraAdapter).status.current
    recipe, build = revision.recipe, revision.builds[0]
    key = artifact_key(recipe, build.target)
    assert revision_id(recipe, revision.serving, revision.samples) == revision.id
    assert revision_model("support", model_digest(revision.id, key, build.upload)) == build.model
    assert RECORDS[manifest_key("artifacts", key)]["upload"] == build.upload
    assert RECORDS[publication_key(build.model)]["artifact"] == key
    assert manifest_key("exports", export_key(recipe)) in RECORDS
    assert manifest_key("samples", revision.samples.key) in RECORDS


def test_a_later_operator_stays_ready_and_only_looks_at_the_stored_files_again():
    pool, base, adapter = map(opened, (TritonPool, BaseModel, LoraAdapter))
    build, now = adapter.status.current.builds[0], datetime.now(UTC)
    replicas = [
        ReplicaView(each.pod, each.incarnation, each.address, build.target, pod_ready=True)
        for each in adapter.status.replicas
    ]
    view, loaded_models = (
        PoolView(pool, replicas),
        {e.pod: LoadedModels(build.model) for e in replicas},
    )

    recipe = adapter.status.current.recipe

    first = decide_base(BaseObservation(base, view), now)
    (run,) = first.jobs
    assert (first.state.kind, run.request.step.completes) == ("ready", recipe.base)
    done = {run.name: JobView(run.name, "", JobResult(digest=recipe.base))}
    status = decide_base(BaseObservation(base, view, done), now).status
    base = base.replace(status=status)

    # Its source is not read until an admin has allowed the prefix.
    decision = decide_adapter(AdapterObservation(adapter, base, view, loaded_models), now)
    (run,) = decision.jobs
    assert (decision.state.kind, decision.actions) == ("ready", ())
    assert run.request.step.fetch.allowed == run.request.step.completion.allowed == []

    allowing = stored(TritonPool)
    allowing["spec"]["allowedSources"] = [{"prefix": "s3://adapters/"}]
    view = PoolView(TritonPool.model_validate(allowing), replicas)
    adapter = adapter.replace(status=decision.status)
    decision = decide_adapter(AdapterObservation(adapter, base, view, loaded_models), now)
    (run,) = decision.jobs
    assert (decision.state.kind, decision.actions) == ("ready", ())
    assert (run.request.step.pinned, run.request.step.base) == (recipe.adapter, recipe.base)


@pytest.mark.parametrize(
    ("data", "reason"), [(b'{"format": 2}', "StoreFormatTooNew"), (b'{"form', "StoreCorrupt")]
)
def test_a_record_that_cannot_be_read_says_why(data, reason):
    with pytest.raises(Refusal) as caught:
        Bundle.from_bytes(data, "manifest.json")
    assert caught.value.reason == reason
