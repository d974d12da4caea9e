"""Every weight file beside an adapter is merged, kept, refused, or known to be harmless."""

import argparse
import os
import pickle

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.lora.extra_files.both_ways import merge_both_ways, refusal_both_ways
from tests.lora.models import TOLERANCE, answer, error_of, load, shake, tiny, train

PEFT = "adapter_model.safetensors"
HEAD = {"v_head.summary.weight": torch.ones(1, 16), "v_head.summary.bias": torch.ones(1)}


def save(value, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({name: tensor.detach().clone() for name, tensor in value.items()}, path)
    else:
        torch.save(value, path)


def train_also(adapted, *words):
    """Moves whole tensors, which PEFT does not save, and gives them as a trainer's script does."""
    trained = {n: p for n, p in adapted.named_parameters() if any(word in n for word in words)}
    shake(trained.values())
    return trained


def merged_error(folder, model, adapted):
    return error_of(answer(load(type(model), folder / "out")), answer(adapted), answer(model))


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("trainable_params.bin", "adapter"),
        ("trainable_params.bin", f"adapter/{PEFT}"),
        ("non_lora_trainables.bin", "adapter"),
        ("anything.safetensors", "adapter"),
        ("pytorch_model.bin", "adapter"),
        ("extra/norms.pt", "adapter"),
    ],
)
def test_trained_norms_and_embedding_are_merged(name, named, llama, tmp_path):
    model, adapted = llama
    save(train_also(adapted, "norm", "embed_tokens"), tmp_path / "adapter" / name)

    assert f"Took 6 trained tensors from {name}" in merge_both_ways(tmp_path, named)
    assert merged_error(tmp_path, model, adapted) < TOLERANCE


def test_a_whole_state_dict_of_the_trainable_tensors_adds_what_peft_left_out(llama, tmp_path):
    model, adapted = llama
    factors = {name: each for name, each in adapted.named_parameters() if "lora_" in name}
    save(factors | train_also(adapted, "norm"), tmp_path / "adapter/trained.pt")

    merge_both_ways(tmp_path)

    assert merged_error(tmp_path, model, adapted) < TOLERANCE


def test_a_projector_is_merged(tmp_path):
    model = tiny("LlavaForConditionalGeneration", image_token_index=49)
    model.save_pretrained(tmp_path / "base")
    adapted = train(model, target_modules=r".*language_model.*\.q_proj")
    adapted.save_pretrained(tmp_path / "adapter")
    save(train_also(adapted, "projector"), tmp_path / "adapter/mm_projector.bin")

    merge_both_ways(tmp_path)

    inputs = {
        "input_ids": torch.tensor([[49] * 16 + [5]]),
        "pixel_values": torch.rand(1, 3, 16, 16),
    }
    models = (load(type(model), tmp_path / "out"), adapted, model)
    with torch.no_grad():
        assert error_of(*(each(**inputs).logits for each in models)) < TOLERANCE


@pytest.mark.parametrize("name", ["value_head.safetensors", "value_head.bin", "pytorch_model.bin"])
def test_a_value_head_is_kept_beside_the_merged_weights(name, llama, tmp_path):
    save(HEAD, tmp_path / "adapter" / name)

    assert "value head" in merge_both_ways(tmp_path)

    assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "adapter" / name).read_bytes()
    assert merged_error(tmp_path, *llama) < TOLERANCE


def other_layers(model):
    return peft.get_peft_model_state_dict(train(model, target_modules=["up_proj"]))


