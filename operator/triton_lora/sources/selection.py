"""Which files of a listing matter, and the stable name of each.

The digest covers exactly these, so a change here gives existing sources a new identity.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from triton_lora.errors import Refusal
from triton_lora.lora.beside import sentence_modules
from triton_lora.lora.beside.side_files import inversions_above, side_files, twins_of
from triton_lora.lora.layouts.file_names import (
    CHECKPOINT_FOLDER,
    EMBEDDING,
    PEFT_WEIGHTS,
    TRAINED_STATE,
    TWIN_ENDINGS,
    WEIGHTS_SUFFIXES,
    adapter_weights,
    is_weights,
    stem_of,
)
from triton_lora.lora.layouts.file_names import is_clutter as is_clutter
from triton_lora.sources.engines import engine_files, engine_folders, is_repository
from triton_lora.sources.filetypes import file_type
from triton_lora.sources.limits import MAX_JSON_BYTES, MIB, Kind
from triton_lora.sources.origin import Transfer

SAMPLES = "samples"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = PEFT_WEIGHTS
_TOKENIZER_FILES = (
    "added_tokens.json",
    "bpe.codes",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
# config.json has the names of a new head's labels.
_BESIDE_ADAPTER = (ADAPTER_CONFIG, "config.json", *_TOKENIZER_FILES)
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "scheduler_config.json",
    *_TOKENIZER_FILES,
)
_PIPELINE_INDEX = "model_index.json"
_BASE_MARKS = ("config.json", _PIPELINE_INDEX)
# In the order of from_pretrained: the variant decides first, then the format.
_VARIANTS = ("", ".fp32", ".fp16", ".bf16")
_BASE_WEIGHTS = (
    ("safetensors", ("model", "diffusion_pytorch_model")),
    ("bin", ("pytorch_model", "diffusion_pytorch_model")),
)
_ARCHIVE_SUFFIXES = (".zip", ".tar.gz", ".tgz", ".tar")
_CHECKPOINT = re.compile(rf"(?P<run>(.*/)?){CHECKPOINT_FOLDER}/")
# PEFT saves the adapter of a pipeline as one folder for each of these.
_COMPONENTS = ("unet", "transformer", "text_encoder", "text_encoder_2", "text_encoder_3")
_PLAIN_NAME = re.compile(r"\w[\w.-]{0,200}", re.ASCII)

Choice = dict[str, str]
"""The name in the listing, by stable name."""


def companions(name: str, kind: Kind) -> tuple[str, ...]:
    """The config and tokenizer that belong to a file which an address names."""
    if kind == "adapter" and name in ADAPTER_WEIGHTS:
        return _BESIDE_ADAPTER
    return ()


def stands_for_folder(name: str, kind: Kind) -> bool:
    """PEFT's file brings whatever was trained with it, so its folder has to be listed."""
    return bool(companions(name, kind))


def neighbours(name: str, kind: Kind) -> tuple[str, ...]:
    """The files to ask for beside a named one, where its folder is not listed."""
    if kind != "adapter":
        return ()
    state = (
        (*TRAINED_STATE, sentence_modules.MODULES, *sentence_modules.SETTINGS)
        if stands_for_folder(name, kind)
        else ()
    )
    return (*companions(name, kind), *state, *twins_of(name))


def module_neighbours(modules: Path, transfer: Transfer) -> list[str]:
    """The files to ask for beside a modules.json, where its folder is not listed."""
    folders = sentence_modules.module_folders(modules, "CorruptSource")
    transfer.limits.check_files(len(folders), transfer.place)
    return [f"{folder}/{name}" for folder in folders for name in sentence_modules.MODULE_FILES]


def sole_archive(names: Iterable[str], kind: Kind = "adapter") -> str | None:
    """The archive of a listing that has just one, and nothing outside it that could be meant."""
    suffixes = (*_ARCHIVE_SUFFIXES, *{"base": [".engine"], "samples": [".json"]}.get(kind, []))
    found = [
        name
        for name in names
        if (name.endswith(suffixes) or is_weights(name.rpartition("/")[2])) and not is_clutter(name)
    ]
    return found[0] if len(found) == 1 and found[0].endswith(_ARCHIVE_SUFFIXES) else None


