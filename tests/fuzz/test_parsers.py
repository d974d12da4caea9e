"""Whatever the input, our parsers accept it or refuse it: no crash, no hang, no memory bomb."""

import pytest
import safetensors.torch
import torch

from tests.fuzz import targets
from tests.fuzz.cage import fuzz
from tests.lora.models import tiny, train
from tests.soak import SOAK

ADAPTERS = {
    "plain": {},
    "dora": {"use_dora": True, "modules_to_save": ["lm_head"]},
    "patterned": {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {"q_proj": 3},
    },
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("fuzz"), tiny("LlamaForCausalLM")
    model.save_pretrained(folder / "base")
    for name, settings in ADAPTERS.items():
        adapted = train(model, target_modules=["q_proj", "v_proj"], **settings)
        adapted.save_pretrained(folder / f"adapter-{name}")
    tensors = safetensors.torch.load_file(folder / "adapter-plain" / targets.WEIGHTS)
    torch.save(tensors, folder / "zipped.bin")
    torch.save(tensors, folder / "legacy.bin", _use_new_zipfile_serialization=False)
    return folder


@pytest.mark.parametrize(
    ("target", "count"),
    [
        (targets.adapter_config, 400),
        (targets.safetensors_header, 400),
        (targets.adapter_tensors, 400),
        (targets.torch_pickle, 400),
        (targets.other_trainers, 400),
        (targets.files_beside, 400),
        (targets.nemo_archive, 200),
        (targets.archive, 400),
        (targets.address, 2000),
        (targets.duration_or_size, 2000),
    ],
)
@pytest.mark.parametrize("share", [0.25, pytest.param(SOAK, marks=pytest.mark.slow)])
def test_every_input_is_accepted_or_refused(sound, target, count, share):
    outcomes = fuzz(target, sound, int(count * share))
    # Or the changes would be too coarse to get past the first check, or too fine to matter.
    assert 0 < outcomes["accepted"] < outcomes.total()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "sign"),
    [
        (targets.planted_crash, "KeyError"),
        (targets.planted_hang, "in planted_hang"),
        (targets.planted_bomb, "because of the cap"),
    ],
)
def test_the_cage_catches(tmp_path, target, sign):
    with pytest.raises(AssertionError, match=sign):
        fuzz(target, tmp_path, 1)
