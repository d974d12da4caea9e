"""Checks an adapter against a base's index, and says what a merge would change."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.api.recipe import MergeOptions
from triton_lora.errors import Refusal
from triton_lora.lora import heads
from triton_lora.lora.adapter import Adapter, Part, read_adapter
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.base.ties import require_known_ties, untie
from triton_lora.lora.extra_files.merged_before import fingerprint, require_not_merged
from triton_lora.lora.extra_files.sentence_modules import trained_modules
from triton_lora.lora.extra_files.settings import changed_settings
from triton_lora.lora.extra_files.side_files import with_side_weights
from triton_lora.lora.formats.files import read_json
from triton_lora.lora.matching import Matcher
from triton_lora.lora.updates import WeightUpdate


@dataclass(frozen=True)
class MergePlan:
    updates: list[WeightUpdate]
    """These read the adapter's file when they are applied, so the file must still exist."""
    config_changes: Json
    """`num_labels` if the adapter brings a head, a new `vocab_size`, `tie_word_embeddings`, and
    the `settings`."""
    task_type: str | None
    """PEFT's task type, such as SEQ_CLS."""
    model_class: str | None
    """The class that PEFT wrapped. PEFT records it only if there is no task type."""
    missing_prefix: str
    """The prefix, such as `bert.`, that a bare model's names need once it has a head."""
    notes: list[str]
    """Assumptions and choices to show to the user."""
    folder: Path
    """Where the weights are. A trainer leaves its tokenizer there too."""
    reading_notes: list[str]
    """The notes that also apply if the adapter is loaded at run time, not merged."""
    owns_folder: bool
    settings: Json
    """Keys of config.json that training changed, such as rope_scaling. Each replaces the base's."""
    kept_files: list[Path]
    """Trained weights with no place in the base, such as a value head. They cannot be served."""
    new_tokens: list[str]
    """Tokens to append to the tokenizer. They have the embedding's last rows, in order."""
    records: list[tuple[str, float]]
    """Each adapter's fingerprint and scale, for the record in the merged config."""

    @property
    def trained_modules(self) -> list[str]:
        """The weight files of the sentence-transformers modules that the adapter brings."""
        return list(trained_modules(self.folder)) if self.owns_folder else []

    def companion(self, name: str) -> Path | None:
        """Returns a file of the adapter's folder, if it exists and belongs to the adapter."""
        path = self.folder / name
        return path if self.owns_folder and path.is_file() else None


def plan_merge(adapter: Path, base: BaseIndex, options: MergeOptions) -> MergePlan:
    """Makes every check that needs no base weights."""
    contents = _read(adapter, options)
    plan = _plan_part(contents, _part_for(base, contents.parts), base, options)
    _require_effect(contents, options)
    return plan


def plan_pipeline_merge(
    adapter: Path, pipeline: Mapping[str, BaseIndex], options: MergeOptions
) -> dict[str, MergePlan]:
    """Returns a plan for each component that the adapter changes."""
    contents = _read(adapter, options)
    parts = _parts_for(pipeline, contents.parts)
    plans = {name: _plan_part(contents, parts[name], pipeline[name], options) for name in parts}
    _require_effect(contents, options)
    return plans


def require_nothing_kept(plan: MergePlan) -> None:
    """Refuses a value head or trained sentence modules, which an LLM engine would not run."""
    for path in plan.kept_files:
        raise Refusal(
            "UpdateNotServed",
            f"{path.name} beside the adapter has a trained value head, which the served model "
            "would not run. To serve the language model without it, move it out of the folder.",
        )
    for name in plan.trained_modules:
        raise Refusal(
            "UpdateNotServed",
            f"The adapter comes with the trained module {name}, which a language model's engine "
            "would not run. Serve it as sentence-embedding, with another backend.",
        )


def notes_without_base(adapter: Adapter, options: MergeOptions) -> tuple[list[str], Refusal | None]:
    """Returns the notes and the refusal that a merge would give with any base."""
    notes = list(adapter.notes)
    try:
        _require_options_fit(adapter, options)
        notes += [note for part in adapter.parts for note in _assumptions(part, options)]
        _require_effect(adapter, options)
    except Refusal as refusal:
        return notes, refusal
    return notes, None


