"""How much of a base the snapshot and inspect Jobs download. On real MinIO."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.builder.jobs.conftest import ENGINE
from tests.sources.samples import fails
from triton_lora.api.recipe import LoraSupport
from triton_lora.builder.jobs import steps
from triton_lora.identity import jobs

EMBEDDING = "model.embed_tokens.weight"
RUNTIME = ENGINE.model_copy(update={"lora": LoraSupport(max_rank=4)})


def snapshot(run, **more):
    fetch, context = jobs.Fetch(source={"uri": "pvc://claim/base"}, access={}), run.context()
    return steps.snapshot(jobs.SnapshotStep(fetch=fetch, **more), context), context.scratch


def test_a_snapshot_says_its_size_and_downloads_nothing_without_room(run):
    short, scratch = snapshot(run, room=1000)
    assert short.digest is None
    assert not [path for path in scratch.rglob("*") if path.is_file()]

    stored, scratch = snapshot(run, room=short.needs_room)
    weights = load_file(run.volume / "base/model.safetensors")
    assert stored.parameters == sum(each.numel() for each in weights.values())
    assert stored.size == short.needs_room == sum(e.stat().st_size for e in scratch.glob("base/*"))

    completed, _ = snapshot(run, room=1000, completes=stored.digest)
    assert (completed.size, completed.parameters) == (stored.size, stored.parameters)


@pytest.mark.parametrize("layout", ["one file", "shards", "pickle"])
def test_a_saved_embedding_is_compared_without_the_rest_of_the_base(run, layout, monkeypatch):
    base, adapter = run.volume / "base", run.volume / "adapter/adapter_model.safetensors"
    weights = load_file(base / "model.safetensors")
    if layout == "shards":
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model.save_pretrained(base / "shards", max_shard_size="100KB")
        shutil.copytree(base / "shards", base, dirs_exist_ok=True)
        shutil.rmtree(base / "shards")
    elif layout == "pickle":
        torch.save(weights, base / "pytorch_model.bin")
    if layout != "one file":
        (base / "model.safetensors").unlink()
    digest, bucket, whole = run.snapshot("base"), run.store.bucket, set()
    download = bucket.download

    def noted(key, *rest):
        whole.add(key.rpartition(".")[2] if "/bases/" in key else "json")
        download(key, *rest)

    def inspect(embedding):
        save_file(load_file(adapter) | {f"base_model.model.{EMBEDDING}": embedding}, adapter)
        return run.inspect(digest, RUNTIME, "Runtime")[1]

    monkeypatch.setattr(bucket, "download", noted)
    assert inspect(weights[EMBEDDING]).fit.task == "causal-lm"
    weights[EMBEDDING][-1, -1] += 1
    with fails("NeedsMerging", EMBEDDING):
        inspect(weights[EMBEDDING])
    assert whole == ({"json", "bin"} if layout == "pickle" else {"json"})
