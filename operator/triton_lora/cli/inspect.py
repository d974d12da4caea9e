"""`triton-lora inspect`: what an adapter holds, and whether it fits a base; or what a base is."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from triton_lora.cli.merge import AllowOtherBase, Alpha, Skip, merge_options
from triton_lora.cli.process import cleaning_up_when_terminated
from triton_lora.errors import Refusal

if TYPE_CHECKING:
    from triton_lora.builder.reports import BaseReport, Report

_SHOWN = 8
_KINDS = {
    "model": "Hugging Face model",
    "pipeline": "diffusers pipeline",
    "engine": "TensorRT-LLM engine",
    "repository": "Triton repository with a TensorRT-LLM engine",
}


def inspect(
    adapter: Annotated[
        str,
        typer.Argument(help="An adapter or a base: a file, a folder, an archive or an address."),
    ],
    base: Annotated[
        str | None,
        typer.Option(help="A model, pipeline or engine to check against. A misfit exits with 1."),
    ] = None,
    alpha: Alpha = None,
    skip: Skip = None,
    allow_other_base: AllowOtherBase = False,
    output: Annotated[
        Literal["text", "json"], typer.Option("--output", "-o", help="The format to print.")
    ] = "text",
) -> None:
    """Say what a source is. For an adapter: its ranks and modules, and whether it fits a base."""
    from triton_lora.builder.reports import report_on

    try:
        with cleaning_up_when_terminated():
            report = report_on(adapter, base, merge_options(1.0, alpha, skip), allow_other_base)
    except Refusal as refusal:
        if output == "json":
            print(json.dumps({"reason": refusal.reason, "message": refusal.message}, indent=2))
        raise
    if output == "json":
        print(json.dumps(report.to_json(), indent=2))
    else:
        for label, text in _lines(report) if report.kind == "adapter" else _base_lines(report):
            # Names come from the file, and must not steer the terminal.
            print(f"{label + ':':<12}{text if text.isprintable() else ascii(text)}")
    if report.kind == "adapter" and report.base and not report.base.fits:
        raise typer.Exit(1)


def _base_lines(report: "BaseReport") -> Iterator[tuple[str, str]]:
    rows = {
        "Kind": _KINDS[report.kind],
        "Digest": report.digest,
        "Model": report.architecture,
        "Components": _some(report.components or []),
        "Precision": report.precision,
    }
    if engine := report.engine:
        rows |= {
            "Built by": f"TensorRT-LLM {engine.version}",
            "GPUs": str(engine.tensor_parallelism),
            "Limits": f"{engine.max_batch_size} requests of {engine.max_sequence_length} tokens",
            "LoRA": f"up to rank {engine.max_lora_rank} on {_some(engine.lora_modules)}"
            if engine.max_lora_rank
            else "not enabled, so it takes no adapter",
        }
    if report.kind != "pipeline":
        rows["Tokenizer"] = "tokenizer.json" if report.has_tokenizer else "no tokenizer.json"
    yield from ((label, text) for label, text in rows.items() if text)


def _lines(report: "Report") -> Iterator[tuple[str, str]]:
    yield "Kind", "adapter"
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