def choose(
    sizes: Mapping[str, int], named: str | None, kind: Kind, get: Callable[[str], Path], place: str
) -> Choice:
    """`get` is called only for indexes, and for weight files whose name does not tell enough."""
    if kind == "samples":
        files = [named] if named else sorted(name for name in sizes if not is_clutter(name))
        if len(files) != 1:
            raise Refusal("SourceAmbiguous", f"{place} has {_some(files)}: name the samples' file.")
        return {SAMPLES: files[0]}
    if named and kind == "base":
        raise Refusal(
            "SourceIncomplete",
            f"{place} is a single file, but a base needs its config.json too: "
            "name the folder, or an archive of it.",
        )
    names = sorted(name for name in sizes if not is_clutter(name))
    if named:
        return _adapter({name: sizes[name] for name in (named, *names)}, named, get, is_named=True)
    if kind == "base" and (engine := choose_engine(sizes, get, place)):
        return engine
    homes = _homes(names, kind, place)
    if kind == "adapter":
        return _adapter_in({name: sizes[name] for name in names}, _newest(homes), get, place)
    if len(homes) > 1:
        raise _ambiguous(place, "bases", homes)
    (folder,) = homes
    choice = _base(
        _inside(folder, names), lambda name: _read(sizes, get, place, folder + name), place
    )
    choice |= _sentence_files(_inside(folder, names), _within(folder, get))
    # The evidence that the weights hold an adapter already. Its config stays behind, since
    # transformers would apply it.
    if _PIPELINE_INDEX not in choice:
        choice |= {name: name for name in [n for n in ADAPTER_WEIGHTS if folder + n in sizes][:1]}
    return {stable: folder + name for stable, name in choice.items()}


def choose_engine(sizes: Mapping[str, int], get: Callable[[str], Path], place: str) -> Choice:
    """Empty unless the base is a TensorRT-LLM engine. A model with one in a subfolder is not."""
    sizes = {name: size for name, size in sizes.items() if not is_clutter(name)}
    homes = _outermost(_folders_with(sizes, _BASE_MARKS.__contains__))
    if len(homes) == 1 and is_model(sizes, homes[0]):
        return {}
    configured = _folders_with(sizes, "config.json".__eq__)
    weightless = [folder for folder in configured if not is_model(sizes, folder)]
    engines = engine_folders(sizes, weightless, lambda name: _read(sizes, get, place, name))
    if len(engines) > 1:
        raise _ambiguous(place, "engines", engines)
    if not engines and is_repository(sizes) and weightless == configured:
        raise Refusal(
            "SourceIncomplete",
            f"{place} is a Triton repository that holds no TensorRT-LLM engine: name the folder "
            "of its gpt_model_path, or the Hugging Face model.",
        )
    return engine_files(sizes, engines[0], get, place) if engines else {}


def is_model(names: Collection[str], folder: str = "") -> bool:
    """Whether the folder holds a pipeline, or weights that transformers or diffusers loads."""
    spellings = (
        name
        for variant in _VARIANTS
        for suffix, stems in _BASE_WEIGHTS
        for stem in stems
        for name in (f"{stem}{variant}.{suffix}", f"{stem}.{suffix}.index{variant}.json")
    )
    return any(folder + name in names for name in (_PIPELINE_INDEX, *spellings))


def _read(
    sizes: Mapping[str, int], get: Callable[[str], Path], place: str, name: str
) -> dict[str, Any]:
    if sizes[name] > MAX_JSON_BYTES:
        raise Refusal(
            "SourceTooLarge",
            f"{name} in {place} is over {MAX_JSON_BYTES // MIB} MiB, so it is not an index: "
            "save the model again.",
        )
    return _json_object(get(name), f"{name} in {place}")


