import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triton_lora.api.adapter import check_name
from triton_lora.diffusers.manifests import adapters_in
from triton_lora.diffusers.names import PART_ENDINGS, names_for


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        ("Anime_Style_v2", "anime-style-v2"),
        ("Café  Noir (v1.5)", "cafe-noir-v1-5"),
        ("80s -- Retro", "lora-80s-retro"),
        ("triton-lora-ready", "lora-triton-lora-ready"),
    ],
)
def test_a_files_name_stays_readable(stem, name):
    assert names_for({"x": stem}) == {"x": name}


def test_a_look_alike_does_not_rename_the_file_that_has_the_very_name():
    names = names_for({"oil.safetensors": "oil", "Oil.safetensors": "Oil"})

    assert names["oil.safetensors"] == "oil" != names["Oil.safetensors"]


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.text(max_size=60) | st.sampled_from(["a", "A", "a-text", "a text 2", "水彩"])))
def test_all_names_and_their_parts_are_valid_and_differ(stems):
    names = names_for({f"{number}/{stem}": stem for number, stem in enumerate(stems)})
    every = [name + ending for name in names.values() for ending in ("", *PART_ENDINGS.values())]

    assert len(set(every)) == 3 * len(stems)
    for name in every:
        check_name(name)


def test_a_folder_as_people_keep_it():
    listing = [
        *("Oil.safetensors", "Oil.ckpt", "Oil.png", "Oil.civitai.info", "._Oil.safetensors"),
        *("Oil-000003.safetensors", "people/Ada.safetensors", "people/Ada_emb.safetensors"),
        *("run/pytorch_lora_weights.safetensors", "run/checkpoint-5/pytorch_lora_weights.bin"),
        *("peft/unet/adapter_model.bin", "peft/text_encoder/adapter_model.bin", "pack.tar.gz"),
    ]

    assert dict(adapters_in(listing)) == {
        "Oil.safetensors": "Oil",
        "Oil-000003.safetensors": "Oil-000003",
        "people/Ada.safetensors": "Ada",
        "run": "run",
        "peft": "peft",
        "pack.tar.gz": "pack",
    }


@pytest.mark.parametrize("stray", ["", "checkpoint-500/", "unet/"])
def test_a_trainers_file_among_the_styles_hides_none_of_them(stray):
    files = ["Anime.safetensors", "Oil.safetensors", f"{stray}pytorch_lora_weights.safetensors"]

    assert sorted(dict(adapters_in(files))) == sorted(files)
