"""The readers agree with torch and safetensors, and meet any damage with a refusal."""

import argparse
import contextlib
import io
import pickle
from random import Random

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from triton_lora.errors import Refusal
from triton_lora.lora.formats.dtypes import decode, encode
from triton_lora.lora.formats.files import open_weights
from triton_lora.lora.formats.tensors import MAX_HEADER_BYTES

quick = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

GRID = torch.arange(24.0).reshape(2, 3, 4)
HEAD = torch.nn.Linear(4, 2)
TENSORS = {
    "half": GRID.half(),
    "brain": GRID.bfloat16(),
    "double": GRID.double(),
    "permuted": GRID.permute(2, 0, 1),
    "slice": GRID[1, 1:, ::2],
    "parameter": torch.nn.Parameter(GRID[1]),
    "scalar": torch.tensor(3),
    "nothing": torch.ones(0, 2),
}


def pickled(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


FILES = {
    "safetensors": safetensors.torch.save({k: v.contiguous().clone() for k, v in TENSORS.items()}),
    "zip": pickled(TENSORS),
    "legacy": pickled(TENSORS, _use_new_zipfile_serialization=False),
    "protocol-4": pickled({"model": TENSORS, "step": 7}, pickle_protocol=4),
}


def read(data, folder):
    (folder / "weights").write_bytes(data)
    file = open_weights(folder / "weights", "CorruptAdapter")
    return {name: tensor.read() for name, tensor in file.tensors.items()}


@pytest.mark.parametrize("kind", FILES)
def test_every_type_and_view_is_read_as_saved(kind, tmp_path):
    found = {name: torch.tensor(values) for name, values in read(FILES[kind], tmp_path).items()}

    torch.testing.assert_close(found, {k: v.detach().float() for k, v in TENSORS.items()})


@pytest.mark.parametrize(
    ("saved", "names"),
    [
        ({"epoch": 1, "model_state_dict": {"a": GRID}, "loss": GRID[0, 0, 0]}, ["a"]),
        ({"state_dict": {"a": GRID}, "optimizer": {"state": {0: {"exp_avg": GRID}}}}, ["a"]),
        ({"unet": {"a": GRID}, "text_encoder": {"b": GRID}}, ["unet.a", "text_encoder.b"]),
        (
            {"state_dict": {"a": GRID}, "text_encoder_state_dict": {"b": GRID}},
            ["a", "text_encoder.b"],
        ),
        ({"unet_lora_layers": {"unet.a": GRID}, "args": {"rank": 4}}, ["unet.a"]),
        ({"lora": {"a": GRID}, "score": GRID[0, 0, 0], "scores": {"f1": GRID[0]}}, ["a"]),
        ({"lora": {"a": GRID}, "loss": torch.nn.NLLLoss(GRID[0, 0]).state_dict()}, ["a"]),
    ],
)
def test_a_training_checkpoint_gives_all_its_weights_and_nothing_else(saved, names, tmp_path):
    assert list(read(pickled(saved), tmp_path)) == names


@quick
@given(kind=st.sampled_from(sorted(FILES)), share=st.floats(0, 0.99))
def test_truncated_file_is_refused(kind, share, tmp_path):
    with pytest.raises(Refusal):
        read(FILES[kind][: int(len(FILES[kind]) * share)], tmp_path)


@quick
@given(kind=st.sampled_from(sorted(FILES)), random=st.integers().map(Random))
def test_damaged_file_is_refused_or_stays_within_its_bytes(kind, random, tmp_path):
    data = bytearray(FILES[kind])
    for _ in range(random.randint(1, 3)):
        data[random.randrange(len(data))] = random.randrange(256)

    with contextlib.suppress(Refusal):
        assert all(values.size < len(data) for values in read(data, tmp_path).values())


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("dump", [pickled, pickle.dumps])
def test_pickle_runs_no_code(dump, tmp_path):
    with pytest.raises(Refusal, match=r"needs .*open, and pickles are loaded weights-only"):
        read(dump({"weight": CreatesFile(tmp_path / "ran")}), tmp_path)

    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "is a web page"),
        ((MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{}", "the limit is"),
        (b'\x0f\0\0\0\0\0\0\0{"a":{},"a":{}}', "a is in it twice"),
        (pickled(argparse.Namespace()), "argparse.Namespace"),
        (pickled([GRID]), "no state dict"),
        (pickled({"model": TENSORS, "ema": TENSORS}), "tensors under 'ema'"),
        (pickled({"model": TENSORS, "lora": TENSORS}), "tensors under 'lora'"),
        (pickled({"model": TENSORS, "extra": [{"deep": GRID}]}), "tensors under 'extra'"),
        (pickled({"lora": TENSORS, "score": HEAD.state_dict()}), "tensors under 'score'"),
        (pickled({"lora": TENSORS, "score": HEAD.weight}), "tensors under 'score'"),
        (pickled({"lora": TENSORS, "score.bias": HEAD.bias}), "tensors under 'score.bias'"),
        (pickled({"lora": TENSORS, "timestep_proj": HEAD.state_dict()}), "under 'timestep_proj'"),
        (pickled({"vast": torch.ones(1).expand(2**20, 2**20)}), "vast is larger than its storage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_says_what_the_file_is(data, cause, tmp_path):
    with pytest.raises(Refusal, match=cause):
        read(data, tmp_path)


@pytest.mark.parametrize(("dtype", "torch_type"), [("F16", torch.half), ("BF16", torch.bfloat16)])
def test_rounding_is_torchs_on_and_beside_every_tie(dtype, torch_type):
    steps = np.arange(2**20, dtype=np.uint32) << 12
    values = np.concatenate([steps, steps + 1, steps - 1]).view(np.float32)
    expected = torch.tensor(values).to(torch_type).float().numpy()
    finite = np.isfinite(expected)

    rounded = decode(encode(values[finite], dtype, "weight"), dtype)

    assert np.array_equal(rounded.view(np.uint32), expected[finite].view(np.uint32))
    smallest_overflow = np.abs(values[np.isinf(expected)]).min()
    for value in (smallest_overflow, -smallest_overflow, np.nan):
        with pytest.raises(Refusal, match=f"weight is not finite in {dtype}"):
            encode(np.array([1, value], np.float32), dtype, "weight")
