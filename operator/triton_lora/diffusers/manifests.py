"""Finds the adapters in a folder, and writes a LoraAdapter for each of their parts."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from pydantic import TypeAdapter, ValidationError

from triton_lora.api.adapter import PARTS_ANNOTATION
from triton_lora.api.addresses import parse_address
from triton_lora.api.model import API_VERSION, Json, ObjectName
from triton_lora.api.recipe import Component, MergeOptions
from triton_lora.diffusers.names import PART_ENDINGS, names_for
from triton_lora.errors import Refusal
from triton_lora.lora.adapter import read_adapter
from triton_lora.lora.extra_files.side_files import with_side_weights
from triton_lora.lora.layouts.folders import (
    TRAINED_STATE,
    TWIN_ENDINGS,
    USUAL_WEIGHTS,
    WHOLE_MODEL,
    is_clutter,
    is_weights,
    stem_of,
)
from triton_lora.lora.layouts.saves import CHECKPOINT_FOLDER
from triton_lora.lora.plan import notes_without_base
from triton_lora.sources.local import list_folder, local_copy

# A run's checkpoints, and PEFT's folder for each component, belong to the folder above.
_INNER_FOLDER = re.compile(rf"(^|/)({CHECKPOINT_FOLDER}|{'|'.join(get_args(Component))})(/.*)?$")


@dataclass(frozen=True)
class Template:
    """What the manifests have in common."""

    base: str
    text_bases: Mapping[str, str | None]
    mode: str
    skipped: Sequence[str]
    scale_per_request: bool

    def __post_init__(self) -> None:
        if self.scale_per_request and self.mode != "Runtime":
            raise Refusal("InvalidOptions", "--scale-per-request needs --mode Runtime.")
        for name in (self.base, *map(self.base_of, PART_ENDINGS)):
            try:
                TypeAdapter(ObjectName).validate_python(name)
            except ValidationError as error:
                message = f"{name!r} cannot name a BaseModel. Use lower case, digits and dashes."
                raise Refusal("InvalidOptions", message) from error

    def base_of(self, component: str | None) -> str:
        if component not in PART_ENDINGS:
            return self.base
        stem = re.sub("-(unet|transformer)$", "", self.base)
        return self.text_bases.get(component) or stem + PART_ENDINGS[component]


def manifests_for(source: str, template: Template) -> tuple[list[Json], list[str]]:
    """Returns the manifests, and why each adapter that has none cannot be served."""
    if not source.startswith(("s3://", "hf://")):
        raise Refusal(
            "InvalidSource",
            "Name an s3:// or hf:// folder, which both this machine and the cluster can read. "
            "Upload a local folder first.",
        )
    address = parse_address(source)
    own_name = address.segments[-1]
    stems = {path: stem or own_name for path, stem in adapters_in(list_folder(address))}
    if not stems:
        raise Refusal("AdapterNotFound", f"{address} holds no adapter. Name a folder that does.")
    manifests, problems = [], []
    for path, name in sorted(names_for(stems).items(), key=lambda each: each[1]):
        uri = str(replace(address, path=_joined(address.path, path)))
        try:
            manifests += list(_manifests(name, uri, template))
        except Refusal as refusal:
            problems.append(f"{path or uri} is left out: {refusal.message}")
    return manifests, problems


def adapters_in(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields each adapter's path and the stem of its name: a trainer's folder, or a file."""
    folders = defaultdict(list)
    for name in sorted(each for each in names if not is_clutter(each)):
        folder, _, file = name.rpartition("/")
        if is_weights(file) or file.endswith((".zip", ".tar.gz", ".tgz")):
            folders[folder].append(file)
    named = {folder: _named_adapters(files) for folder, files in folders.items()}
    runs = set()
    for folder, files in folders.items():
        yield from ((_joined(folder, e), stem_of(e).removesuffix(".tar")) for e in named[folder])
        if usual := next((each for each in USUAL_WEIGHTS if each in files), None):
            run = _INNER_FOLDER.sub("", folder)
            if not named.get(run):
                runs.add(run)
            elif run == folder or set(USUAL_WEIGHTS).isdisjoint(folders[run]):
                # Among other adapters, the folder's own address would not say which is meant.
                yield _joined(folder, usual), folder.rpartition("/")[2]
    yield from ((run, run.rpartition("/")[2]) for run in sorted(runs))


def _named_adapters(files: list[str]) -> list[str]:
    """Returns the files that are adapters with a name of their own, and no other's companions."""
    stems, has_run = list(map(stem_of, files)), not set(USUAL_WEIGHTS).isdisjoint(files)

    def is_companion(file: str) -> bool:
        is_twin = file.endswith(TWIN_ENDINGS) and (has_run or stems.count(stem_of(file)) > 1)
        is_copy = f"{stem_of(file)}.safetensors" in files and not file.endswith(".safetensors")
        is_usual = file in (*USUAL_WEIGHTS, *TRAINED_STATE) or WHOLE_MODEL.fullmatch(file)
        return bool(is_twin or is_copy or is_usual)

    return [each for each in files if not is_companion(each)]


def _joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _manifests(name: str, uri: str, template: Template) -> Iterator[Json]:
    with local_copy(uri, kind="adapter") as files:
        whole = with_side_weights(read_adapter(files.path), files.path, ())
        components, digest = [part.component for part in whole.parts], files.digest
        if refusal := notes_without_base(whole, MergeOptions())[1]:
            raise refusal
    served = [each for each in components if each not in template.skipped]
    parts = [each for each in served if each in PART_ENDINGS]
    if "text_encoder_3" in served or not set(served) - set(parts):
        cause = "It has no part for the base itself"
        if "text_encoder_3" in served:
            cause = "It changes T5, which cannot be served. To do without, --skip text_encoder_3"
        raise Refusal("UnsupportedAdapter", f"{cause}.")
    for component in sorted(served, key=lambda each: PART_ENDINGS.get(each or "", "")):
        ending = PART_ENDINGS.get(component or "", "")
        metadata: Json = {"name": name + ending}
        if component and not ending:
            metadata["annotations"] = {
                PARTS_ANNOTATION: ",".join(sorted(map(str, parts))) or "none"
            }
        spec = {
            "baseModel": template.base_of(component),
            # With the digest, a file that was overwritten gives another manifest, and so an update.
            "source": {"uri": uri, "digest": digest},
            "mode": "Runtime" if template.mode == "Runtime" else None,
            "scalePerRequest": template.scale_per_request,
            "skipComponents": sorted(each for each in components if each and each != component),
        }
        yield {
            "apiVersion": API_VERSION,
            "kind": "LoraAdapter",
            "metadata": metadata,
            "spec": {key: value for key, value in spec.items() if value},
        }
