"""Writes a language model for a runtime that reads Hugging Face's format."""

import json
from pathlib import Path

from triton_lora.api.recipe import Precision
from triton_lora.builder.llm.tokens import Vocabulary
from triton_lora.lora.base.checkpoint import Checkpoint
from triton_lora.lora.companions import write_companions
from triton_lora.lora.formats.dtypes import STORED_AS
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.precision.survival import Survival
from triton_lora.lora.writing import MergedWeights


def write_model(
    base: Checkpoint,
    plan: MergePlan | None,
    vocabulary: Vocabulary,
    precision: Precision,
    out: Path,
) -> Survival:
    """Writes the merged weights in the engine's type, with no code and no pickles.

    Going through a base's bf16 would cost an fp16 engine 3 bits of the merge. A runtime may run
    any code and open any pickle that it finds.
    """
    out.mkdir(parents=True)
    write_companions(base, plan, out, precision)
    vocabulary.write(out)
    weights = MergedWeights(base, plan, STORED_AS[precision])
    weights.write(out, lambda count: None)
    for path in out.glob("*.py"):
        path.unlink()
    for name, reason in (("config", "CorruptBase"), ("tokenizer_config", "CorruptTokenizer")):
        if (path := out / f"{name}.json").is_file():
            settings = read_json(path, reason)
            settings.pop("auto_map", None)
            path.write_text(json.dumps(settings, indent=2))
    return weights.survival
