"""`triton-lora manifests`: a LoraAdapter for each adapter in a folder, for Git."""

import sys
from typing import Annotated

import typer

from triton_lora.cli.building import Mode
from triton_lora.cli.merge import Skip, merge_options
from triton_lora.cli.process import cleaning_up_when_terminated


def manifests(
    source: Annotated[str, typer.Argument(help="An s3:// or hf:// folder that holds adapters.")],
    base_model: Annotated[str, typer.Option(help="The BaseModel that they were trained on.")],
    mode: Mode = "Merged",
    text_encoder: Annotated[
        str | None,
        typer.Option(
            help="The BaseModel of the text encoder.", show_default="the base's, with -text"
        ),
    ] = None,
    text_encoder_2: Annotated[
        str | None,
        typer.Option(help="That of the second one.", show_default="the base's, with -text-2"),
    ] = None,
    skip: Skip = None,
    scale_per_request: Annotated[
        bool, typer.Option("--scale-per-request", help="Let clients choose the strength.")
    ] = False,
) -> None:
    """Print a LoraAdapter for each adapter in a folder, and for each text encoder's part."""
    import yaml

    from triton_lora.diffusers.manifests import Template, manifests_for

    bases = {"text_encoder": text_encoder, "text_encoder_2": text_encoder_2}
    skipped = merge_options(1, None, skip).skip_components or []
    template = Template(base_model, bases, mode, skipped, scale_per_request)
    with cleaning_up_when_terminated():
        found, problems = manifests_for(source, template)
    print(yaml.safe_dump_all(found, sort_keys=False, width=sys.maxsize), end="")
    if others := sorted({each["spec"]["baseModel"] for each in found} - {base_model}):
        note = f"note: The text encoders' parts need the BaseModel {' and '.join(others)}."
        print(note, file=sys.stderr)
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    raise typer.Exit(bool(problems))
