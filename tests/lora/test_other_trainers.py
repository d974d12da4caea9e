"""loralib, early PEFT, cloneofsimo, mlx-lm, torchtune and NeMo.

None of them is installed. A hook adds to each layer's output what that trainer's layer adds.
"""

import copy
import io
import json
import tarfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.lora.diffusion import tiny_unet, with_kohya
from tests.lora.models import TOLERANCE, answer, error_of, load, merge, merge_error, tiny
from triton_lora.api.recipe import MergeOptions
from triton_lora.backends.tensorrt_llm.packing.pack import RuntimeLimits, runtime_rows
from triton_lora.builder.reports import describe
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import open_checkpoint
from triton_lora.lora.plan import plan_merge
from triton_lora.sources import local_copy
from triton_lora.sources.filetypes import ARCHIVES, file_type

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}


def start(folder, class_name, **settings):
    """A saved base, and a copy of it to adapt."""
    model = tiny(class_name, **settings)
    model.save_pretrained(folder / "base")
    (folder / "adapter").mkdir()
    return model, copy.deepcopy(model)


def add(model, path, branch):
    model.get_submodule(path).register_forward_hook(lambda _, x, output: output + branch(x[0]))


def pair(rows, columns, rank=2):
    return torch.randn(rank, columns) * 0.3, torch.randn(rows, rank) * 0.3


def linear(down, up, scale):
    return lambda x: scale * x @ down.T @ up.T


def write_config(folder, config):
    (folder / "adapter/adapter_config.json").write_text(json.dumps(config))


def test_loralib_linear_embedding_and_bias(tmp_path):
    model, adapted = start(tmp_path, "BertModel", max_position_embeddings=50, hidden_size=50)
    (down, up), (rows, columns) = pair(50, 50), pair(50, 50)
    add(adapted, query := "encoder.layer.0.attention.self.query", linear(down, up, 4))
    add(adapted, words := "embeddings.word_embeddings", lambda x: 4 * rows.T[x] @ columns.T)
    bias = adapted.get_submodule(query).bias.data.add_(1)
    file = {f"{query}.lora_A": down, f"{query}.lora_B": up, f"{query}.bias": bias}
    torch.save(
        file | {f"{words}.lora_A": rows, f"{words}.lora_B": columns}, tmp_path / "adapter/a.pt"
    )

    (note,) = describe(tmp_path / "adapter", None, MergeOptions()).notes
    assert "A merge into any base is refused" in note
    with pytest.raises(Refusal, match="loralib does not save it"):
        merge(tmp_path)
    assert merge_error(tmp_path, model, adapted, alpha=8) < TOLERANCE


def test_loralib_convolution(tmp_path):
    model, adapted = start(tmp_path, "ViTModel")
    down, up = pair(16 * 4, 3 * 4, rank=2 * 4)
    path = "embeddings.patch_embeddings.projection"
    add(adapted, path, lambda x: functional.conv2d(x, 3 * (up @ down).view(16, 3, 4, 4), stride=4))
    torch.save({f"{path}.lora_A": down, f"{path}.lora_B": up}, tmp_path / "adapter/a.pt")

    assert merge_error(tmp_path, model, adapted, alpha=6) < TOLERANCE


def test_loralib_weight_that_may_hold_its_factors_is_refused(tmp_path):
    model, _ = start(tmp_path, "LlamaForCausalLM")
    factors = dict(zip(("lm_head.lora_A", "lm_head.lora_B"), pair(50, 16), strict=True))
    torch.save(model.state_dict() | factors, tmp_path / "adapter/a.pt")

    with pytest.raises(Refusal, match="may hold them already"):
        merge(tmp_path, alpha=1)


@pytest.mark.parametrize(
    ("class_name", "path"),
    [
        ("GPT2LMHeadModel", "transformer.h.1.attn.c_attn"),
        ("BloomForCausalLM", "transformer.h.1.self_attention.query_key_value"),
    ],
)
@pytest.mark.parametrize(
    ("trainer", "enabled"),
    [
        ("peft", [False, True, True]),
        ("peft", [False, True, False]),
        ("loralib", [True, False, True]),
        ("loralib", [True, True, True]),
        ("loralib", [False, True, False]),
    ],
)
def test_merged_linear(trainer, enabled, class_name, path, tmp_path):
    model, adapted = start(tmp_path, class_name)
    count = sum(enabled)
    down, up = torch.randn(2 * count, 16), torch.randn(16 * count, 2, 1)

    def branch(x):
        low = functional.conv1d((x @ down.T).mT, up, groups=count).mT
        padded = x.new_zeros(*x.shape[:-1], 48)
        padded[..., torch.tensor(enabled).repeat_interleave(16)] = low
        return padded / 2

    add(adapted, path, branch)
    file, options = {f"{path}.lora_A": down, f"{path}.lora_B": up[..., 0]}, {"alpha": 1}
    if trainer == "peft":
        key, options = f"base_model.model.{path}", {}
        file = {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
    torch.save({"model_state_dict": file}, tmp_path / "adapter/adapter_model.bin")
    if trainer == "loralib" and count == 1:
        with pytest.raises(Refusal, match="does not save which"):
            merge(tmp_path, **options)
        options = {}
    if not options:
        write_config(tmp_path, {"r": 2, "lora_alpha": 1, "enable_lora": enabled})

    assert merge_error(tmp_path, model, adapted, **options) < TOLERANCE


def in_module_order(model, classes):
    return [
        f"{path}.{name}"
        for path, parent in model.named_modules()
        if type(parent).__name__ in classes
        for name, module in parent.named_modules()
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d)
    ]


