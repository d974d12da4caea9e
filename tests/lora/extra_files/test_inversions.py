"""Textual inversions, against what diffusers' load_textual_inversion makes of them."""

import json
import os

import pytest
import torch
import transformers
from diffusers.loaders import TextualInversionLoaderMixin
from safetensors.torch import save_file

from tests.lora.diffusion import save_pipeline, with_kohya
from tests.lora.extra_files.both_ways import merge_both_ways, refusal_both_ways
from tests.lora.extra_files.test_side_weights import save
from tests.lora.test_diffusion_transformers import save_tokenizer
from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora.merge import prepare_merge

ROWS, OTHER_ROWS = torch.randn(2, 2, 16, generator=torch.Generator().manual_seed(0))
NUMBERED = {"<s0>": ROWS[0], "<s1>": ROWS[1]}
CLASSES = {"": transformers.CLIPTextModel, "_2": transformers.CLIPTextModelWithProjection}


class Encoder(TextualInversionLoaderMixin):
    """What a pipeline does with a prompt."""

    hf_device_map = None
    components = {}

    def __init__(self, folder, number):
        self.tokenizer = transformers.CLIPTokenizer.from_pretrained(folder / f"tokenizer{number}")
        self.text_encoder = CLASSES[number].from_pretrained(folder / f"text_encoder{number}")

    @torch.no_grad()
    def encode(self, prompt):
        prompt = self.maybe_convert_prompt(prompt, self.tokenizer)
        return self.text_encoder(**self.tokenizer(prompt, return_tensors="pt")).last_hidden_state


@pytest.fixture
def lora(tmp_path):
    """Saves a pipeline with its tokenizers, and gives the tensors of a LoRA for its UNet."""
    unet, index = save_pipeline(tmp_path / "base")["unet"], tmp_path / "base/model_index.json"
    tokenizers = {f"tokenizer{n}": ["transformers", "CLIPTokenizer"] for n in CLASSES}
    for name in tokenizers:
        save_tokenizer(tmp_path / "base" / name, as_published=name == "tokenizer")
    index.write_text(json.dumps(json.loads(index.read_text()) | tokenizers))
    (tmp_path / "adapter").mkdir()
    return with_kohya(unet, {"conv_in": "lora_unet_conv_in"})[1]


def assert_encodes(folder, embeddings, number=""):
    expected, prompt = Encoder(folder / "base", number), " a ".join(embeddings)
    for token, rows in embeddings.items():
        expected.load_textual_inversion({token: rows})
    assert torch.equal(Encoder(folder / "out", number).encode(prompt), expected.encode(prompt))


@pytest.mark.parametrize(
    ("weights", "name", "tensors", "embeddings"),
    [
        ("pytorch_lora_weights.safetensors", "out_emb.safetensors", {"clip_l": ROWS}, NUMBERED),
        ("lora.safetensors", "embeddings.pti", {"text_encoders_0": ROWS}, NUMBERED),
        ("lora.safetensors", "learned_embeds.bin", {"<oil>": ROWS}, {"<oil>": ROWS}),
        ("checkpoint-5/a.safetensors", "learned_embeds.bin", {"<oil>": ROWS}, {"<oil>": ROWS}),
        ("lora.safetensors", "lora.ti.pt", NUMBERED, NUMBERED),
    ],
)
def test_rows_in_a_file_of_their_own(weights, name, tensors, embeddings, lora, tmp_path):
    save(lora, tmp_path / "adapter" / weights)
    save(tensors, tmp_path / "adapter" / name)

    assert "adds these tokens to text_encoder" in merge_both_ways(tmp_path)

    assert_encodes(tmp_path, embeddings)


@pytest.mark.parametrize("is_bundled", [True, False])
def test_each_text_encoder_gets_its_own_rows(is_bundled, lora, tmp_path):
    rows = {"clip_l": ROWS, "clip_g": OTHER_ROWS}
    if is_bundled:
        lora |= {f"bundle_emb.oil.{name}": each for name, each in rows.items()}
    else:
        save(rows, tmp_path / "adapter/style_emb.safetensors")
    save(lora, tmp_path / "adapter/style.safetensors")
    save({"clip_l": OTHER_ROWS}, tmp_path / "adapter/unrelated_emb.safetensors")

    merge_both_ways(tmp_path, "adapter/style.safetensors")

    for number, each in zip(CLASSES, rows.values(), strict=True):
        embeddings = {"oil": each} if is_bundled else dict(zip(NUMBERED, each, strict=True))
        assert_encodes(tmp_path, embeddings, number)


@pytest.mark.parametrize(
    ("last", "earlier", "key"),
    [
        ("learned_embeds.safetensors", "learned_embeds-steps-500.safetensors", "<s0>"),
        ("out_emb.safetensors", "out_emb_checkpoint_500.safetensors", "clip_l"),
    ],
)
def test_earlier_saves_are_passed_over(last, earlier, key, lora, tmp_path):
    save(lora, tmp_path / "adapter/pytorch_lora_weights.safetensors")
    save({key: ROWS[:1]}, tmp_path / "adapter" / last)
    save({key: OTHER_ROWS[:1]}, tmp_path / "adapter" / earlier)

    merge_both_ways(tmp_path)

    assert earlier not in os.listdir(tmp_path / "fetched")
    assert_encodes(tmp_path, {"<s0>": ROWS[0]})


def test_rows_without_a_token_are_refused(lora, tmp_path):
    save(lora, tmp_path / "adapter/pytorch_lora_weights.safetensors")
    save({"emb_params": ROWS}, tmp_path / "adapter/oil.safetensors")

    assert "does not say for which token" in refusal_both_ways(tmp_path).message


def test_a_unet_alone_takes_the_adapter_only_if_the_rows_are_skipped(lora, tmp_path):
    save_file(lora, tmp_path / "adapter/style.safetensors")
    save({"clip_l": ROWS}, tmp_path / "adapter/style_emb.safetensors")
    unet, adapter = tmp_path / "base/unet", tmp_path / "adapter"

    with pytest.raises(Refusal, match="--skip text_encoder"):
        prepare_merge(unet, adapter, MergeOptions())
    notes = prepare_merge(unet, adapter, MergeOptions(skip_components=["text_encoder"])).notes
    assert notes == ["Skipped the textual inversion for text_encoder."]
