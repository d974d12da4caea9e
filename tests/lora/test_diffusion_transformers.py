"""Flux, SD3 and Wan under their original names, beside diffusers' own checkpoint converters."""

import json

import diffusers
import pytest
import torch
import transformers
from diffusers.loaders import lora_conversion_utils, single_file_utils
from safetensors.torch import load_file, save_file

from tests.lora.diffusion import kohya_keys, tiny_unet, with_kohya
from tests.lora.models import TOLERANCE, VOCABULARY, answer, error_of, load, merge, tiny
from triton_lora.errors import Refusal
from triton_lora.lora.companions import add_tokens
from triton_lora.lora.translation.diffusion import ORIGINAL_NAMES

_HEADS = {"attention_head_dim": 8, "num_attention_heads": 2, "in_channels": 4}
_FLUX = {**_HEADS, "num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 12}
MODELS = {
    "FluxTransformer2DModel": (
        "convert_flux_transformer_checkpoint_to_diffusers",
        _FLUX | {"pooled_projection_dim": 6, "guidance_embeds": True, "axes_dims_rope": (2, 2, 4)},
    ),
    "Flux2Transformer2DModel": (
        "convert_flux2_transformer_checkpoint_to_diffusers",
        _FLUX | {"axes_dims_rope": (2, 2, 2, 2)},
    ),
    "SD3Transformer2DModel": (
        "convert_sd3_transformer_checkpoint_to_diffusers",
        _HEADS
        | {"num_layers": 2, "caption_projection_dim": 16, "dual_attention_layers": (0,)}
        | {"joint_attention_dim": 12, "pooled_projection_dim": 6, "pos_embed_max_size": 4},
    ),
    "WanTransformer3DModel": (
        "convert_wan_transformer_to_diffusers",
        _HEADS
        | {"num_layers": 1, "ffn_dim": 20, "text_dim": 12, "image_dim": 6, "added_kv_proj_dim": 16},
    ),
}
KEYS = {
    "kohya": lambda name: (f"lora_unet_{name.replace('.', '_')}", "lora_down", "lora_up"),
    "comfy": lambda name: (f"diffusion_model.{name}", "lora_A", "lora_B"),
    "bare": lambda name: (name, "lora_A.default", "lora_B.default"),
}


class Checkpoint(dict):
    """The converters take out every tensor of a model, and an adapter changes only some."""

    def __missing__(self, key):
        return torch.zeros(42, 42)

    def pop(self, key):
        return super().pop(key, torch.zeros(42))


def save_transformer(class_name, folder):
    torch.manual_seed(0)
    model = getattr(diffusers, class_name)(**MODELS[class_name][1])
    model.save_pretrained(folder)
    return model


def original_shapes(model):
    """Only the names and sizes are ours. Where each row goes is left to diffusers."""
    state, shapes = model.state_dict(), {}
    for name, paths in ORIGINAL_NAMES[type(model).__name__].items():
        for number in "01":
            found = [state.get(f"{path}.weight") for path in paths.replace("#", number).split()]
            if "processor" not in name and None not in found:
                shapes[name.replace("#", number)] = (sum(map(len, found)), *found[0].shape[1:])
    return shapes


def converted(model, deltas, monkeypatch):
    # The converter for Flux splits by the sizes of the published model.
    split = torch.Tensor.split
    monkeypatch.setattr(
        torch, "split", lambda t, sizes, dim: split(t, [len(t) * s // sum(sizes) for s in sizes])
    )
    convert = getattr(single_file_utils, MODELS[type(model).__name__][0])
    return {name: delta for name, delta in convert(Checkpoint(deltas)).items() if delta.any()}


def assert_changes(folder, model, expected):
    before, after = model.state_dict(), load_file(folder / "diffusion_pytorch_model.safetensors")
    changes = {name: after[name] - before[name] for name in after}
    changes = {name: change for name, change in changes.items() if change.any()}
    torch.testing.assert_close(changes, expected)


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("class_name", MODELS)
def test_original_names_go_where_diffusers_puts_them(class_name, keys, tmp_path, monkeypatch):
    model = save_transformer(class_name, tmp_path / "base")
    file, deltas = {}, {}
    for name, (rows, *others) in original_shapes(model).items():
        key, down_name, up_name = KEYS[keys](name)
        if not others:
            file[f"{key}.diff"] = deltas[f"{name}.weight"] = torch.randn(rows)
            continue
        down, up = torch.randn(2, *others), torch.randn(rows, 2, *[1] * (len(others) - 1))
        file |= {f"{key}.{down_name}.weight": down, f"{key}.{up_name}.weight": up}
        file[f"{key}.alpha"] = torch.tensor(1.0)
        deltas[f"{name}.weight"] = 0.5 * (up.flatten(1) @ down.flatten(1)).view(rows, *others)
        if class_name != "Flux2Transformer2DModel":
            file[f"{key}.diff_b"] = deltas[f"{name}.bias"] = torch.randn(rows)
    save_file(file, tmp_path / "adapter")

    merge(tmp_path)

    expected = converted(model, deltas, monkeypatch)
    assert_changes(tmp_path / "out", model, expected)
    linear = {n for n, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    assert {n for n in linear if f"{n}.weight" not in expected} <= {"context_embedder"}


def test_lokr_on_a_fused_layer(tmp_path, monkeypatch):
    model = save_transformer("FluxTransformer2DModel", tmp_path / "base")
    outer, inner, key = torch.randn(2, 2), torch.randn(56, 8), "lora_unet_single_blocks_0_linear1"
    save_file({f"{key}.lokr_w1": outer, f"{key}.lokr_w2": inner}, tmp_path / "adapter")

    merge(tmp_path)

    deltas = {"single_blocks.0.linear1.weight": torch.kron(outer, inner)}
    deltas["double_blocks.0.img_mod.lin.weight"] = torch.zeros(1)
    assert_changes(tmp_path / "out", model, converted(model, deltas, monkeypatch))


def test_xlabs_file_is_what_diffusers_makes_of_it(tmp_path):
    model = save_transformer("FluxTransformer2DModel", tmp_path / "base")
    sizes = {f"double_blocks.0.processor.qkv_lora{n}": (48, 16) for n in "12"}
    sizes |= {f"double_blocks.0.processor.proj_lora{n}": (16, 16) for n in "12"}
    sizes["single_blocks.0.processor.qkv_lora"] = (48, 16)
    sizes["single_blocks.0.processor.proj_lora"] = (16, 80)
    file = {f"{key}.down.weight": torch.randn(2, size[1]) for key, size in sizes.items()}
    file |= {f"{key}.up.weight": torch.randn(size[0], 2) for key, size in sizes.items()}
    save_file(file, tmp_path / "adapter")

    merge(tmp_path)

    factors = lora_conversion_utils._convert_xlabs_flux_lora_to_diffusers(file)
    expected = {
        key.removeprefix("transformer.").replace(".lora_B", ""): up
        @ factors[key.replace("_B", "_A")]
        for key, up in factors.items()
        if "lora_B" in key
    }
    assert_changes(tmp_path / "out", model, expected)


def kohya_pair(key, rows, columns):
    return {
        f"{key}.lora_down.weight": torch.randn(2, columns),
        f"{key}.lora_up.weight": torch.randn(rows, 2),
    }


def test_kohyas_components_of_flux(tmp_path):
    save_transformer("FluxTransformer2DModel", tmp_path / "base/transformer")
    encoder = tiny("T5EncoderModel")
    encoder.save_pretrained(tmp_path / "base/text_encoder_2")
    (tmp_path / "base/model_index.json").write_text("{}")
    adapted, file = with_kohya(encoder, kohya_keys(encoder, "lora_te3_"))
    save_file(file | kohya_pair("lora_unet_single_blocks_0_linear2", 16, 80), tmp_path / "adapter")

    assert list(merge(tmp_path, skip_components=["transformer"]).plans) == ["text_encoder_2"]

    merged = load(type(encoder), tmp_path / "out/text_encoder_2")
    assert error_of(answer(merged), answer(adapted), answer(encoder)) < TOLERANCE


def test_kohyas_keys_do_not_choose_between_wans_two_transformers(tmp_path):
    for name in ("transformer", "transformer_2"):
        save_transformer("WanTransformer3DModel", tmp_path / "base" / name)
    (tmp_path / "base/model_index.json").write_text("{}")
    save_file(kohya_pair("lora_unet_blocks_0_self_attn_q", 16, 16), tmp_path / "adapter")

    with pytest.raises(Refusal, match="transformer or transformer_2"):
        merge(tmp_path)


def test_fused_layer_of_another_width_is_refused(tmp_path):
    save_transformer("FluxTransformer2DModel", tmp_path / "base")
    save_file(kohya_pair("lora_unet_double_blocks_0_img_attn_qkv", 60, 16), tmp_path / "adapter")

    with pytest.raises(Refusal, match="the base has 48 outputs"):
        merge(tmp_path)


def save_tokenizer(folder, as_published):
    words = ["a", "a</w>", *map(str, range(VOCABULARY - 4)), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    if as_published:
        (folder / "tokenizer.json").unlink()
        (folder / "vocab.json").write_text(json.dumps(vocabulary))
        (folder / "merges.txt").write_text("#version: 0.2\n")


@pytest.mark.parametrize("as_published", [True, False])
def test_added_tokens_are_those_of_the_tokenizers_own_method(as_published, tmp_path):
    save_tokenizer(tmp_path, as_published)
    tokens, prompt = ["Style", "Style_1", "<s1>"], "a Style Style_1 <s1> a"
    expected = transformers.CLIPTokenizer.from_pretrained(tmp_path)
    expected.add_tokens(tokens)

    add_tokens(tmp_path, tokens, VOCABULARY)

    found = transformers.CLIPTokenizer.from_pretrained(tmp_path)
    assert found(prompt).input_ids == expected(prompt).input_ids
    assert found.convert_tokens_to_ids(tokens[-1]) == VOCABULARY + 2


@pytest.mark.parametrize(
    ("token", "first_id", "cause"), [("a", VOCABULARY, "has already"), ("new", 64, "has 50 tokens")]
)
def test_tokens_that_would_get_other_ids_are_refused(token, first_id, cause, tmp_path):
    save_tokenizer(tmp_path, as_published=False)

    with pytest.raises(Refusal, match=cause):
        add_tokens(tmp_path, [token], first_id)


@pytest.fixture
def bundle(tmp_path):
    """Saves a pipeline, and a LoRA for it with the given tensors inside."""
    unet = tiny_unet()
    unet.save_pretrained(tmp_path / "base/unet")
    tiny("CLIPTextModel").save_pretrained(tmp_path / "base/text_encoder")
    save_tokenizer(tmp_path / "base/tokenizer", as_published=False)
    (tmp_path / "base/model_index.json").write_text(
        '{"tokenizer": ["transformers", "CLIPTokenizer"]}'
    )
    _, file = with_kohya(unet, {"conv_in": "lora_unet_conv_in"})
    return lambda tensors, header=None: save_file(file | tensors, tmp_path / "adapter", header)


def test_bundled_rows_are_appended_to_the_embedding(bundle, tmp_path):
    rows = torch.randn(4, 16)
    tensors = {
        "<s1>": rows[0].clone(),
        "bundle_emb.oil.v2.clip_l": rows[1:3].clone(),
        "bundle_emb.pen.string_to_param.*": rows[3:].clone(),
    }
    bundle(tensors, {"<s1>": "<embed>"})

    assert "<s1> oil.v2 oil.v2_1 pen" in " ".join(merge(tmp_path).notes)

    base, merged = (
        load(transformers.CLIPTextModel, tmp_path / each / "text_encoder").get_input_embeddings()
        for each in ("base", "out")
    )
    assert torch.equal(merged.weight, torch.cat([base.weight, rows]))


@pytest.mark.parametrize(
    ("key", "width", "cause"),
    [
        ("emb_params", 16, "does not say for which token"),
        ("bundle_emb.oil.t5", 16, "--skip text_encoder_3"),
        ("bundle_emb.oil.clip_g", 16, "no such component"),
        ("bundle_emb.oil.clip_l", 20, r"shape \[2, 20\]"),
    ],
)
def test_embedding_with_no_place_is_refused(key, width, cause, bundle, tmp_path):
    bundle({key: torch.randn(2, width)})

    with pytest.raises(Refusal, match=cause):
        merge(tmp_path)
