"""The commands that pods run, and the one that writes the CRDs."""

from pathlib import Path
from typing import Annotated

import typer


def operator() -> None:
    """Run the operator. The chart's Deployment does this."""
    from triton_lora.controller.main import run_operator
    from triton_lora.controller.settings import Settings

    run_operator(Settings())


def job(result_file: Annotated[Path, typer.Option()]) -> None:
    """Run one step for the operator. Its Jobs do this."""
    from triton_lora.builder.jobs.run import run_job

    raise typer.Exit(run_job(result_file))


def crds(folders: list[Path]) -> None:
    """Write the CRDs into each folder."""
    from triton_lora.api.crds import crd_files

    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in crd_files().items():
            (folder / name).write_text(text)
