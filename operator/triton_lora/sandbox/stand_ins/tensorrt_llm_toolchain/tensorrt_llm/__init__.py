"""STAND-IN for the part of TensorRT-LLM that converts checkpoints. The real one needs a GPU.

Its config.json has the real one's fields. Its weights keep their Hugging Face names, and each rank
gets every nth tensor whole. Only the sandbox's stand-in backend can run the result.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.lora.base.checkpoint import Checkpoint, open_checkpoint
from triton_lora.lora.formats.dtypes import encode
from triton_lora.lora.formats.safetensors_file import header_for

from .models.modeling_utils import QuantConfig

__version__ = "1.2.1+stand.in"

_ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_STORED_AS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


@dataclass(frozen=True, kw_only=True)
class Mapping:
    world_size: int = 1
    rank: int = 0
    tp_size: int = 1
    pp_size: int = 1


@dataclass(frozen=True)
class _Model:
    checkpoint: Checkpoint
    config: Json
    mapping: Mapping

    def save_checkpoint(self, output_dir: str, save_config: bool = True) -> None:
        rank, dtype = self.mapping.rank, _STORED_AS[self.config["dtype"]]
        names = sorted(self.checkpoint.tensors)[rank :: self.mapping.tp_size]
        tensors = [self.checkpoint.tensors[name] for name in names]
        with Path(output_dir, f"rank{rank}.safetensors").open("wb") as file:
            file.write(header_for((tensor.name, dtype, tensor.shape) for tensor in tensors))
            for tensor in tensors:
                file.write(encode(tensor.read(), dtype, tensor.name).data)
        if save_config:
            Path(output_dir, "config.json").write_text(json.dumps(self.config))


class AutoModelForCausalLM:
    @staticmethod
    def from_hugging_face(
        hf_model_or_dir: str, dtype: str, mapping: Mapping, quant_config: QuantConfig
    ) -> _Model:
        checkpoint = open_checkpoint(Path(hf_model_or_dir))
        given = checkpoint.config
        if "auto_map" in given:
            raise RuntimeError("The real converter would run the code that auto_map names")
        if (architecture := given["architectures"][0]) not in _ARCHITECTURES:
            raise NotImplementedError(
                f"The given huggingface model architecture {architecture} is not supported in "
                "TRT-LLM yet"
            )
        heads = given["num_attention_heads"]
        if heads % mapping.tp_size:
            raise AssertionError("num_attention_heads must be divisible by tp_size")
        copied = ("num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size")
        config = {key: given[key] for key in (*copied, "max_position_embeddings")} | {
            "architecture": architecture,
            "dtype": dtype,
            "logits_dtype": "float32",
            "num_attention_heads": heads,
            "num_key_value_heads": given.get("num_key_value_heads") or heads,
            "head_size": given.get("head_dim") or given["hidden_size"] // heads,
            "hidden_act": given.get("hidden_act", "silu"),
            "norm_epsilon": given.get("rms_norm_eps", 1e-6),
            "position_embedding_type": "rope_gpt_neox",
            # As with transformers 4, which knows no `rope_parameters`.
            "rotary_base": given.get("rope_theta", 10000.0),
            "rotary_scaling": given.get("rope_scaling"),
            "mapping": {key: value for key, value in asdict(mapping).items() if key != "rank"},
            "quantization": asdict(quant_config),
        }
        return _Model(checkpoint, config, mapping)
