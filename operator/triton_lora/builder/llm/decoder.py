"""The sizes of a Llama, Mistral or Qwen model, which are all built alike."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.lora.formats.tensors import Shape

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
HEAD = "lm_head.weight"

CLASS_OF_FAMILY = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Where a family's config class in transformers has another default than Llama's.
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_DEFAULTS: dict[str, Json] = {
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 2**17, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}

Count = Annotated[int, Field(ge=1)]
# Each layer gets its names in an index, so a config must not claim billions.
Layers = Annotated[int, Field(ge=1, le=1024)]


class Decoder(BaseModel):
    """A model's sizes, named as in config.json."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    model_type: str
    num_hidden_layers: Layers
    hidden_size: Count
    intermediate_size: Count
    vocab_size: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    sliding_window: Count | None = None
    use_sliding_window: bool | None = None
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def window(self) -> int | None:
        """How far back a token sees, where that is limited."""
        is_on = self.model_type == "mistral" or self.use_sliding_window
        return self.sliding_window if is_on else None

    def projections(self) -> dict[str, Shape]:
        """Returns the shapes of one layer's matrices, as [out, in]."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        return {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }

    def shapes(self) -> dict[str, Shape]:
        """Returns the shape of every tensor that its checkpoint holds."""
        vector, table = (self.hidden_size,), (self.vocab_size, self.hidden_size)
        layer: dict[str, Shape] = {
            "input_layernorm.weight": vector,
            "post_attention_layernorm.weight": vector,
        }
        for module, shape in self.projections().items():
            layer[f"{module}.weight"] = shape
            if self._has_bias(module):
                layer[f"{module}.bias"] = shape[:1]
        if self.model_type == "qwen3":
            layer |= {f"self_attn.{side}_norm.weight": (self.head_size,) for side in "qk"}
        shapes: dict[str, Shape] = {EMBEDDING: table, FINAL_NORM: vector}
        if not self.tie_word_embeddings:
            shapes[HEAD] = table
        for number in range(self.num_hidden_layers):
            shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
        return shapes

    def _has_bias(self, module: str) -> bool:
        if module.startswith("mlp."):
            return self.mlp_bias and self.model_type == "llama"
        if self.model_type == "qwen2":
            return module != "self_attn.o_proj"
        return self.attention_bias and self.model_type != "mistral"


def read_decoder(config: Json) -> Decoder:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in CLASS_OF_FAMILY:
        raise unsupported_family(family or "model of no type")
    try:
        decoder = Decoder.model_validate(_DEFAULTS.get(family, {}) | config)
    except ValidationError as error:
        raise corrupt_config(first_problem(error)) from error
    if decoder.num_attention_heads % decoder.kv_heads or decoder.head_size % 2:
        raise corrupt_config("has numbers or sizes of attention heads that do not fit together")
    return decoder


def unsupported_family(kind: Any) -> Refusal:
    return Refusal(
        "UnsupportedBase",
        f"The base is a {kind!s:.80}, and this backend serves only dense Llama, Mistral, Qwen2, "
        "Qwen2.5 and Qwen3 language models. Use one of those, or another backend.",
    )


def corrupt_config(problem: str) -> Refusal:
    return Refusal(
        "CorruptBase", f"The base's config.json {problem}. Restore it as transformers saved it."
    )


def first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return f"lacks {key}"
    return f"has {key}: {first['input']!r:.80} ({first['msg']})"
