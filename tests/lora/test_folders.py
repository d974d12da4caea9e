"""Which file of a trainer's output is the adapter."""

import pytest

from triton_lora.errors import Refusal
from triton_lora.lora.layouts.folders import find_adapter

PEFT = "adapter_model.safetensors"


def create(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        (PEFT, ["adapter_model.bin", "training_args.bin", f"checkpoint-9/{PEFT}"]),
        (f"checkpoint-1000/{PEFT}", [f"checkpoint-900/{PEFT}", "training_args.bin", "runs/log"]),
        (f"checkpoint-9/{PEFT}", ["checkpoint-10/optimizer.pt"]),
        ("pytorch_lora_weights.bin", ["optimizer.bin", "random_states_0.pkl"]),
        ("style.safetensors", ["style.ckpt", "._style.safetensors", "sample/1.png"]),
        ("style.safetensors", ["style-000001.safetensors", "style-step00000500.safetensors"]),
        (f"step_10/{PEFT}", [f"checkpoint-2/{PEFT}", "epoch_2/optimizer.pt"]),
        (f"download/support/{PEFT}", [f"__MACOSX/support/{PEFT}"]),
    ],
)
def test_one_adapter_among_other_files(chosen, others, tmp_path):
    create(tmp_path, [chosen, *others])

    assert [file.weights for file in find_adapter(tmp_path)] == [tmp_path / chosen]


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["cats.safetensors", "dogs.safetensors"], "AmbiguousAdapter"),
        (["style-000001.safetensors", "style-000002.safetensors"], "AmbiguousAdapter"),
        ([f"cats/{PEFT}", f"dogs/{PEFT}"], "AmbiguousAdapter"),
        ([f"epoch_2/{PEFT}", f"step_2/{PEFT}"], "AmbiguousAdapter"),
        ([f"checkpoint-2/{PEFT}", f"other/checkpoint-1/{PEFT}"], "AmbiguousAdapter"),
        ([f"unet/cats/{PEFT}", f"unet/dogs/{PEFT}", f"text_encoder/{PEFT}"], "AmbiguousAdapter"),
        ([PEFT, f"text_encoder/{PEFT}"], "AmbiguousAdapter"),
        (["adapter_config.json", "optimizer.pt"], "AdapterNotFound"),
    ],
)
def test_no_guess_among_several_or_none(names, reason, tmp_path):
    create(tmp_path, names)

    with pytest.raises(Refusal) as caught:
        find_adapter(tmp_path)

    assert caught.value.reason == reason
