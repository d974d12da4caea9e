"""diffusers, kohya and LyCORIS files, each beside its unmerged forward pass."""

import copy
import shutil

import diffusers
import lycoris
import peft
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint
from safetensors.torch import save_file

from tests.lora.diffusion import kohya_keys, save_pipeline, tiny_unet, with_kohya, with_peft
from tests.lora.models import TOLERANCE, answer, error_of, load, merge, merge_error, shake, train
from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora.formats import tensors
from triton_lora.lora.merge import prepare_merge
from triton_lora.lora.translation.target import sgm_to_diffusers

FILE = "style.safetensors"
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]


@pytest.fixture(autouse=True)
def _many_blocks(monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_ELEMENTS", 200)


@pytest.fixture(scope="module")
def saved_pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    return folder, save_pipeline(folder)


@pytest.fixture
def pipeline(saved_pipeline, tmp_path):
    (tmp_path / "base").symlink_to(saved_pipeline[0])
    torch.manual_seed(0)
    return saved_pipeline[1]


@pytest.fixture
def unet(saved_pipeline, tmp_path):
    (tmp_path / "base").symlink_to(saved_pipeline[0] / "unet")
    torch.manual_seed(0)
    return saved_pipeline[1]["unet"]


def errors_in(folder, pipeline, adapted):
    return [
        error_of(answer(load(type(model), folder / name)), answer(model), answer(pipeline[name]))
        for name, model in adapted.items()
    ]


def test_diffusers_file_keeps_a_config_for_each_component(pipeline, tmp_path):
    configs = {
        "unet": peft.LoraConfig(
            r=2, lora_alpha=6, target_modules=[*ATTENTION, "conv1"], alpha_pattern={"to_v": 1}
        ),
        "text_encoder_2": peft.LoraConfig(
            r=4, lora_alpha=3, target_modules=["q_proj"], use_rslora=True, use_dora=True
        ),
    }
    adapted = {name: with_peft(pipeline[name], config) for name, config in configs.items()}
    diffusers.StableDiffusionXLPipeline.save_lora_weights(
        tmp_path / "adapter",
        **{f"{n}_lora_layers": peft.get_peft_model_state_dict(m) for n, m in adapted.items()},
        **{f"{n}_lora_adapter_metadata": config.to_dict() for n, config in configs.items()},
    )

    assert merge(tmp_path).notes == []

    assert max(errors_in(tmp_path / "out", pipeline, adapted)) < TOLERANCE
    untouched = load(type(pipeline["text_encoder"]), tmp_path / "out/text_encoder")
    assert torch.equal(answer(untouched), answer(pipeline["text_encoder"]))
    assert diffusers.DDIMScheduler.from_pretrained(tmp_path / "out", subfolder="scheduler")


def test_diffusers_model_saves_its_adapter_without_a_prefix(pipeline, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=ATTENTION)
    adapted = with_peft(pipeline["unet"], config)
    adapted.save_lora_adapter(tmp_path / "adapter")

    merge(tmp_path)

    assert max(errors_in(tmp_path / "out", pipeline, {"unet": adapted})) < TOLERANCE


@pytest.mark.parametrize("name", ["pytorch_lora_weights", "adapter_model"])
def test_a_header_outranks_a_stray_config_whatever_the_files_name(name, unet, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=ATTENTION)
    adapted = with_peft(unet, config)
    adapted.save_lora_adapter(tmp_path / "adapter", weight_name=f"{name}.safetensors")
    peft.LoraConfig(r=2, lora_alpha=16).save_pretrained(tmp_path / "adapter")

    assert merge_error(tmp_path, unet, adapted) < TOLERANCE


def test_peft_folder_for_each_component(pipeline, tmp_path):
    adapted = {}
    for name, targets in {"unet": ATTENTION, "text_encoder": ["v_proj"]}.items():
        wrapped = train(pipeline[name], target_modules=targets)
        wrapped.save_pretrained(tmp_path / "adapter" / name)
        adapted[name] = wrapped.get_base_model()

    merge(tmp_path)

    assert max(errors_in(tmp_path / "out", pipeline, adapted)) < TOLERANCE


@pytest.mark.parametrize("alpha", [None, 6])
def test_pickle_has_lost_its_alpha(alpha, unet, tmp_path):
    adapted = with_peft(unet, peft.LoraConfig(r=2, lora_alpha=alpha or 2, target_modules=ATTENTION))
    layers = diffusers.utils.convert_state_dict_to_diffusers(
        peft.get_peft_model_state_dict(adapted)
    )
    diffusers.StableDiffusionPipeline.save_lora_weights(
        tmp_path / "adapter", layers, safe_serialization=False
    )

    (note,) = merge(tmp_path, alpha=alpha).notes

    assert ("given alpha, 6" if alpha else "equals the rank") in note
    merged = load(type(unet), tmp_path / "out")
    assert error_of(answer(merged), answer(adapted), answer(unet)) < TOLERANCE


def test_early_attention_processors_beside_a_text_encoder(pipeline, tmp_path):
    unet_keys = {
        f"{path}.{name}": f"{path}.processor.{name.removesuffix('.0')}_lora"
        for path, _ in pipeline["unet"].named_modules()
        if path.endswith(("attn1", "attn2"))
        for name in ATTENTION
    }
    text = "encoder.layers.1.self_attn"
    text_keys = {
        f"{text}.out_proj": f"text_encoder.text_model.{text}.to_out_lora",
        f"{text}.v_proj": f"text_encoder.text_model.{text}.v_proj.lora_linear_layer",
    }
    adapted, file = {}, {}
    for name, keys in {"unet": unet_keys, "text_encoder": text_keys}.items():
        adapted[name], weights = with_kohya(pipeline[name], keys, alphas=[None])
        file |= {
            k.replace(".lora_down", ".down").replace(".lora_up", ".up"): v
            for k, v in weights.items()
        }
    save_file(file, tmp_path / FILE)

    merge(tmp_path, FILE)

    assert max(errors_in(tmp_path / "out", pipeline, adapted)) < TOLERANCE


def test_kohya_alphas_differ_or_are_absent_or_zero(unet, tmp_path):
    keys = kohya_keys(unet, "lora_unet_")
    adapted, file = with_kohya(unet, keys, alphas=[1.0, None, 0.0, 3, 0.5], strength=0.7)
    torch.save({"state_dict": file, "epoch": 3}, tmp_path / "style.ckpt")

    assert merge_error(tmp_path, unet, adapted, "style.ckpt", scale=0.7) < TOLERANCE


def test_linear_factors_fit_a_1x1_convolution(unet, tmp_path):
    path = "mid_block.attentions.0.proj_out"
    adapted, file = with_kohya(unet, {path: "diffusion_model.middle_block.1.proj_out"})
    save_file({key: tensor.squeeze() for key, tensor in file.items()}, tmp_path / FILE)

    assert merge_error(tmp_path, unet, adapted, FILE) < TOLERANCE


@pytest.mark.parametrize("layers", [1, 2])
def test_sgm_names_agree_with_diffusers_checkpoint_converter(layers):
    unet = tiny_unet(layers_per_block=layers)
    resnet = ["in_layers.2", "out_layers.3", "emb_layers.1", "skip_connection"]
    paths = ["input_blocks.0.0", "time_embed.0", "time_embed.2", "label_emb.0.0", "label_emb.0.2"]
    paths += [
        "out.2",
        "middle_block.1.proj_in",
        "middle_block.0.in_layers.2",
        "middle_block.2.out_layers.3",
    ]
    for block in range(3):
        first = block * (layers + 1)
        for side, start, count in (("input", first + 1, layers), ("output", first, layers + 1)):
            for number in range(start, start + count):
                paths += [f"{side}_blocks.{number}.0.{name}" for name in resnet]
                paths += [f"{side}_blocks.{number}.1.transformer_blocks.0.attn2.to_k"] * (
                    block == 1
                )
        if block < 2:
            paths.append(f"input_blocks.{first + layers + 1}.0.op")
            paths.append(f"output_blocks.{first + layers}.{1 + (block == 1)}.conv")
    checkpoint = {
        f"model.diffusion_model.{p}.{end}": p for p in paths for end in ("weight", "bias")
    }

    converted = convert_ldm_unet_checkpoint(checkpoint, unet.config)

    expected = {path: name.rpartition(".")[0].replace(".", "_") for name, path in converted.items()}
    assert {p: sgm_to_diffusers(p.replace(".", "_"), unet.config) for p in paths} == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "locon", "rs_lora": True},
        {"algo": "locon", "use_tucker": True},
        {"algo": "locon", "dora_wd": True, "wd_on_output": True},
        {"algo": "locon", "dora_wd": True, "wd_on_output": False},
        {"algo": "loha"},
        {"algo": "loha", "use_tucker": True, "dora_wd": True},
        {"algo": "lokr", "factor": 2},
        {"algo": "lokr", "factor": 2, "use_tucker": True},
        {"algo": "lokr", "decompose_both": True, "linear_dim": 1},
        {"algo": "lokr", "full_matrix": True},
    ],
    ids=lambda settings: "-".join(f"{name}={value}" for name, value in settings.items()),
)
def test_lycoris(settings, unet, tmp_path):
    adapted = copy.deepcopy(unet)
    sizes = {"linear_dim": 2, "linear_alpha": 3, "conv_dim": 2, "conv_alpha": 1}
    network = lycoris.create_lycoris(adapted, 1.0, **sizes | settings)
    network.apply_to()
    shake(network.parameters())
    save_file({k: v.contiguous() for k, v in network.state_dict().items()}, tmp_path / FILE)

    assert merge_error(tmp_path, unet, adapted, FILE) < TOLERANCE


