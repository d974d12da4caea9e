"""Writes adapters/families.json from the installed transformers.

Run `python -m tests.lora.generate_families` after an upgrade. A test fails while it is stale.
The modelling files are searched as text, because importing them all takes minutes.
"""

import ast
import json
import re
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.conversion_mapping import _build_checkpoint_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightRenaming
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)

from triton_lora.lora.base.families import DEFAULT_PREFIXES, TABLE

MODELS = Path(transformers.__file__).parent / "models"
PLAIN_RENAMES = (WeightRenaming, PrefixChange)
# In transformers 4, which PEFT before 0.18 needs, these scaled after the embedding module.
SCALED_OUTSIDE = ("gemma", "gemma2", "minicpm3", "vaultgemma")


def renames_of(transforms):
    return [
        [pattern_of(source), transform.target_patterns[0]]
        for transform in transforms
        if type(transform) in PLAIN_RENAMES
        for source in sorted(transform.source_patterns, key=len, reverse=True)
    ]


def pattern_of(source):
    pattern = source.replace("*.", r".*\.")
    return pattern + r"(?!\w)" if pattern[-1].isalnum() else pattern


def ties_in(body):
    declared = re.search(r"^    _tied_weights_keys = (\{.*?\})", body, re.M | re.S)
    ties = ast.literal_eval(declared[1]) if declared else {}
    return {
        follower: source
        for follower, source in ties.items()
        if re.fullmatch(r"[\w.]+\.(weight|bias)", follower)
    }


def embeddings(kind, source):
    return sorted(set(re.findall(rf"self\.(\w+) = \w+{kind}Embedding\(", source)))


def describe(module, model_types, conversions):
    source = "\n".join(path.read_text() for path in sorted(MODELS.glob(f"{module}/modeling_*.py")))
    classes = {re.match(r"\w+", body)[0]: body for body in source.split("\nclass ")[1:]}
    renames, converted = [], set()
    for key in [*classes, *model_types]:
        if (group := renames_of(conversions.get(key, []))) and group not in renames:
            renames.append(group)
        for transform in conversions.get(key, []):
            if type(transform) not in PLAIN_RENAMES:
                converted.update(map(pattern_of, transform.source_patterns))
    prefixes = set(re.findall(r'base_model_prefix = "([\w.]+)"', source)) - set(DEFAULT_PREFIXES)
    facts = {
        "prefixes": sorted(prefixes),
        "renames": renames,
        "converted": sorted(converted),
        "ties": {name: ties for name, body in classes.items() if (ties := ties_in(body))},
        "transposed": sorted(set(re.findall(r"self\.(\w+) = Conv1D\(", source))),
        "scaled_embeddings": [] if module in SCALED_OUTSIDE else embeddings("ScaledWord", source),
        "normed_embeddings": embeddings("Normed", source),
        "transposed_experts": bool(re.search(r"^@use_experts.*is_transposed=True", source, re.M)),
    }
    return {key: value for key, value in facts.items() if value}


def generate():
    conversions = _build_checkpoint_conversion_mapping()
    by_module = defaultdict(list)
    for model_type in CONFIG_MAPPING_NAMES:
        by_module[model_type_to_module_name(model_type)].append(model_type)
    lines = [json.dumps({"types": ["*"], "renames": [renames_of(conversions["legacy"])]})]
    for module, model_types in sorted(by_module.items()):
        facts = describe(module, sorted(model_types), conversions)
        lines.append(json.dumps({"types": sorted(model_types), **facts}))
    return "[\n" + ",\n".join(lines) + "\n]\n"


if __name__ == "__main__":
    TABLE.write_text(generate())