def _read(path: Path, options: MergeOptions) -> Adapter:
    skip = options.skip_components or ()
    adapter = read_adapter(path, skip)
    _require_options_fit(adapter, options)
    return with_side_weights(adapter, path, skip)


def _require_options_fit(adapter: Adapter, options: MergeOptions) -> None:
    if not adapter.parts:
        raise _no_effect("every component in it is skipped. Skip fewer")
    unsaved = [module for part in adapter.parts for module in part.without_alpha]
    if options.alpha is not None and not unsaved:
        raise Refusal(
            "InvalidOptions",
            "The adapter records its own alpha. Leave alpha out, and set the strength with scale.",
        )
    if unsaved and options.alpha is None and adapter.layout == "peft":
        raise Refusal(
            "CorruptAdapter",
            f"The alpha of {unsaved[0].key} is unknown: adapter_config.json is missing, or has no "
            "lora_alpha. Put PEFT's config beside the weights, or give alpha.",
        )


def _plan_part(adapter: Adapter, part: Part, base: BaseIndex, options: MergeOptions) -> MergePlan:
    matcher = Matcher(part, base)
    matcher.match_all(options)
    identity = fingerprint(part)
    # A negative scale takes an adapter out again.
    if options.scale > 0:
        require_not_merged(identity, base.config, base.adapters_in_folder)
    task = part.config.task_type if part.config else None
    model_class = part.config.model_class if part.config else None
    changes = heads.size_changes(matcher.updates, base, task, model_class or "")
    reading_notes = [*adapter.notes, *_assumptions(part, options)]
    notes = list(reading_notes)
    require_known_ties(matcher.ties, matcher.updates, base, part.config)
    if untie(matcher.ties, matcher.updates, base):
        changes["tie_word_embeddings"] = False
        notes.append("The output head is no longer tied to the embedding.")
    if "vocab_size" in changes:
        matcher.updates |= heads.padded_buffers(base, changes["vocab_size"])
        notes.append(f"The vocabulary has {changes['vocab_size']} tokens. Use the new tokenizer.")
    weights = adapter.files[0]
    if not adapter.owns_folder and weights.with_name("tokenizer_config.json").exists():
        notes.append(f"Left out the tokenizer beside {weights.name}. Name the folder to use it.")
    settings = {}
    if adapter.owns_folder and (trained := weights.with_name("config.json")).is_file():
        settings = changed_settings(base, read_json(trained, "CorruptAdapter"))
    if settings:
        notes.append(f"Took {', '.join(settings)} from the config.json beside the adapter.")
    # DoRA rescales the weights, so a negative scale does not undo it.
    is_recorded = options.scale > 0 or not any(each.magnitude for each in matcher.updates.values())
    return MergePlan(
        updates=list(matcher.updates.values()),
        config_changes=settings | changes,
        task_type=task,
        model_class=model_class,
        missing_prefix=matcher.missing_prefix(),
        notes=notes,
        folder=weights.parent,
        reading_notes=reading_notes,
        owns_folder=adapter.owns_folder,
        settings=settings,
        kept_files=adapter.kept_files,
        new_tokens=part.new_tokens,
        records=[(identity, options.scale)] if identity and is_recorded else [],
    )


def _assumptions(part: Part, options: MergeOptions) -> list[str]:
    notes = []
    of_part = f" of {part.component}" if part.component else ""
    if unsaved := len(part.without_alpha):
        used = (
            "Assumed that it equals the rank; give alpha if training used another."
            if options.alpha is None
            else f"Used the given alpha, {options.alpha:g}."
        )
        notes.append(f"No alpha was saved for {unsaved} modules{of_part}. {used}")
    if options.scale != 1 and (part.whole_tensors or part.token_rows):
        notes.append("The scale does not apply to tensors that the adapter replaces whole.")
    if part.modules and all(module.delta.is_zero() for module in part.modules):
        notes.append(f"The low-rank weights{of_part} are all zero, as they are before training.")
    return notes


