"""The files beside the merged weights: the config, the tokenizer and the like."""

import copy
import json
import re
import shutil
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.api.recipe import Precision
from triton_lora.lora.base.checkpoint import BaseIndex, Checkpoint
from triton_lora.lora.beside import merged_before, sentence_modules
from triton_lora.lora.formats.dtypes import DTYPE_NAMES
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.labels import labels_of, trained_config
from triton_lora.lora.plan import MergePlan

_KEPT = re.compile(r"[^.].*\.(json|txt|model|jinja|py|tiktoken|codes|spm)|LICENSE.*")
# With an adapter's config in the folder, transformers would apply the adapter a second time.
_STALE = re.compile(r"adapter_config\.json|.*\.index(\.\w+)?\.json")
_VOCABULARY = re.compile(r"(tokenizer|vocab|spiece|spm|sentencepiece(\.bpe)?)\.(json|txt|model)")
_TOKENIZER = re.compile(
    rf"{_VOCABULARY.pattern}|merges\.txt|(tokenizer_config|special_tokens_map|added_tokens)\.json"
)
_CLASSIFIER = re.compile(r"For(Sequence|Token)Classification$")
_HEAD_OF_TASK = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


def write_companions(
    base: Checkpoint, plan: MergePlan | None, out: Path, precision: Precision | None = None
) -> None:
    """`precision` is that of the weights, where it is not the base's."""
    files = {path.name: path for path in _small_files(base.folder)}
    trained = {}
    if plan and plan.owns_folder and "model_type" in base.config:
        trained = {path.name: path for path in _small_files(plan.folder)}
        # Files of two tokenizers must not mix, so the adapter's replaces the base's as a whole.
        if any(map(_VOCABULARY.fullmatch, trained)):
            files = {name: path for name, path in files.items() if not _TOKENIZER.fullmatch(name)}
        for name, path in trained.items():
            if _TOKENIZER.fullmatch(name) or name.startswith("chat_template."):
                files[name] = path
    files |= _sentence_files(base.folder, plan)
    files |= {path.name: path for path in plan.kept_files} if plan else {}
    for name, path in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, out / name)
    _prefer_trained_template(trained, out)
    config = _merged_config(base.index, plan) if plan else base.config
    if precision:
        config = _with_dtype(config, DTYPE_NAMES[precision])
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _sentence_files(base: Path, plan: MergePlan | None) -> dict[str, Path]:
    """The modules come from the adapter if it has them, all together, and else from the base."""
    if plan and plan.companion(sentence_modules.MODULES):
        names = sentence_modules.files_of(plan.folder, "CorruptAdapter")
        names += filter(plan.companion, sentence_modules.SETTINGS)
        return {name: plan.folder / name for name in names}
    return {name: base / name for name in sentence_modules.files_of(base, "CorruptBase")}


def _with_dtype(config: Json, dtype: str) -> Json:
    """transformers loads weights in the type that the config states, and would round them again."""
    return {
        key: dtype
        if key in ("dtype", "torch_dtype")
        else (_with_dtype(value, dtype) if isinstance(value, dict) else value)
        for key, value in config.items()
    }


def _prefer_trained_template(trained: dict[str, Path], out: Path) -> None:
    """A tokenizer prefers the .jinja file to its config, and a processor the .json to that."""
    jinja, legacy = out / "chat_template.jinja", out / "chat_template.json"
    if jinja.name in trained:
        if legacy.name not in trained:
            legacy.unlink(missing_ok=True)
    elif jinja.exists() and (settings := trained.get("tokenizer_config.json")):
        template = read_json(settings, "CorruptAdapter").get("chat_template")
        if template and isinstance(template, str):
            # Not just removed: a processor does not look in the tokenizer's config.
            jinja.write_text(template, encoding="utf-8")
        elif template:
            jinja.unlink()


def copy_folder(folder: Path, out: Path) -> None:
    """Leaves modes behind: a read-only folder could not be removed after a failure."""
    out.mkdir()
    for path in folder.iterdir():
        if path.is_file():
            shutil.copyfile(path, out / path.name)


def _small_files(folder: Path) -> list[Path]:
    return [
        path
        for path in folder.iterdir()
        if _KEPT.fullmatch(path.name) and not _STALE.fullmatch(path.name) and path.is_file()
    ]


def _merged_config(base: BaseIndex, plan: MergePlan) -> Json:
    config = copy.deepcopy(base.config | plan.settings)
    changes = {key: value for key, value in plan.config_changes.items() if key not in plan.settings}
    if labels := changes.pop("num_labels", None):
        _set_labels(config, labels, plan)
    config |= changes
    if base.text_config is not base.config:
        config["text_config"] |= changes
    # DoRA rescales the weights, so a negative scale does not undo it.
    if plan.fingerprint and (plan.scale > 0 or not any(each.magnitude for each in plan.updates)):
        merged_before.update_record(config, plan.fingerprint, plan.scale)
    head = _HEAD_OF_TASK.get(plan.task_type or "")
    kind = _CLASSIFIER.search(plan.model_class or head or "")
    if any(update.name not in base.tensors for update in plan.updates):
        if plan.model_class:
            config["architectures"] = [plan.model_class]
        elif head:
            stems = (
                re.sub(r"For[A-Z].*|((With)?LMHead|Base)?Model$", "", name)
                for name in base.architectures
            )
            config["architectures"] = [stem + head for stem in stems]
    elif labels and kind and base.architectures:
        # The two kinds of classifier have the same tensors, so one replaces the other in place.
        config["architectures"] = [_CLASSIFIER.sub(kind[0], name) for name in base.architectures]
    return config


def _set_labels(config: Json, count: int, plan: MergePlan) -> None:
    names, config["problem_type"] = labels_of(config, plan, count)
    config.pop("num_labels", None)
    config["id2label"] = names
    config["label2id"] = {str(name): int(number) for number, name in names.items()}
    # A decoder classifies by the last token that is not padding.
    padding = trained_config(plan).get("pad_token_id")
    if config.get("pad_token_id") is None and isinstance(padding, int):
        config["pad_token_id"] = padding