def test_dora_scale_moves_from_the_base_towards_the_trained_weights(unet, tmp_path):
    key, weight = "lora_unet_conv_in", unet.conv_in.weight.detach()
    _, file = with_kohya(unet, {"conv_in": key})
    save_file(file | {f"{key}.dora_scale": torch.rand(8, 1, 1, 1)}, tmp_path / FILE)
    merged = {}
    for scale in (1, 0.25):
        merge(tmp_path, FILE, scale=scale)
        merged[scale] = load(type(unet), tmp_path / "out").conv_in.weight.detach().clone()
        shutil.rmtree(tmp_path / "out")

    torch.testing.assert_close(merged[0.25], weight.lerp(merged[1], 0.25))


@pytest.fixture
def three_parts(saved_pipeline, tmp_path):
    prefixes = {
        "unet": "lora_unet_",
        "text_encoder": "lora_te1_text_model_",
        "text_encoder_2": "lora_te2_",
    }
    adapted, file = {}, {}
    for name, model in saved_pipeline[1].items():
        adapted[name], weights = with_kohya(model, kohya_keys(model, prefixes[name]))
        file |= weights
    save_file(file, tmp_path / FILE)
    return adapted


def test_kohya_file_covers_the_whole_pipeline(pipeline, three_parts, tmp_path):
    merge(tmp_path, FILE)

    assert max(errors_in(tmp_path / "out", pipeline, three_parts)) < TOLERANCE