def ordered_factors(model, classes):
    paths = in_module_order(model, classes)
    adapted, file = with_kohya(model, {path: path for path in paths}, alphas=[None])
    return adapted, [
        file[f"{path}.lora_{side}.weight"] for path in paths for side in ("up", "down")
    ]


@pytest.mark.parametrize("is_early_diffusers", [True, False])
@pytest.mark.parametrize(
    "classes", [["Attention", "GEGLU"], ["Attention", "GEGLU", "ResnetBlock2D"]]
)
def test_cloneofsimos_list(classes, is_early_diffusers, tmp_path):
    model = tiny_unet()
    model.save_pretrained(tmp_path / "base")
    for block in model.modules():
        if is_early_diffusers and type(block).__name__ == "BasicTransformerBlock":
            block._modules["attn2"] = block._modules.pop("attn2")
    adapted, factors = ordered_factors(model, classes)
    torch.save(factors[:-2], tmp_path / "shorter")
    torch.save(factors, tmp_path / "adapter")

    with pytest.raises(Refusal, match="their number or shapes"):
        merge(tmp_path, "shorter")
    assert merge_error(tmp_path, model, adapted) < TOLERANCE


def test_cloneofsimos_safetensors_has_both_components(tmp_path):
    models, adapted, file = {"unet": tiny_unet(), "text_encoder": tiny("CLIPTextModel")}, {}, {}
    for name, model in models.items():
        model.save_pretrained(tmp_path / "base" / name)
        adapted[name], factors = ordered_factors(model, ["Attention", "GEGLU", "CLIPAttention"])
        file |= {f"{name}:{n // 2}:{('up', 'down')[n % 2]}": t for n, t in enumerate(factors)}
    (tmp_path / "base/model_index.json").write_text("{}")
    save_file(file, tmp_path / "adapter")

    merge(tmp_path)

    for name, model in models.items():
        merged = load(type(model), tmp_path / "out" / name)
        assert error_of(answer(merged), answer(adapted[name]), answer(model)) < TOLERANCE


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({"num_layers": 1, "lora_parameters": {"rank": 2, "scale": 3, "alpha": 8}}, 3),
        ({"lora_layers": 1, "lora_parameters": {"rank": 2, "scale": 1.5, "alpha": 4}}, 3),
        ({"fine_tune_type": "dora", "lora_parameters": {"rank": 2, "scale": 3.0}}, 3),
    ],
)
def test_mlx_linear_and_tied_embedding(config, scale, tmp_path):
    model, adapted = start(tmp_path, "LlamaForCausalLM", tie_word_embeddings=True)
    file = {}
    for path in ("model.layers.1.self_attn.q_proj", "model.embed_tokens"):
        weight = adapted.get_submodule(path).weight.data
        a, b = torch.randn(len(weight), 2) * 0.1, torch.randn(2, 16) * 0.1
        weight += scale * (a @ b if "embed" in path else (a @ b).T)
        file |= {f"{path}.lora_a": a, f"{path}.lora_b": b}
        if "fine_tune_type" in config:
            file[f"{path}.m"] = torch.rand(len(weight))
            weight *= (file[f"{path}.m"] / weight.norm(dim=1))[:, None]
    save_file(file, tmp_path / "adapter/adapters.safetensors")

    with pytest.raises(Refusal, match=r"mlx-lm's adapter_config\.json is missing"):
        merge(tmp_path)
    write_config(tmp_path, config)
    assert merge_error(tmp_path, model, adapted, "adapter/adapters.safetensors") < TOLERANCE


