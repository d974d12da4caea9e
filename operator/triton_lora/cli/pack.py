"""`triton-lora pack`: an adapter as TensorRT-LLM's runtime takes it, with no cluster or torch."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from triton_lora.cli.merge import (
    Adapters,
    AllowOtherBase,
    Alphas,
    Scales,
    fetched,
    precision_of,
    stack_of,
)
from triton_lora.errors import Refusal


def pack(
    base: Annotated[
        str, typer.Option(help="A model, an engine or a Triton repository: a folder or an address.")
    ],
    adapter: Adapters,
    out: Annotated[Path, typer.Option(help="The folder to write. It must be new or empty.")],
    dtype: Annotated[
        str | None,
        typer.Option(
            help="The engine's type: float16 or bfloat16. The default is the base's, and float16 "
            "for a base in float32."
        ),
    ] = None,
    scale: Scales = None,
    alpha: Alphas = None,
    warmup: Annotated[
        bool, typer.Option("--warmup", help="Also write raw model_warmup files and their config.")
    ] = False,
    allow_other_base: AllowOtherBase = False,
) -> None:
    """Pack an adapter into the lora_weights and lora_config that TensorRT-LLM takes."""
    from triton_lora.backends.tensorrt_llm.packing.pack import RuntimeLimits, pack_adapter
    from triton_lora.backends.tensorrt_llm.precision import require_16_bits
    from triton_lora.builder.bases import open_base
    from triton_lora.builder.llm.precision import llm_precision
    from triton_lora.lora.merge import require_free, staged
    from triton_lora.lora.stack import plan_stack

    if warmup:
        from triton_lora.backends.tensorrt_llm.packing import warmup as warmups

    given, wanted = stack_of(adapter, scale, alpha, None), precision_of(dtype)
    require_16_bits(wanted, "--dtype")
    require_free(out)
    with fetched(base, given, allow_other_base) as (base_folder, stack):
        model = open_base(base_folder)
        plan = plan_stack(stack, model.index)
        if model.engine:
            packed = model.pack_for_engine(plan)
        else:
            packed = pack_adapter(plan, model, RuntimeLimits(), llm_precision(model.index, wanted))
        rows, precision, task_id = packed.rows, packed.precision, packed.task_id()
        if wanted not in (None, precision):
            raise Refusal(
                "InvalidOptions",
                f"--dtype is {wanted}, and the engine takes only its own type, {precision}. "
                "Leave --dtype out.",
            )
        with staged(out) as folder:
            packed.write(folder)
            if warmup:
                warmups.write_warmup(folder, packed, task_id)
    notes = list(plan.reading_notes)
    if any(row.module == "qkv_proj" for row in rows):
        notes.append("qkv_proj is fused, so this is right only for an engine on one GPU.")
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    print(f"Wrote {out}, with {len(rows)} modules in {precision}.")
    if warmup:
        print(
            f"Copy {warmups.WARMUP_FOLDER}/ beside the engine model's config.pbtxt, and append "
            f"{warmups.WARMUP_CONFIG} to that. Its input lora_weights must be "
            f"TYPE_{precision.upper()}."
        )
    print(f"Task id: {task_id}")
