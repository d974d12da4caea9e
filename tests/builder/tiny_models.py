"""For each task, a tiny base and an adapter written by the real libraries, and their answers."""

import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import peft
import torch
import transformers as hf

VOCABULARY = 96
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    # With the default of 0.02, attention is so flat that a change to a query would not show.
    "initializer_range": 0.15,
}
TEXT = SIZES | {"vocab_size": VOCABULARY, "max_position_embeddings": 40}


@dataclass(frozen=True)
class Sample:
    """A request in the served tensors' names and types, and the unmerged forward pass's answer."""

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]


@dataclass(frozen=True)
class TinyModel:
    task: str
    new_base: Callable
    load: Callable
    """Opens the base's folder as whoever trains the adapter would."""
    lora: dict
    inputs: Callable
    answer: Callable

    def write(self, base: Path, adapter: Path, seed: int = 1) -> Sample:
        """The base is the same for every seed, and the adapter differs."""
        self.write_base(base)
        return self.write_adapter(base, adapter, seed)

    def write_base(self, base: Path) -> None:
        torch.manual_seed(0)
        self.new_base().save_pretrained(base)

    def write_adapter(self, base: Path, adapter: Path, seed: int = 1, **lora) -> Sample:
        torch.manual_seed(seed)
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | self.lora | lora)
        model = self.load(base)
        if isinstance(model, diffusers.ModelMixin):
            model.add_adapter(config)
            stand_in_for_training(model)
            is_unet = isinstance(model, diffusers.UNet2DConditionModel)
            pipeline = diffusers.StableDiffusionPipeline if is_unet else diffusers.FluxPipeline
            part = "unet" if is_unet else "transformer"
            layers = {f"{part}_lora_layers": peft.get_peft_model_state_dict(model)}
            pipeline.save_lora_weights(
                adapter, **layers, **{f"{part}_lora_adapter_metadata": config.to_dict()}
            )
        else:
            wrapped = peft.get_peft_model(model, config)
            stand_in_for_training(wrapped)
            wrapped.save_pretrained(adapter)
        inputs = self.inputs(np.random.default_rng(seed))
        with torch.no_grad():
            outputs = self.answer(model.eval(), **{k: torch.tensor(v) for k, v in inputs.items()})
        return Sample(inputs, {name: tensor.numpy() for name, tensor in outputs.items()})


def stand_in_for_training(model, step=0.05):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += step * torch.randn_like(parameter)