def named_by_content(files: Mapping[str, Path]) -> dict[str, Path]:
    """Corrects the stable name of an adapter's weights, which a listing can only guess."""
    names = dict(zip(("safetensors", "pickle"), ADAPTER_WEIGHTS, strict=True))
    renamed = {}
    for name, path in files.items():
        folder, slash, tail = name.rpartition("/")
        if tail in ADAPTER_WEIGHTS:
            tail = names.get(file_type(path), tail)
        renamed[folder + slash + tail] = path
    return renamed


def _inside(folder: str, names: Iterable[str]) -> set[str]:
    return {name.removeprefix(folder) for name in names if name.startswith(folder)}


def _homes(names: list[str], kind: Kind, place: str) -> list[str]:
    """The outermost folders that hold a model: empty for the top, or else ending in a slash."""
    folders = _folders_with(names, is_weights if kind == "adapter" else _BASE_MARKS.__contains__)
    if not folders:
        wanted = "adapter weights" if kind == "adapter" else "config.json or model_index.json"
        raise Refusal(
            "SourceIncomplete",
            f"{place} holds no {wanted} (it has {_some(names)}): "
            f"name the folder that the {kind} was saved to.",
        )
    return _outermost(folders)


def _folders_with(names: Iterable[str], marks: Callable[[str], bool]) -> list[str]:
    split = (name.rpartition("/") for name in names)
    return sorted({head + slash for head, slash, tail in split if marks(tail)})


def _outermost(folders: list[str]) -> list[str]:
    outermost: list[str] = []
    for folder in folders:
        if not (outermost and folder.startswith(outermost[-1])):
            outermost.append(folder)
    return outermost


def _newest(folders: list[str]) -> list[str]:
    """Leaves, of each training run, what it saved at its end or else its last checkpoint."""
    saves = {folder: match for folder in folders if (match := _CHECKPOINT.match(folder))}
    finished = [folder for folder in folders if folder not in saves]
    last: dict[str, int] = {}
    for save in saves.values():
        last[save["run"]] = max(int(save["step"]), last.get(save["run"], 0))
    return finished + [
        folder
        for folder, save in saves.items()
        if int(save["step"]) == last[save["run"]]
        and not any(other.startswith(save["run"]) for other in finished)
    ]


def _adapter_in(
    sizes: Mapping[str, int], folders: list[str], get: Callable[[str], Path], place: str
) -> Choice:
    split = {folder: folder.removesuffix("/").rpartition("/") for folder in folders}
    parents = {parent for parent, _, _ in split.values()}
    by_component = len(parents) == 1 and all(tail in _COMPONENTS for *_, tail in split.values())
    if len(folders) > 1 and not by_component:
        raise _ambiguous(place, "adapters", folders)
    choice: Choice = {}
    for folder, (*_, tail) in split.items():
        inside = {name: sizes[folder + name] for name in _inside(folder, sizes)}
        prefix = f"{tail}/" if by_component else ""
        nested = (f"{part}/{name}" for part in _COMPONENTS for name in ADAPTER_WEIGHTS)
        if below := [folder + name for name in nested if name in inside]:
            raise Refusal(
                "SourceAmbiguous",
                f"{place} holds weights both in a component's folder ({below[0]!r}) and above "
                "it: give each component a folder of its own, such as unet/.",
            )
        files = _adapter(inside, _only_weights(inside, folder, place), _within(folder, get))
        choice |= {prefix + stable: folder + name for stable, name in files.items()}
    if not any(map(EMBEDDING.search, choice)):
        for above in (f"{each}/".removeprefix("./") for each in PurePosixPath(folders[0]).parents):
            if inversions := inversions_above(_inside(above, sizes)):
                return choice | {name: above + name for name in inversions}
    return choice


def _only_weights(names: Collection[str], folder: str, place: str) -> str:
    found = adapter_weights(name for name in names if "/" not in name)
    if len(found) > 1:
        raise _ambiguous(place, "weights files", [folder + name for name in found])
    return found[0]


