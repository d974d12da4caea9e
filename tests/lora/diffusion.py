"""A tiny SDXL-like pipeline, and adapters for it in the formats of its trainers."""

import copy
import json

import diffusers
import torch
from torch.nn import functional

from tests.lora.models import shake, tiny


def tiny_unet(**settings):
    torch.manual_seed(0)
    config = {
        "sample_size": 8,
        "block_out_channels": (8, 16, 16),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "attention_head_dim": 2,
        "cross_attention_dim": 12,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 32,
    }
    return diffusers.UNet2DConditionModel(**config | settings).eval()


def save_pipeline(folder):
    models = {
        "unet": tiny_unet(),
        "text_encoder": tiny("CLIPTextModel"),
        "text_encoder_2": tiny("CLIPTextModelWithProjection"),
    }
    index = {
        "_class_name": "StableDiffusionXLPipeline",
        "scheduler": ["diffusers", "DDIMScheduler"],
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        index[name] = [type(model).__module__.partition(".")[0], type(model).__name__]
    diffusers.DDIMScheduler().save_pretrained(folder / "scheduler")
    (folder / "model_index.json").write_text(json.dumps(index))
    return models


def with_peft(model, config):
    adapted = copy.deepcopy(model)
    adapted.add_adapter(config)
    shake(parameter for parameter in adapted.parameters() if parameter.requires_grad)
    return adapted.eval()


def with_kohya(model, keys, alphas=(2.0,), strength=1.0):
    """A copy of the model with a low-rank branch beside each module, and the file's tensors.

    `keys` maps a module's path to its key. Alphas are used in turn, and None is one never saved.
    """
    adapted, tensors = copy.deepcopy(model), {}
    for number, (path, key) in enumerate(keys.items()):
        module, rank, alpha = (
            adapted.get_submodule(path),
            2 + number % 3,
            alphas[number % len(alphas)],
        )
        out, *others = module.weight.shape
        down = torch.randn(rank, *others) * 0.2
        up = torch.randn(out, rank, *[1] * (len(others) - 1)) * 0.2
        tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
        if alpha is not None:
            tensors[f"{key}.alpha"] = torch.tensor(alpha)
        module.register_forward_hook(_branch(down, up * strength * (alpha or rank) / rank))
    return adapted, tensors


def _branch(down, up):
    def add(module, inputs, output):
        if down.ndim == 2:
            return output + inputs[0] @ down.T @ up.T
        low = functional.conv2d(inputs[0], down, None, module.stride, module.padding)
        return output + functional.conv2d(low, up)

    return add


def kohya_keys(model, prefix):
    return {
        path: prefix + path.replace(".", "_")
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d) and "projection" not in path
    }