def write_tokenizer(folder):
    """BERT's, for words of one letter."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    tokenizer = hf.BertTokenizer(vocab={token: number for number, token in enumerate(tokens)})
    tokenizer.save_pretrained(folder)
    return tokenizer


def text(random):
    mask = np.ones((3, 11), np.int64)
    mask[1, 6:] = 0
    return {"input_ids": random.integers(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def _prompt(random):
    ids = random.integers(3, VOCABULARY - 1, (3, 11))
    ids[0, 5:] = ids[:, -1] = VOCABULARY - 1
    return {"input_ids": ids}


def _floats(random, *shape):
    return random.standard_normal(shape, np.float32)


def _denoising(random):
    return {
        "sample": _floats(random, 3, 4, 12, 9),
        "timestep": np.array([[981], [500], [1]], np.float32),
        "encoder_hidden_states": _floats(random, 3, 11, 16),
    }


def _denoising_xl(random):
    time_ids = np.array([[1024, 768, 0, 0, 1024, 768]] * 3, np.float32)
    return _denoising(random) | {"text_embeds": _floats(random, 3, 12), "time_ids": time_ids}


def _flux_step(random):
    return {
        "hidden_states": _floats(random, 3, 18, 4),
        "encoder_hidden_states": _floats(random, 3, 11, 12),
        "pooled_projections": _floats(random, 3, 6),
        "timestep": np.array([[0.981], [0.5], [0.001]], np.float32),
        # Each row has positions of its own, as when Triton joins requests.
        "img_ids": random.integers(0, 64, (3, 18, 3)).astype(np.float32),
        "txt_ids": np.zeros((3, 11, 3), np.float32),
        "guidance": np.array([[3.5], [1], [7]], np.float32),
    }


def _sd3_step(random):
    return {
        "hidden_states": _floats(random, 3, 4, 14, 10),
        "encoder_hidden_states": _floats(random, 3, 11, 12),
        "pooled_projections": _floats(random, 3, 6),
        "timestep": np.array([[981], [500], [1]], np.float32),
    }


def _transformed(model, **inputs):
    """Calls diffusers once for each row, in its own shapes."""
    unbatched = ("img_ids", "txt_ids", "timestep", "guidance")
    rows = [
        model(**{n: e[row] if n in unbatched else e[row, None] for n, e in inputs.items()}).sample
        for row in range(len(inputs["timestep"]))
    ]
    return {"out_sample": torch.cat(rows)}


def fields(*names):
    return lambda model, **inputs: {name: model(**inputs)[name] for name in names}


def _embeddings(model, input_ids, attention_mask):
    hidden = model(input_ids, attention_mask).last_hidden_state
    texts = [row[mask.bool()] for row, mask in zip(hidden, attention_mask, strict=True)]
    pooled = {
        "mean_embedding": [tokens.mean(0) for tokens in texts],
        "first_token_embedding": [tokens[0] for tokens in texts],
        "last_token_embedding": [tokens[-1] for tokens in texts],
    }
    return {name: torch.nn.functional.normalize(torch.stack(rows)) for name, rows in pooled.items()}


def _encoded(pooled, model, input_ids):
    outputs = model(input_ids, output_hidden_states=True)
    return {
        "last_hidden_state": outputs.last_hidden_state,
        "penultimate_hidden_state": outputs.hidden_states[-2],
        pooled: outputs[pooled],
    }


def _denoised(model, sample, timestep, encoder_hidden_states, **added):
    noise = model(sample, timestep.flatten(), encoder_hidden_states, added_cond_kwargs=added)
    return {"out_sample": noise.sample}


def _clip(model_class, end_token):
    sizes = TEXT | {"num_hidden_layers": 2, "projection_dim": 12}
    return model_class(hf.CLIPTextConfig(**sizes, bos_token_id=0, eos_token_id=end_token))


def _unet(levels=2, **extra):
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(16,) * levels,
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=16,
        down_block_types=("DownBlock2D",) * levels,
        up_block_types=("UpBlock2D",) * levels,
        **extra,
    )


_JOINT = {"attention_head_dim": 8, "num_attention_heads": 2, "in_channels": 4, "num_layers": 1}
_JOINT |= {"joint_attention_dim": 12, "pooled_projection_dim": 6}


def flux(**sizes):
    own = {"num_single_layers": 1, "guidance_embeds": True, "axes_dims_rope": (2, 2, 4)}
    return diffusers.FluxTransformer2DModel(**_JOINT | own | sizes)


def sd3(**sizes):
    own = {"caption_projection_dim": 16, "out_channels": 4, "pos_embed_max_size": 12}
    return diffusers.SD3Transformer2DModel(**_JOINT | own | {"sample_size": 16} | sizes)


def _bert():
    return hf.BertModel(hf.BertConfig(**TEXT))


_UNET_ATTENTION = {"target_modules": ["to_q", "to_k", "to_v", "to_out.0"]}

TINY_MODELS = {
    "text-classification": TinyModel(
        "text-classification",
        _bert,
        partial(hf.AutoModelForSequenceClassification.from_pretrained, num_labels=2),
        {"task_type": "SEQ_CLS", "target_modules": ["query", "value"]},
        text,
        fields("logits"),
    ),
    "token-classification": TinyModel(
        "token-classification",
        lambda: hf.DistilBertForMaskedLM(hf.DistilBertConfig(**TEXT, hidden_dim=48)),
        partial(hf.AutoModelForTokenClassification.from_pretrained, num_labels=5),
        {"task_type": "TOKEN_CLS", "target_modules": ["q_lin", "v_lin"]},
        text,
        fields("logits"),
    ),
    "question-answering": TinyModel(
        "question-answering",
        _bert,
        hf.AutoModelForQuestionAnswering.from_pretrained,
        {"task_type": "QUESTION_ANS", "target_modules": ["query", "value"]},
        text,
        fields("start_logits", "end_logits"),
    ),
    "feature-extraction": TinyModel(
        "feature-extraction",
        lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**TEXT)),
        hf.AutoModel.from_pretrained,
        {"task_type": "FEATURE_EXTRACTION", "target_modules": ["query", "value"]},
        text,
        fields("last_hidden_state"),
    ),
    "sentence-embedding": TinyModel(
        "sentence-embedding",
        _bert,
        hf.AutoModel.from_pretrained,
        {"task_type": "FEATURE_EXTRACTION", "target_modules": ["query", "value"]},
        text,
        _embeddings,
    ),
    "causal-lm": TinyModel(
        "causal-lm",
        lambda: hf.LlamaForCausalLM(
            hf.LlamaConfig(**TEXT, num_key_value_heads=1, tie_word_embeddings=True)
        ),
        hf.AutoModelForCausalLM.from_pretrained,
        {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]},
        text,
        fields("logits"),
    ),
    "image-classification": TinyModel(
        "image-classification",
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=16, patch_size=4)),
        partial(
            hf.AutoModelForImageClassification.from_pretrained,
            num_labels=7,
            ignore_mismatched_sizes=True,
        ),
        {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["classifier"]},
        lambda random: {"pixel_values": _floats(random, 3, 3, 16, 16)},
        fields("logits"),
    ),
    "clip-text": TinyModel(
        "clip-text",
        partial(_clip, hf.CLIPTextModel, end_token=2),
        hf.CLIPTextModel.from_pretrained,
        {"target_modules": ["q_proj", "v_proj"]},
        _prompt,
        partial(_encoded, "pooler_output"),
    ),
    "clip-text-with-projection": TinyModel(
        "clip-text-with-projection",
        partial(_clip, hf.CLIPTextModelWithProjection, end_token=VOCABULARY - 1),
        hf.CLIPTextModelWithProjection.from_pretrained,
        {"target_modules": ["q_proj", "v_proj"]},
        _prompt,
        partial(_encoded, "text_embeds"),
    ),
    "diffusion-unet": TinyModel(
        "diffusion-unet",
        _unet,
        diffusers.UNet2DConditionModel.from_pretrained,
        _UNET_ATTENTION,
        _denoising,
        _denoised,
    ),
    "flux": TinyModel(
        "diffusion-transformer",
        flux,
        diffusers.FluxTransformer2DModel.from_pretrained,
        {"target_modules": ["to_q", "to_v", "add_k_proj", "proj_mlp", "norm1.linear"]},
        _flux_step,
        _transformed,
    ),
    "sd3": TinyModel(
        "diffusion-transformer",
        sd3,
        diffusers.SD3Transformer2DModel.from_pretrained,
        _UNET_ATTENTION,
        _sd3_step,
        _transformed,
    ),
    "diffusion-unet-xl": TinyModel(
        "diffusion-unet",
        partial(
            _unet,
            levels=1,  # XL differs in its inputs and attention, not in how it scales up and down
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=12 + 6 * 4,
        ),
        diffusers.UNet2DConditionModel.from_pretrained,
        _UNET_ATTENTION,
        _denoising_xl,
        _denoised,
    ),
}
