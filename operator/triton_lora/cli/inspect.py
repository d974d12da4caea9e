"""`triton-lora inspect`: what an adapter holds, and whether it fits a base."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from triton_lora.cli.merge import Alpha, Skip, merge_options
from triton_lora.errors import Refusal

if TYPE_CHECKING:
    from triton_lora.adapters.report import Report

_SHOWN = 8


def inspect(
    adapter: Annotated[str, typer.Argument(help="A file, a folder, an archive or an address.")],
    base: Annotated[
        str | None,
        typer.Option(help="A model or pipeline to check against. A misfit exits with 1."),
    ] = None,
    alpha: Alpha = None,
    skip: Skip = None,
    output: Annotated[
        Literal["text", "json"], typer.Option("--output", "-o", help="The format to print.")
    ] = "text",
) -> None:
    """Show an adapter's layout, ranks and modules, and whether it fits a base."""
    try:
        report = _report(adapter, base, alpha, skip)
    except Refusal as refusal:
        if output == "json":
            print(json.dumps({"reason": refusal.reason, "message": refusal.message}, indent=2))
        raise
    if output == "json":
        print(json.dumps(report.to_json(), indent=2))
    else:
        for label, text in _lines(report):
            # Names come from the file, and must not steer the terminal.
            print(f"{label + ':':<12}{text if text.isprintable() else ascii(text)}")
    if report.base and not report.base.fits:
        raise typer.Exit(1)


def _report(
    adapter: str, base: str | None, alpha: float | None, skip: list[str] | None
) -> "Report":
    from triton_lora.adapters.report import describe
    from triton_lora.builder.sources import local_copy

    options = merge_options(1.0, alpha, skip)
    with ExitStack() as stack:
        fetched = stack.enter_context(local_copy(adapter, kind="adapter"))
        base_path = stack.enter_context(local_copy(base, kind="base")).path if base else None
        report = describe(fetched.path, base_path, options)
        report = report.model_copy(update={"notes": [*fetched.notes, *report.notes]})
        try:
            return report.model_copy(update={"digest": fetched.digest})
        except Refusal as refusal:
            note = f"It has no digest, and a LoraAdapter cannot use it as it is: {refusal}"
            return report.model_copy(update={"notes": [*report.notes, note]})


def _lines(report: "Report") -> Iterator[tuple[str, str]]:
    yield "Layout", report.layout
    if report.digest:
        yield "Digest", report.digest
    for part in report.parts:
        kinds = [f"{name} ({count})" for name, count in part.module_counts.most_common()]
        rows = {
            "Component": part.component,
            "Trained on": part.trained_on,
            "Task": part.task_type,
            "Method": _some(part.methods),
            "Rank": _some([str(rank) for rank in part.ranks]),
            "Alpha": _some([f"{alpha:g}" for alpha in part.alphas]),
            "Modules": f"{len(part.modules)}: {_some(kinds)}" if kinds else None,
            "Replaces": _some(part.replaced),
        }
        yield from ((label, text) for label, text in rows.items() if text)
    for note in report.notes:
        yield "Note", note
    if (fit := report.base) and fit.fits:
        yield "Base", f"fits, and {fit.changed_tensors} tensors change"
        for name, value in (fit.config_changes or {}).items():
            yield "Config", f"{name} becomes {json.dumps(value)}"
    elif fit:
        yield "Base", f"does not fit ({fit.reason}). {fit.message}"


def _some(items: Sequence[str]) -> str:
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more
