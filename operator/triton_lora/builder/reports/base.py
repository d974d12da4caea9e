"""What `triton-lora inspect` says about a base."""

from pathlib import Path
from typing import Literal

from triton_lora.api.model import Model
from triton_lora.builder.bases import open_base
from triton_lora.lora.base.checkpoint import PIPELINE_INDEX, pipeline_components
from triton_lora.lora.formats.dtypes import STORED_AS


class EngineReport(Model):
    version: str
    tensor_parallelism: int
    max_batch_size: int
    max_sequence_length: int
    max_lora_rank: int | None
    lora_modules: list[str]


class BaseReport(Model):
    kind: Literal["model", "pipeline", "engine", "repository"]
    digest: str
    architecture: str | None = None
    precision: str | None = None
    has_tokenizer: bool | None = None
    components: list[str] | None = None
    engine: EngineReport | None = None


def describe_base(
    folder: Path, kind: Literal["model", "engine", "repository"], digest: str
) -> BaseReport:
    if (folder / PIPELINE_INDEX).exists():
        return BaseReport(kind="pipeline", digest=digest, components=pipeline_components(folder))
    base = open_base(folder)
    report = BaseReport(
        kind=kind, digest=digest, has_tokenizer=(folder / "tokenizer.json").is_file()
    )
    if (engine := base.engine) is None:
        types = {tensor.dtype for tensor in base.index.tensors.values()}
        precision = ", ".join(name for name, dtype in STORED_AS.items() if dtype in types)
        return report.replace(
            architecture=next(iter(base.index.architectures), None), precision=precision
        )
    limits = EngineReport(
        version=engine.version,
        tensor_parallelism=engine.tensor_parallelism,
        max_batch_size=engine.build_config.max_batch_size,
        max_sequence_length=engine.build_config.max_seq_len,
        max_lora_rank=engine.lora.max_rank if engine.lora else None,
        lora_modules=list(engine.lora.modules or ()) if engine.lora else [],
    )
    architecture = engine.pretrained_config.architecture
    return report.replace(architecture=architecture, precision=engine.precision, engine=limits)