def _adapter(
    sizes: Mapping[str, int], weights: str, get: Callable[[str], Path], *, is_named: bool = False
) -> Choice:
    stable = ADAPTER_WEIGHTS[weights.lower().endswith(WEIGHTS_SUFFIXES[1:])]
    choice = {name: name for name in _BESIDE_ADAPTER if name in sizes and name != weights}
    modules = _sentence_files(sizes, get)
    folders = {name.partition("/")[0] for name in modules}
    # A twin is found by the adapter's name, so it is renamed with it.
    twins = {stem_of(weights) + ending: stem_of(stable) + ending for ending in TWIN_ENDINGS}
    for name in side_files(weights, sizes, get, is_named=is_named, modules=folders):
        choice[twins.get(name, name)] = name
    return choice | modules | {stable: weights}


def _sentence_files(names: Collection[str], get: Callable[[str], Path]) -> Choice:
    if sentence_modules.MODULES not in names:
        return {}
    folders = sentence_modules.module_folders(get(sentence_modules.MODULES), "CorruptSource")
    own = [name for name in (sentence_modules.MODULES, *sentence_modules.SETTINGS) if name in names]
    return {name: name for name in (*own, *sentence_modules.module_files(folders, names))}


def _within(folder: str, get: Callable[[str], Path]) -> Callable[[str], Path]:
    return lambda name: get(folder + name)


def _base(names: Collection[str], read: Callable[[str], dict[str, Any]], place: str) -> Choice:
    choice: Choice = {}
    folders = [""]
    if _PIPELINE_INDEX in names:
        choice[_PIPELINE_INDEX] = _PIPELINE_INDEX
        # A component is [library, class], or [null, null] where the pipeline does without it.
        index = read(_PIPELINE_INDEX).items()
        used = (key for key, value in index if isinstance(value, list) and any(value))
        folders = [f"{key}/" for key in used if _PLAIN_NAME.fullmatch(key)]
    weights: Choice = {}
    for folder in folders:
        choice |= {folder + name: folder + name for name in _MODEL_FILES if folder + name in names}
        weights |= _base_weights(names, folder, read, place)
    if not weights:
        raise Refusal(
            "SourceIncomplete",
            f"{place} holds no PyTorch weights such as model.safetensors "
            f"(it has {_some(sorted(names))}): name a folder that save_pretrained wrote.",
        )
    return choice | weights


def _base_weights(
    names: Collection[str], folder: str, read: Callable[[str], dict[str, Any]], place: str
) -> Choice:
    for variant in _VARIANTS:
        for suffix, stems in _BASE_WEIGHTS:
            for stem in stems:
                stable = f"{folder}{stem}.{suffix}"
                if (whole := f"{folder}{stem}{variant}.{suffix}") in names:
                    return {stable: whole}
                if (index := f"{stable}.index{variant}.json") in names:
                    shards = _shards(read(index), names, folder, f"{index} in {place}")
                    # Not renamed: the index holds the names of its shards.
                    return {name: name for name in (index, *shards)}
    return {}


def _shards(index: dict[str, Any], names: Collection[str], folder: str, place: str) -> set[str]:
    weight_map = index.get("weight_map")
    shards = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
    if not shards or not all(_PLAIN_NAME.fullmatch(s) and is_weights(s) for s in shards):
        raise Refusal(
            "CorruptSource",
            f"{place} does not map tensors to weights files beside it: save the model again.",
        )
    if missing := sorted(shard for shard in shards if folder + shard not in names):
        raise Refusal(
            "SourceIncomplete", f"{place} needs {_some(missing)}: upload the missing shards."
        )
    return {folder + shard for shard in shards}


def _json_object(path: Path, place: str) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise Refusal("CorruptSource", f"{place} is not a JSON object: save the model again.")
    return value


def _ambiguous(place: str, what: str, candidates: list[str]) -> Refusal:
    return Refusal(
        "SourceAmbiguous",
        f"{place} holds several {what} ({_some(candidates)}): "
        "name one of them in the address, or publish it alone.",
    )


def _some(names: list[str], shown: int = 8) -> str:
    text = ", ".join(repr(name[-120:]) for name in names[:shown]) or "no files"
    return text + (f" and {len(names) - shown} more" if len(names) > shown else "")
