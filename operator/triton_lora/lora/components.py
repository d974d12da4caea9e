"""Decides which part of a diffusion adapter goes to which model. No part is silently dropped."""

from collections.abc import Mapping

from triton_lora.errors import Refusal
from triton_lora.lora.adapter import Part
from triton_lora.lora.base.checkpoint import BaseIndex
from triton_lora.lora.matching import Matcher


def part_for(base: BaseIndex, parts: list[Part]) -> Part:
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


def parts_for(pipeline: Mapping[str, BaseIndex], parts: list[Part]) -> dict[str, Part]:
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
