"""Writes all of a merged model but its weights: the config, the tokenizer and the like."""

import copy
import json
import re
import shutil
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.api.recipe import Precision
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import BaseIndex, Checkpoint
from triton_lora.lora.extra_files import merged_before, sentence_modules
from triton_lora.lora.formats.dtypes import DTYPE_NAMES
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.heads import HEAD_OF_TASK
from triton_lora.lora.labels import labels_of, trained_config
from triton_lora.lora.plan import MergePlan

_KEPT = re.compile(r"[^.].*\.(json|txt|model|jinja|py|tiktoken|codes|spm)|LICENSE.*")
# With an adapter's config in the folder, transformers would apply the adapter a second time.
_STALE = re.compile(r"adapter_config\.json|.*\.index(\.\w+)?\.json")
VOCABULARY = re.compile(r"(tokenizer|vocab|spiece|spm|sentencepiece(\.bpe)?)\.(json|txt|model)")
TOKENIZER = re.compile(
    rf"{VOCABULARY.pattern}|merges\.txt|(tokenizer_config|special_tokens_map|added_tokens)\.json"
)
_HEAD = re.compile(r"For[A-Z].*|((With)?LMHead|Base)?Model$")
_CLASSIFIER = re.compile(r"For(Sequence|Token)Classification$")


def write_companions(
    base: Checkpoint, plan: MergePlan | None, out: Path, precision: Precision | None = None
) -> None:
    """Writes the files to `out`. `precision` is that of the weights, if it is not the base's."""
    files = {path.name: path for path in _small_files(base.folder)}
    trained = {}
    if plan and plan.owns_folder and "model_type" in base.config:
        trained = {path.name: path for path in _small_files(plan.folder)}
        # Files of two tokenizers must not mix, so the adapter's replaces the base's as a whole.
        if any(map(VOCABULARY.fullmatch, trained)):
            files = {name: path for name, path in files.items() if not TOKENIZER.fullmatch(name)}
        for name, path in trained.items():
            if TOKENIZER.fullmatch(name) or name.startswith("chat_template."):
                files[name] = path
    files |= _sentence_files(base.folder, plan)
    files |= {path.name: path for path in plan.kept_files} if plan else {}
    copy_files(files, out)
    _prefer_trained_template(trained, out)
    config = _merged_config(base.index, plan) if plan else base.config
    if precision:
        config = _with_dtype(config, DTYPE_NAMES[precision])
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _sentence_files(base: Path, plan: MergePlan | None) -> dict[str, Path]:
    """Returns the sentence-transformers files of the adapter if it has any, or else the base's."""
    if plan and plan.companion(sentence_modules.MODULES):
        names = sentence_modules.files_of(plan.folder, "CorruptAdapter")
        names += filter(plan.companion, sentence_modules.SETTINGS)
        return {name: plan.folder / name for name in names}
    return {name: base / name for name in sentence_modules.files_of(base, "CorruptBase")}


def _with_dtype(config: Json, dtype: str) -> Json:
    """Sets the config's dtype. transformers loads in that type, and would round again."""
    nested = {key: _with_dtype(v, dtype) for key, v in config.items() if isinstance(v, dict)}
    return config | nested | {key: dtype for key in ("dtype", "torch_dtype") if key in config}


def _prefer_trained_template(trained: dict[str, Path], out: Path) -> None:
    """Makes the adapter's chat template the one that loads.

    A tokenizer prefers chat_template.jinja to its config. A processor prefers chat_template.json to
    both.
    """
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


def copy_files(files: dict[str, Path], out: Path) -> None:
    """Copies contents without modes: a read-only folder could not be removed after a failure."""
    for name, path in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, out / name)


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
    for fingerprint, scale in plan.records:
        merged_before.update_record(config, fingerprint, scale)
    head = HEAD_OF_TASK.get(plan.task_type or "")
    kind = _CLASSIFIER.search(plan.model_class or head or "")
    if any(update.name not in base.tensors for update in plan.updates):
        if plan.model_class:
            config["architectures"] = [plan.model_class]
        elif head:
            config["architectures"] = [_HEAD.sub("", name) + head for name in base.architectures]
    elif labels and kind and base.architectures:
        # Sequence and token classifiers have the same tensors, so the head replaces the base's.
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


def add_tokens(tokenizer_folder: Path, tokens: list[str], first_id: int) -> None:
    """Appends tokens to a saved tokenizer, in each file that some release of transformers reads."""
    names = ("tokenizer.json", "vocab.json", "added_tokens.json", "tokenizer_config.json")
    paths = (tokenizer_folder / name for name in names)
    files = {path.name: read_json(path, "CorruptBase") for path in paths if path.is_file()}
    _require_free_ids(_known_tokens(files, tokenizer_folder), tokens, first_id, tokenizer_folder)

    ids = {token: first_id + number for number, token in enumerate(tokens)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
    entries = {ids[token]: {"content": token, "normalized": True, **flags} for token in tokens}
    changed = {}
    if whole := files.get("tokenizer.json"):
        added = [{"id": number, **entry} for number, entry in entries.items()]
        changed["tokenizer.json"] = whole | {"added_tokens": whole.get("added_tokens", []) + added}
    if "vocab.json" in files or "added_tokens.json" in files:
        changed["added_tokens.json"] = files.get("added_tokens.json", {}) | ids
    if "added_tokens_decoder" in (settings := files.get("tokenizer_config.json", {})):
        settings["added_tokens_decoder"] |= {str(number): e for number, e in entries.items()}
        changed["tokenizer_config.json"] = settings
    for name, contents in changed.items():
        text = json.dumps(contents, indent=2, ensure_ascii=False)
        (tokenizer_folder / name).write_text(text + "\n", encoding="utf-8")


def _known_tokens(files: dict[str, Json], folder: Path) -> dict[str, int]:
    whole, settings = files.get("tokenizer.json", {}), files.get("tokenizer_config.json", {})
    try:
        known = files.get("vocab.json", {}) | whole.get("model", {}).get("vocab", {})
        known |= files.get("added_tokens.json", {})
        known |= {each["content"]: each["id"] for each in whole.get("added_tokens", [])}
        known |= {e["content"]: n for n, e in settings.get("added_tokens_decoder", {}).items()}
        return {token: int(number) for token, number in known.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Refusal(
            "CorruptBase",
            f"The base's {folder.name} is not a CLIP tokenizer as transformers saves it, so the "
            "adapter's tokens cannot be added. Download the base again.",
        ) from error


def _require_free_ids(
    known: dict[str, int], tokens: list[str], first_id: int, folder: Path
) -> None:
    if (count := max(known.values(), default=-1) + 1) != first_id:
        raise Refusal(
            "AdapterMismatch",
            f"The adapter's token {tokens[0]!r} needs the id {first_id}, after the last row of the "
            f"embedding, and the base's {folder.name} has {count} tokens. Use a pipeline whose "
            "tokenizer and text encoder agree.",
        )
    for token in tokens:
        if token in known:
            raise Refusal(
                "AdapterMismatch",
                f"The adapter brings an embedding for the token {token!r}, which the base's "
                f"{folder.name} has already. Use the base that it was trained on, or rename the "
                "token.",
            )
