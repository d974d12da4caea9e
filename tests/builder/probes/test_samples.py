"""A user's samples, as people save them, put to right and wrong models."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

from tests.builder.tiny_models import TEXT, TINY_MODELS
from triton_lora.api.recipe import EngineSettings
from triton_lora.builder.probes.samples import read_samples
from triton_lora.builder.tasks import task_definition
from triton_lora.errors import Refusal
from triton_lora.identity.signature import Signature, TensorSpec
from triton_lora.verification.probes import Probe, judge
from triton_lora.verification.samples import (
    judge_sample,
    require_sendable,
    samples_from_bytes,
    samples_to_bytes,
)

INPUTS = task_definition("text-classification").inputs(TEXT, EngineSettings())
IDS = {"input_ids": [[5, 6]], "attention_mask": [[1, 1]]}
LOGITS = {"logits": [[0.5, -1]]}


def read(path, data, max_batch_size=8):
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return samples_from_bytes(samples_to_bytes(read_samples(path, INPUTS, max_batch_size)))


def check(samples, built, infer):
    require_sendable(samples, built.signature)
    for number, sample in enumerate(samples, start=1):
        judge_sample(number, sample, infer(sample.inputs), 0.02, built.probes)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_only_samples_reveal_a_wrong_base_of_the_same_shape(builds, tmp_path, precision):
    tiny, right = TINY_MODELS["text-classification"], builds.train("text-classification")
    torch.manual_seed(7)
    tiny.new_base().save_pretrained(other := tmp_path / "other")
    sample = tiny.write_adapter(other, tmp_path / "adapter")

    def verify(trained):
        tensors = trained.sample.inputs | trained.sample.outputs
        samples = read(tmp_path / "samples", safetensors.numpy.save(tensors), max_batch_size=2)
        built = builds.build(trained, precision=precision)
        infer = builds.serve(built)
        answers = [infer(each.inputs) for each in built.probes.requests]
        assert judge(built.probes, answers).conclusive
        check(samples, built, infer)

    verify(right)
    with pytest.raises(Refusal, match=r"logits of sample 1 is off by \d+"):
        verify(replace(right, adapter=tmp_path / "adapter", sample=sample))


def test_every_way_of_saving_gives_the_same_requests(tmp_path):
    entry, path = {"inputs": IDS, "outputs": LOGITS}, tmp_path / "samples"
    tensors = {name: torch.tensor(values) for name, values in (IDS | LOGITS).items()}
    torch.save(tensors | {"logits": tensors["logits"].bfloat16()}, tmp_path / "pickle")
    files = [
        entry,
        [entry],
        entry | {"inputs": IDS | {"token_type_ids": [[0, 1]]}},
        entry | {"inputs": IDS | {"offset_mapping": [[[0, 0], [0, 3]]], "length": [2]}},
        json.dumps(entry, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(entry).encode("utf-16"),
        safetensors.numpy.save({name: each.numpy() for name, each in tensors.items()}),
        (tmp_path / "pickle").read_bytes(),
    ]
    assert len({samples_to_bytes(read(path, each)) for each in files}) == 1
    assert read(path, entry)[0].inputs["input_ids"].dtype == np.int64


@pytest.mark.parametrize(
    ("ids", "logit", "words"),
    [
        ([1.7, 2], 1, "not whole"),
        ([1e30, 2], 1, "not whole"),
        ([-3, 2], 1, "outside 0 to 95"),
        ([96, 2], 1, "outside 0 to 95"),
        ([95, 0], 1e300, "not finite"),
    ],
)
def test_numbers_that_the_model_cannot_take_or_give_are_refused(tmp_path, ids, logit, words):
    entry = {"inputs": IDS | {"input_ids": [ids]}, "outputs": {"logits": [[logit, 2]]}}
    with pytest.raises(Refusal, match=words):
        read(tmp_path / "samples", entry)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"input_ids: [1]", "neither safetensors nor JSON"),
        (b"[" * 100_000, "neither safetensors nor JSON"),
        ([], "0 rows"),
        ([{"inputs": IDS, "outputs": LOGITS}] * 257, "257 rows"),
        (IDS, "must each be"),
        ({"inputs": IDS, "outputs": {}}, "name no output"),
        ({"inputs": {"input_ids": [[1]]}, "outputs": LOGITS}, "lack attention_mask"),
        ({"inputs": IDS | {"input_ids": [5, 6]}, "outputs": LOGITS}, "with the batch first"),
        ({"inputs": IDS | {"input_ids": [[5]]}, "outputs": LOGITS}, "a sequence of 2"),
        ({"inputs": IDS | {"input_ids": [[5] * 41]}, "outputs": LOGITS}, r"to \[256, 40\]"),
        ({"inputs": IDS | {"input_ids": [[5], [5, 6]]}, "outputs": LOGITS}, "rows of one length"),
        ({"inputs": IDS, "outputs": {"logits": [0.5, 1]}}, "a row of logits"),
        ({"inputs": IDS, "outputs": {"logits": [[None, 1]]}}, "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_samples_that_cannot_be_sent_are_refused(tmp_path, data, words):
    with pytest.raises(Refusal, match=words):
        read(tmp_path / "samples", data)


@pytest.mark.parametrize(
    ("outputs", "words"),
    [({"scores": [[1, 2]]}, "outputs are logits"), ({"logits": [[1]]}, "shape")],
)
def test_an_output_that_the_model_lacks_is_named(builds, tmp_path, outputs, words):
    built = builds.build(builds.train("text-classification"))
    samples = read(tmp_path / "samples", {"inputs": IDS, "outputs": outputs})
    with pytest.raises(Refusal, match=words):
        check(samples, built, builds.serve(built))


def test_a_small_file_cannot_ask_for_a_vast_answer():
    ids = TensorSpec(name="input_ids", datatype="INT64", dims=[-1])
    logits = TensorSpec(name="logits", datatype="FP32", dims=[-1, 50_000])
    signature = Signature(inputs=[ids], outputs=[logits], max_batch_size=8)
    short, long = (Probe({"input_ids": np.ones((8, n))}, {}, {"logits": 1}) for n in (16, 1024))
    with pytest.raises(Refusal, match="sample 2 is too long"):
        require_sendable([short, long], signature)