def _require_effect(adapter: Adapter, options: MergeOptions) -> None:
    for part in adapter.parts:
        # PEFT also saves unchanged embeddings, so other whole tensors prove nothing.
        trained_biases = part.config and part.config.bias != "none"
        if part.token_rows or trained_biases or any(w.own_copy for w in part.whole_tensors):
            return
    if options.scale == 0:
        raise _no_effect("its scale is 0. Give another scale")
    modules = [module for part in adapter.parts for module in part.modules]
    if all(module.alpha == 0 or (module.delta.is_zero() and not module.bias) for module in modules):
        raise _no_effect(
            f"the update of {adapter.parts[0].first_key} is zero, as are all others. "
            "Check that it was trained, and that this is the save from after training"
        )


def _no_effect(why: str) -> Refusal:
    return Refusal("AdapterHasNoEffect", f"The adapter would change nothing: {why}.")


def _part_for(base: BaseIndex, parts: list[Part]) -> Part:
    """Returns the adapter's part for a single model, and refuses if any other part is left.

    Nothing in a CLIP checkpoint says whether it is a pipeline's first or second text encoder.
    Its folder's name tells, and where that is gone, the part that the user did not skip does.
    """
    own = [part for part in parts if _may_be(base, part.component)]
    if not own:
        raise Refusal(
            "AdapterMismatch",
            f"The adapter is for {_names(parts)}, starting with {parts[0].first_key}, and the base "
            f"is {base.component or 'not that'}. Use that component as the base.",
        )
    if others := [part for part in parts if part not in own]:
        raise _left_over(others, "is a single component")
    if len(own) > 1:
        raise Refusal(
            "AdapterMismatch",
            f"The adapter has parts for {_names(own)}, and the base could be any of them. "
            "Skip those that it is not, with --skip or skipComponents.",
        )
    return own[0]


def _parts_for(pipeline: Mapping[str, BaseIndex], parts: list[Part]) -> dict[str, Part]:
    """Returns the part for each model of a pipeline. No part is silently dropped."""
    chosen = {part.component or _component_of(part, pipeline): part for part in parts}
    # Wan 2.2 has a transformer for high noise and one for low, and only diffusers' keys choose.
    part = chosen.get("transformer")
    if part and "transformer_2" in pipeline and part.layout in ("kohya", "lycoris"):
        raise Refusal(
            "AdapterMismatch",
            f"{part.first_key} does not say if it is for transformer or transformer_2 of the "
            "pipeline. Use the component that it was trained on as the base.",
        )
    if others := [part for name, part in chosen.items() if name not in pipeline]:
        raise _left_over(others, "has no such component")
    return chosen


def _may_be(base: BaseIndex, component: str | None) -> bool:
    if component is None:
        return True
    if "model_type" not in base.config:
        is_unet = "UNet" in str(base.config.get("_class_name"))
        return component == ("unet" if is_unet else "transformer")
    if base.component is not None:
        return component == base.component
    return component.startswith("text_encoder")


def _component_of(part: Part, pipeline: Mapping[str, BaseIndex]) -> str:
    """Returns the component for keys without a prefix: the one that matches most modules."""
    counts = {name: Matcher(part, base).count_matches() for name, base in pipeline.items()}
    denoisers = [name for name in ("unet", "transformer") if name in pipeline]
    if not any(counts.values()) and len(denoisers) == 1:
        return denoisers[0]  # Matching then says what does not fit.
    best = [name for name, count in counts.items() if count and count == max(counts.values())]
    if len(best) != 1:
        raise Refusal(
            "AdapterMismatch",
            f"{part.first_key} names no component, and matches {' and '.join(best) or 'none'} "
            "in the pipeline. Use the component that it was trained on as the base.",
        )
    return best[0]


def _names(parts: list[Part]) -> str:
    return " and ".join(str(part.component) for part in parts)


def _left_over(parts: list[Part], why: str) -> Refusal:
    names = [str(part.component) for part in parts]
    return Refusal(
        "AdapterMismatch",
        f"The adapter also changes {_names(parts)}, starting with {parts[0].first_key}, and the "
        f"base {why}. Merge into the whole pipeline, or leave that out with "
        f"--skip {' --skip '.join(names)} (in a manifest, skipComponents: [{', '.join(names)}]).",
    )
