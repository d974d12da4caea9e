"""The files of a source by relative name, for choosing among them before they are downloaded."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.errors import Refusal
from triton_lora.lora.base.checkpoint import PIPELINE_INDEX
from triton_lora.lora.formats.files import MAX_JSON_BYTES, parse_json
from triton_lora.sources.origin import MIB

Choice = dict[str, str]
"""Maps the stable name of each chosen file to its name in the source."""

BASE_MARKS = ("config.json", PIPELINE_INDEX)
# Each has the stable name, the single file and the shard index. As in from_pretrained, the variant
# decides first, then the format.
BASE_WEIGHTS = [
    (f"{stem}.{suffix}", f"{stem}{variant}.{suffix}", f"{stem}.{suffix}.index{variant}.json")
    for variant in ("", ".fp32", ".fp16", ".bf16")
    for suffix, own_stem in (("safetensors", "model"), ("bin", "pytorch_model"))
    for stem in (own_stem, "diffusion_pytorch_model")
]


@dataclass(frozen=True)
class Tree:
    """A folder's name is empty for the top, and otherwise ends in a slash."""

    sizes: Mapping[str, int]
    get: Callable[[str], Path]
    """Downloads one file."""
    place: str
    """The address as messages show it."""

    def within(self, folder: str) -> "Tree":
        sizes = {n.removeprefix(folder): s for n, s in self.sizes.items() if n.startswith(folder)}
        return Tree(sizes, lambda name: self.get(folder + name), self.place)

    def folders_with(self, is_wanted: Callable[[str], bool]) -> list[str]:
        split = (name.rpartition("/") for name in self.sizes)
        return sorted({head + slash for head, slash, tail in split if is_wanted(tail)})

    def read_json(self, name: str) -> Json:
        label = f"{name} in {self.place}"
        if self.sizes[name] > MAX_JSON_BYTES:
            raise Refusal(
                "SourceTooLarge",
                f"{label} is over {MAX_JSON_BYTES // MIB} MiB, so it is not an index: "
                "save the model again.",
            )
        return parse_json(self.get(name).read_bytes(), label, "CorruptSource")

    def ambiguous(self, what: str, candidates: list[str]) -> Refusal:
        return Refusal(
            "SourceAmbiguous",
            f"{self.place} holds several {what} ({some_of(candidates)}): "
            "name one of them in the address, or publish it alone.",
        )


def is_model(names: Collection[str], folder: str = "") -> bool:
    """Whether the folder holds a pipeline, or weights that transformers or diffusers loads."""
    spellings = (name for _, *files in BASE_WEIGHTS for name in files)
    return any(folder + name in names for name in (PIPELINE_INDEX, *spellings))


def outermost(folders: list[str]) -> list[str]:
    """Drops each of the sorted folders that lies within another."""
    found: list[str] = []
    for folder in folders:
        if not (found and folder.startswith(found[-1])):
            found.append(folder)
    return found


def some_of(names: Iterable[str], shown: int = 8) -> str:
    names = sorted(names)
    text = ", ".join(repr(name[-120:]) for name in names[:shown]) or "no files"
    return text + (f" and {len(names) - shown} more" if len(names) > shown else "")
