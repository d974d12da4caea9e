"""Merges an adapter into a model or a whole pipeline, as a folder that its library loads."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from triton_lora.api.recipe import MergeOptions, Precision
from triton_lora.errors import Outage, Refusal
from triton_lora.lora.base.checkpoint import (
    PIPELINE_INDEX,
    Checkpoint,
    open_checkpoint,
    pipeline_components,
)
from triton_lora.lora.companions import add_tokens, copy_files, write_companions
from triton_lora.lora.extra_files.sentence_modules import files_from_base
from triton_lora.lora.formats.dtypes import STORED_AS
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.plan import MergePlan
from triton_lora.lora.precision.survival import Survival
from triton_lora.lora.stack import Entry, plan_pipeline_stack, plan_stack
from triton_lora.lora.writing import MergedWeights

Progress = Callable[[int, int], None]
"""Called with the bytes written so far, and the total."""


@dataclass(frozen=True)
class Merge:
    base: Path
    checkpoints: dict[str, Checkpoint]
    """Keyed by subfolder, which is the empty string for a base that is not a pipeline."""
    plans: dict[str, MergePlan]
    """A plan for each checkpoint that changes."""
    module_files: Sequence[str] = ()
    """The base's files for sentence-transformers modules that the adapter lists but lacks."""

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for plan in self.plans.values() for note in plan.notes))

    def write(
        self,
        out: Path,
        progress: Progress = lambda done, total: None,
        precision: Precision | None = None,
    ) -> dict[str, Survival]:
        """Writes the merged model, and returns for each plan how much survived rounding.

        `out` appears complete or not at all. Without a `precision`, the base's types are kept.
        """
        floats = STORED_AS[precision] if precision else None
        weights = {
            name: MergedWeights(checkpoint, self.plans.get(name), floats)
            for name, checkpoint in self.checkpoints.items()
        }
        done, total = 0, sum(component.nbytes for component in weights.values())

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress(done, total)

        with staged(out) as folder:
            for name, checkpoint in self.checkpoints.items():
                (folder / name).mkdir(exist_ok=True)
                write_companions(checkpoint, self.plans.get(name), folder / name, precision)
            copy_files({name: self.base / name for name in self.module_files}, folder)
            if "" not in weights:
                self._copy_rest_of_pipeline(folder)
            for name, plan in self.plans.items():
                if plan.new_tokens:
                    _add_new_tokens(plan, folder / name.replace("text_encoder", "tokenizer"))
            for name, component in weights.items():
                component.write(folder / name, advance)
                component.survival.require_enough()
        return {name: weights[name].survival for name in self.plans}

    def _copy_rest_of_pipeline(self, out: Path) -> None:
        shutil.copyfile(self.base / PIPELINE_INDEX, out / PIPELINE_INDEX)
        named = read_json(self.base / PIPELINE_INDEX, "CorruptBase")
        for folder in self.base.iterdir():
            if folder.is_dir() and folder.name in named and folder.name not in self.checkpoints:
                (out / folder.name).mkdir()
                files = {path.name: path for path in folder.iterdir() if path.is_file()}
                copy_files(files, out / folder.name)


def _add_new_tokens(plan: MergePlan, tokenizer: Path) -> None:
    if not any((tokenizer / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        raise Refusal(
            "TokenizerMissing",
            f"The adapter brings an embedding for the new token {plan.new_tokens[0]!r}, and the "
            "base has no tokenizer to add it to. Merge into the whole pipeline.",
        )
    rows = next(update.source_rows for update in plan.updates if update.source_rows is not None)
    add_tokens(tokenizer, plan.new_tokens, rows)


def prepare_merge(base: Path, adapter: Path, options: MergeOptions, *further: Entry) -> Merge:
    """Checks all that can be checked before any weights of the base are read."""
    stack = [Entry(adapter, options), *further]
    if not (base / PIPELINE_INDEX).exists():
        checkpoint = open_checkpoint(base)
        plan = plan_stack(stack, checkpoint.index)
        from_base = files_from_base(plan.folder, base) if plan.owns_folder else []
        return Merge(base, {"": checkpoint}, {"": plan}, from_base)
    # Components that do not change are rewritten too, so that all load without a `variant`.
    checkpoints = {name: open_checkpoint(base / name) for name in pipeline_components(base)}
    indexes = {name: checkpoint.index for name, checkpoint in checkpoints.items()}
    return Merge(base, checkpoints, plan_pipeline_stack(stack, indexes))


def write_plain(base: Checkpoint, out: Path) -> Checkpoint:
    """Writes a copy of a base that is not `is_plain`, which from_pretrained can load."""
    Merge(base.folder, {"": base}, {}).write(out)
    return open_checkpoint(out)


def require_free(out: Path) -> None:
    try:
        taken = out.exists() and (not out.is_dir() or any(out.iterdir()))
    except OSError as error:
        raise _unwritable(out, error) from error
    if taken:
        raise Refusal("OutputExists", f"{out} exists already. Remove it, or name a new folder.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose contents move to `out` if nothing is raised."""
    require_free(out)
    # An existing folder may be a mount point, which a rename can neither replace nor cross.
    exists = out.exists()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        parent = out if exists else out.parent
        with tempfile.TemporaryDirectory(prefix=".merging-", dir=parent) as scratch:
            folder = Path(scratch, "model")
            folder.mkdir()
            yield folder
            if exists:
                for path in folder.iterdir():
                    path.rename(out / path.name)
            else:
                folder.rename(out)
    except OSError as error:
        raise _unwritable(out, error) from error


def _unwritable(out: Path, error: OSError) -> Outage:
    return Outage(
        "StorageFailed", f"Cannot write {out}: {error}. Check that it is writable and not full."
    )
