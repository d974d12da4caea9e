"""Whatever keys, shapes and config a file has, planning refuses it or gives a plan that runs."""

import contextlib
import json
import math

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.layouts.peft_config import PeftConfig
from triton_lora.lora.plan import plan_merge

quick = settings(
    max_examples=200,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

SHAPES = {
    "transformer.wte.weight": (4, 4),
    "transformer.h.0.c_fc.weight": (4, 4),
    "transformer.h.0.c_fc.bias": (4,),
    "conv.weight": (4, 4, 2, 2),
}
BASE = BaseIndex(
    config={"model_type": "gpt2", "vocab_size": 4, "architectures": ["GPT2LMHeadModel"]},
    tensors={name: {"shape": shape, "dtype": "F32"} for name, shape in SHAPES.items()},
)
SOUND_MODULES = [
    {"lora_A.weight": (2, 4), "lora_B.weight": (4, 2)},
    {"lora_embedding_A": (2, 4), "lora_embedding_B": (4, 2)},
    {"lora_down.weight": (2, 4, 1, 1), "lora_mid.weight": (2, 2, 2, 2), "lora_up.weight": (4, 2)},
    {"hada_w1_a": (4, 2), "hada_w1_b": (2, 4), "hada_w2_a": (4, 2), "hada_w2_b": (2, 4)},
    {"lokr_w1": (2, 2), "lokr_w2_a": (2, 2), "lokr_w2_b": (2, 2)},
    {"token_adapter.trainable_tokens_delta": (1, 4)},
]
ROLES = [
    *sorted({role for module in SOUND_MODULES for role in module}),
    *("alpha", "dora_scale", "lora_magnitude_vector", "lora_B.bias", "weight", "bias"),
    *("hada_t1", "lokr_t2", "lokr_w2"),
]
SOUND_CONFIG = {"r": 2, "lora_alpha": 2, "trainable_token_indices": [1]}

shapes = st.lists(st.sampled_from([1, 2, 4]), max_size=4)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("c_f.*([", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("c_f.*(["), inner),
    max_leaves=3,
)


def check(folder, tensors, config):
    arrays = {f"base_model.model.{key}": np.ones(s, np.float32) for key, s in tensors.items()}
    save_file(arrays, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with contextlib.suppress(Refusal):
        for update in plan_merge(folder, BASE, MergeOptions()).updates:
            base = np.ones(SHAPES.get(update.source, 1), np.float32)
            blocks = update.blocks(lambda start, stop, base=base: base[start:stop])
            assert sum(block.size for block in blocks) == math.prod(update.shape)


@quick
@given(
    module=st.sampled_from(["transformer.wte", "h.0.c_fc", "conv", "lm_head", "score"]),
    sound=st.sampled_from(SOUND_MODULES),
    changes=st.dictionaries(st.sampled_from(ROLES), shapes, max_size=2),
)
def test_any_tensors(module, sound, changes, tmp_path):
    check(tmp_path, {f"{module}.{role}": s for role, s in (sound | changes).items()}, SOUND_CONFIG)


@quick
@given(
    changes=st.dictionaries(st.sampled_from(list(PeftConfig.model_fields)), json_values, max_size=2)
)
def test_any_config(changes, tmp_path):
    tensors = {f"h.0.c_fc.{role}": shape for role, shape in SOUND_MODULES[0].items()}
    check(tmp_path, tensors | {"wte.trainable_tokens_delta": (1, 4)}, SOUND_CONFIG | changes)
