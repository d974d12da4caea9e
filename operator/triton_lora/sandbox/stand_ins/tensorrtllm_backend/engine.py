"""Opens an engine's folder, and fails where TensorRT-LLM's runtime would, in its words."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .decoder import Decoder, Floats, rotary_frequencies

_PLUGIN_KEYS = (
    "gpt_attention_plugin",
    "remove_input_padding",
    "paged_kv_cache",
    "tokens_per_block",
    "context_fmha",
    "use_paged_context_fmha",
    "lora_plugin",
)
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Engine:
    decoder: Decoder
    dtype: str
    max_batch_size: int
    max_input_length: int
    max_sequence_length: int
    max_lora_rank: int = 0
    lora_modules: tuple[str, ...] = ()
    """Empty without the LoRA plugin."""


def open_engine(folder: Path) -> Engine:
    if not (config := folder / "config.json").exists():
        raise ValueError(f"File does not exist: {config}")
    try:
        return _open(folder, json.loads(config.read_bytes()))
    except KeyError as error:
        raise ValueError(f"[json.exception.out_of_range.403] key {error} not found") from error


def _open(folder: Path, config: dict[str, Any]) -> Engine:
    model, build = config["pretrained_config"], config["build_config"]
    plugins = {key: build["plugin_config"][key] for key in _PLUGIN_KEYS}
    if not all(plugins[key] for key in _PLUGIN_KEYS[:3]):
        raise ValueError(
            "TrtGptModelInflightBatching requires GPT attention/Mamba Conv 1d plugin with packed "
            "input and paged KV cache."
        )
    weights: dict[str, Floats] = {}
    for rank in range(model["mapping"]["tp_size"]):
        weights |= _read_rank(folder / f"rank{rank}.engine")
    size = model["head_size"]
    frequencies = rotary_frequencies(size, model["rotary_base"], model["rotary_scaling"])
    longest_input = build["max_input_len"]
    if plugins["context_fmha"]:
        longest_input = min(build["max_seq_len"] - 1, build["max_num_tokens"])
    return Engine(
        Decoder(weights, model["num_hidden_layers"], size, model["norm_epsilon"], frequencies),
        model["dtype"],
        build["max_batch_size"],
        longest_input,
        build["max_seq_len"],
        build["lora_config"]["max_lora_rank"],
        tuple(build["lora_config"]["lora_target_modules"]) if plugins["lora_plugin"] else (),
    )


def _read_rank(path: Path) -> dict[str, Floats]:
    try:
        return read_weights(path)
    except OSError as error:
        raise ValueError(f"Error opening engine file: {path}") from error
    except (ValueError, KeyError, AttributeError) as error:
        raise ValueError(
            f"Failed to deserialize cuda engine: {path} is no engine of the stand-in toolchain."
        ) from error


def open_checkpoint(folder: Path, max_batch_size: int | None, max_length: int | None) -> Engine:
    """A Hugging Face model in place of an engine, for the stand-in of llmapi."""
    config = json.loads((folder / "config.json").read_bytes())
    weights: dict[str, Floats] = {}
    for path in folder.glob("*.safetensors"):
        weights |= read_weights(path)
    if not weights:
        raise ValueError(f"No weight files found in {folder}.")
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope = config.get("rope_parameters") or config
    frequencies = rotary_frequencies(
        size, rope.get("rope_theta", 10000.0), config.get("rope_scaling", rope)
    )
    layers, epsilon = config["num_hidden_layers"], config.get("rms_norm_eps", 1e-6)
    length = max_length or config["max_position_embeddings"]
    decoder = Decoder(weights, layers, size, epsilon, frequencies)
    return Engine(decoder, "float32", max_batch_size or 2048, length - 1, length)


def widen(stored: NDArray[Any]) -> Floats:
    """NumPy has no bfloat16, so uint16 stands for it."""
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return np.array(stored, np.float32)


def read_weights(path: Path) -> dict[str, Floats]:
    """Reads a safetensors file, of which the stand-in's engines are a kind."""
    content = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:start].tobytes())
    header.pop("__metadata__", None)
    weights = {}
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        stored = np.asarray(content[start + first : start + last]).view(_STORAGE[entry["dtype"]])
        weights[name] = widen(stored).reshape(entry["shape"])
    return weights