def test_other_components_must_be_skipped_by_name(unet, three_parts, tmp_path):
    with pytest.raises(Refusal, match=r"lora_te2_.* --skip text_encoder_2"):
        merge(tmp_path, FILE, skip_components=["text_encoder"])

    skip = ["text_encoder", "text_encoder_2"]
    assert merge_error(tmp_path, unet, three_parts["unet"], FILE, skip_components=skip) < TOLERANCE


def test_text_encoder_outside_its_pipeline_is_the_part_that_is_not_skipped(
    saved_pipeline, three_parts, tmp_path
):
    folder, models = saved_pipeline
    shutil.copytree(folder / "text_encoder_2", tmp_path / "base")

    with pytest.raises(Refusal, match="could be any of them"):
        merge(tmp_path, FILE, skip_components=["unet"])

    model, adapted = models["text_encoder_2"], three_parts["text_encoder_2"]
    skip = ["unet", "text_encoder"]
    assert merge_error(tmp_path, model, adapted, FILE, skip_components=skip) < TOLERANCE


def test_text_encoder_in_its_pipeline_refuses_the_other_ones_part(
    saved_pipeline, three_parts, tmp_path
):
    base = saved_pipeline[0] / "text_encoder_2"
    options = MergeOptions(skip_components=["unet", "text_encoder_2"])

    with pytest.raises(Refusal, match=r"is for text_encoder,.* the base is text_encoder_2"):
        prepare_merge(base, tmp_path / FILE, options)


def test_two_folders_whose_keys_name_one_component_are_refused(pipeline, tmp_path):
    for name in ("text_encoder", "text_encoder_2"):
        key = "text_encoder.text_model.encoder.layers.0.self_attn.q_proj"
        weights = {
            f"{key}.lora_A.weight": torch.ones(2, 16),
            f"{key}.lora_B.weight": torch.ones(16, 2),
        }
        (tmp_path / "adapter" / name).mkdir(parents=True)
        save_file(weights, tmp_path / "adapter" / name / "pytorch_lora_weights.safetensors")

    with pytest.raises(Refusal, match=r"text_encoder/.* and text_encoder_2/.* for text_encoder\."):
        merge(tmp_path)