def as_halves(branch, head_size):
    """torchtune rotates each pair of neighbours, and transformers the two halves of a head."""
    return lambda x: branch(x).unflatten(-1, (-1, head_size // 2, 2)).mT.flatten(-3)


@pytest.mark.parametrize("family", ["Llama", "Qwen2"])
def test_torchtunes_own_names(family, tmp_path):
    model, adapted = start(tmp_path, f"{family}ForCausalLM", **GROUPED)
    paths = {f"attn.{side}_proj": f"self_attn.{side}_proj" for side in "qkv"}
    paths |= {"attn.output_proj": "self_attn.o_proj", "mlp.w1": "mlp.gate_proj"}
    paths |= {"mlp.w2": "mlp.down_proj", "mlp.w3": "mlp.up_proj"}
    paths = {f"layers.1.{key}": f"model.layers.1.{path}" for key, path in paths.items()}
    file = {}
    for key, path in (paths | {"output": "lm_head"}).items():
        down, up = pair(*adapted.get_submodule(path).weight.shape)
        is_rotated = family == "Llama" and key.endswith(("q_proj", "k_proj"))
        add(adapted, path, as_halves(linear(down, up, 2), 4) if is_rotated else linear(down, up, 2))
        file |= {f"{key}.lora_a.weight": down, f"{key}.lora_b.weight": up}
    torch.save(file, tmp_path / "adapter/adapter_model.pt")
    write_config(tmp_path, {"r": 2, "lora_alpha": 4, "peft_type": "LORA"})

    assert merge_error(tmp_path, model, adapted) < TOLERANCE


def test_torchtune_trains_the_parts_of_phis_fused_layers(tmp_path):
    model, adapted = start(tmp_path, "Phi3ForCausalLM", **GROUPED)
    file = {}
    for key, path, rows, padding in [
        ("attn.q_proj", "self_attn.qkv_proj", 16, (0, 16)),
        ("attn.v_proj", "self_attn.qkv_proj", 8, (24, 0)),
        ("mlp.w3", "mlp.gate_up_proj", 24, (24, 0)),
    ]:
        down, up = pair(rows, 16)
        add(adapted, f"model.layers.0.{path}", linear(down, functional.pad(up.T, padding).T, 2))
        file |= {f"layers.0.{key}.lora_a.weight": down, f"layers.0.{key}.lora_b.weight": up}
    torch.save(file, tmp_path / "adapter/adapter_model.pt")

    assert merge_error(tmp_path, model, adapted, alpha=4) < TOLERANCE


def write_nemo(path, state, weights_name="./model_weights.ckpt"):
    torch.save(state, weights := io.BytesIO())
    config = b"peft:\n  peft_scheme: lora\n  lora_tuning: {adapter_dim: 2, alpha: 6}\n"
    with tarfile.open(path, "w") as archive:
        for name, data in {weights_name: weights.getvalue(), "./model_config.yaml": config}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


@pytest.fixture
def nemo(tmp_path):
    model, adapted = start(tmp_path, "LlamaForCausalLM", **GROUPED)
    state = {}

    def adapter(name, rows, columns):
        down, up = pair(rows, columns)
        key = f"model.decoder.layers.1.{name.replace('.', '.adapter_layer.lora_')}_adapter"
        state.update({f"{key}.linear_in.weight": down, f"{key}.linear_out.weight": up})
        state[f"{key}.linear_in._extra_state"] = None
        return linear(down, up, 3)

    qkv, mlp = adapter("self_attention.kqv", 32, 16), adapter("mlp.hto4h", 48, 16)

    def of_groups(side):
        return lambda x: qkv(x).unflatten(-1, (2, 16)).split([8, 4, 4], -1)[side].flatten(-2)

    branches = {f"self_attn.{name}_proj": of_groups(side) for side, name in enumerate("qkv")}
    branches["self_attn.o_proj"] = adapter("self_attention.dense_attention", 16, 16)
    branches["mlp.gate_proj"] = lambda x: mlp(x).chunk(2, -1)[0]
    branches["mlp.up_proj"] = lambda x: mlp(x).chunk(2, -1)[1]
    branches["mlp.down_proj"] = adapter("mlp.4htoh", 16, 24)
    for path, branch in branches.items():
        add(adapted, f"model.layers.1.{path}", branch)
    # The name that a fetched adapter has, whatever it was called.
    write_nemo(tmp_path / "adapter/adapter_model.bin", state)
    return model, adapted, state


def test_nemo_archive(nemo, tmp_path):
    assert merge_error(tmp_path, *nemo[:2]) < TOLERANCE
    report = describe(tmp_path / "adapter", tmp_path / "base", MergeOptions())
    assert (report.layout, report.parts[0].alphas, report.base.changed_tensors) == ("nemo", [6], 7)


def test_nemo_archive_is_fetched_whole(nemo, tmp_path):
    download = (tmp_path / "adapter/adapter_model.bin").rename(tmp_path / "download")

    assert file_type(download) not in ARCHIVES
    with local_copy(str(download), kind="adapter") as fetched:
        assert merge_error(tmp_path, *nemo[:2], fetched.path) < TOLERANCE


def test_nemos_fused_factors_are_packed_apart(nemo, tmp_path):
    model, adapted, _ = nemo
    base, packed = open_checkpoint(tmp_path / "base"), copy.deepcopy(model)
    plan = plan_merge(tmp_path / "adapter", base.index, MergeOptions())

    for row in runtime_rows(plan, base.index, RuntimeLimits(max_rank=2), lambda: base):
        down, up = (torch.from_numpy(np.array(factor)) for factor in row.factors())
        add(packed, row.name.removesuffix(".weight"), linear(down, up, 1))

    assert error_of(answer(packed), answer(adapted), answer(model)) < TOLERANCE


def test_nemo_archive_of_several_gpus_is_refused(nemo, tmp_path):
    write_nemo(tmp_path / "split.nemo", nemo[2], "./mp_rank_00/model_weights.ckpt")

    with pytest.raises(Refusal, match="split over GPUs"):
        merge(tmp_path, "split.nemo")
