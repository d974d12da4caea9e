"""Writes the checkpoint that TensorRT-LLM's converter, or its llmapi server, is given."""

import json
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.api.recipe import Precision
from triton_lora.builder.llm.decoder import CLASS_OF_FAMILY
from triton_lora.builder.llm.tokens import Vocabulary
from triton_lora.lora.base.checkpoint import Checkpoint
from triton_lora.lora.companions import write_companions
from triton_lora.lora.formats.dtypes import DTYPE_NAMES, STORED_AS
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.precision.survival import Survival
from triton_lora.lora.writing import MergedWeights


def write_checkpoint(
    base: Checkpoint,
    plan: MergePlan | None,
    vocabulary: Vocabulary,
    precision: Precision,
    out: Path,
) -> Survival:
    """Writes the merged weights in the engine's type, with no code and no pickles.

    Going through a base's bf16 would cost an fp16 engine 3 bits of the merge. TensorRT-LLM would
    run any code and open any pickle that it found.
    """
    out.mkdir(parents=True)
    write_companions(base, plan, out)
    vocabulary.write(out)
    weights = MergedWeights(base, plan, STORED_AS[precision])
    weights.write(out, lambda count: None)
    for path in out.glob("*.py"):
        path.unlink()
    config = portable_config(read_json(out / "config.json", "CorruptBase"))
    # The converter picks its model by the class, and may load the weights in the stated type.
    config["architectures"] = [CLASS_OF_FAMILY[config["model_type"]]]
    config["dtype"] = config["torch_dtype"] = DTYPE_NAMES[precision]
    (out / "config.json").write_text(json.dumps(config, indent=2))
    if (path := out / "tokenizer_config.json").is_file():
        settings = read_json(path, "CorruptTokenizer")
        settings.pop("auto_map", None)
        path.write_text(json.dumps(settings, indent=2))
    return weights.survival


def portable_config(config: Json) -> Json:
    """Returns a Hugging Face config that TensorRT-LLM reads correctly, and that names no code.

    It trusts remote code, so `auto_map` would run. Its transformers may be older than 5, and would
    then take the default in place of `rope_parameters` without a word.
    """
    portable = {key: value for key, value in config.items() if key != "auto_map"}
    if isinstance(rope := config.get("rope_parameters"), dict):
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        portable["rope_scaling"] = None if rope.get("rope_type") in (None, "default") else scaling
        if "rope_theta" in rope:
            portable["rope_theta"] = rope["rope_theta"]
        del portable["rope_parameters"]
    if "dtype" in config:
        portable["torch_dtype"] = config["dtype"]
    return portable