@pytest.mark.parametrize(
    ("name", "contents", "reason"),
    [
        ("mm_projector.bin", {"model.mm_projector.0.weight": torch.ones(16, 4)}, "AdapterMismatch"),
        ("head.pt", torch.nn.Linear(16, 2).state_dict(), "AdapterMismatch"),
        ("norm.pt", {"model.norm.weight": torch.ones(8)}, "AdapterMismatch"),
        ("norm.pt", {"model.norm.weight": torch.full([16], torch.nan)}, "CorruptAdapter"),
        ("norm.pt", {"model.norm.weight": torch.ones(0)}, "CorruptAdapter"),
        ("head.pt", torch.nn.Linear(16, 2), "CorruptAdapter"),
        ("head.pt", argparse.Namespace(weight=np.ones(4)), "CorruptAdapter"),
        ("prompt.pt", torch.ones(4, 16), "CorruptAdapter"),
        ("classifier.pkl", np.ones(4), "CorruptAdapter"),
        ("model.safetensors", HEAD, "AmbiguousAdapter"),
        ("second.safetensors", other_layers, "AmbiguousAdapter"),
    ],
)
def test_what_has_no_place_is_refused_by_its_name(name, contents, reason, llama, tmp_path):
    save(
        other_layers(llama[0]) if contents is other_layers else contents,
        tmp_path / "adapter" / name,
    )

    refusal = refusal_both_ways(tmp_path)

    assert refusal.reason == reason
    assert name in refusal.message


def test_two_files_that_disagree_are_refused(llama, tmp_path):
    for value, name in enumerate(["a.pt", "b.pt"]):
        save({"model.norm.weight": torch.ones(16) + value}, tmp_path / "adapter" / name)

    assert "and differ" in refusal_both_ways(tmp_path).message


def test_naming_the_file_chooses_against_another_adapter(llama, tmp_path):
    save(other_layers(llama[0]), tmp_path / "adapter/second.safetensors")

    merge_both_ways(tmp_path, f"adapter/{PEFT}")

    assert merged_error(tmp_path, *llama) < TOLERANCE


def trainers_state(folder, model, adapted):
    optimizer = torch.optim.AdamW(each for each in adapted.parameters() if each.requires_grad)
    adapted(torch.tensor([[3, 4]])).logits.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    for name in ("optimizer.pt", "adam.pt", "global_step9/mp_rank_00_model_states.pt"):
        save(optimizer.state_dict(), folder / name)
    for name in ("training_args.bin", "args.pt"):
        save(argparse.Namespace(rate=0.1), folder / name)
    save({"cpu": torch.get_rng_state(), "numpy": np.random.get_state()}, folder / "rng_state_1.pth")
    save({"last_epoch": 3}, folder / "cosine.pt")


def data(folder, model, adapted):
    samples = {"input_ids": torch.ones(1, 4, dtype=torch.long), "logits": torch.ones(1, 4, 50)}
    save(samples, folder / "samples.safetensors")
    save(torch.ones(3), folder / "class_weights.pt")
    np.save(folder / "class_weights.npy", np.ones(3))
    (folder / "label_encoder.pkl").write_bytes(pickle.dumps(["no", "yes"]))


def other_saves(folder, model, adapted):
    tensors = load_file(folder / PEFT)
    for name in ("adapter_model.bin", "best.pt", "ema.safetensors", f"checkpoint-5/{PEFT}"):
        save({key: tensor * 2 for key, tensor in tensors.items()}, folder / name)
    save(train_also(train(model), "norm"), folder / "checkpoint-5/trainable_params.bin")
    train(model, target_modules=["up_proj"]).save_pretrained(folder / "reference")


def whole_models(folder, model, adapted):
    save(adapted.state_dict(), folder / "pytorch_model.bin")
    save({"state_dict": model.state_dict(), "epoch": 3}, folder / "last.ckpt")
    model.save_pretrained(folder / "merged")
    model.save_pretrained(folder / "sharded", max_shard_size="5KB")
    for path in (folder / "sharded").glob("model*"):
        path.rename(folder / path.name)


@pytest.mark.parametrize("add", [trainers_state, data, other_saves, whole_models])
def test_harmless_files_change_neither_the_merge_nor_the_digest(add, llama, tmp_path):
    model, adapted = llama
    expected = answer(adapted)
    add(tmp_path / "adapter", model, adapted)

    assert merge_both_ways(tmp_path) == ""

    assert sorted(os.listdir(tmp_path / "fetched")) == ["adapter_config.json", PEFT]
    merged = answer(load(type(model), tmp_path / "out"))
    assert error_of(merged, expected, answer(model)) < TOLERANCE
