"""Does what the Jobs do, and writes Triton's model folders."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from triton_lora.api.recipe import Fit, Recipe
from triton_lora.backends.interface import ServedModel
from triton_lora.backends.registry import serve_of
from triton_lora.backends.tensorrt.build import import_tensorrt
from triton_lora.backends.tensorrt_llm.fit import check_llm_fit, require_text
from triton_lora.builder.bases import Base, open_base
from triton_lora.builder.onnx.build import build_model
from triton_lora.builder.onnx.export_cache import cached_export
from triton_lora.builder.onnx.fit import check_fit
from triton_lora.builder.repository import gather
from triton_lora.builder.trained_on import require_trained_on
from triton_lora.export.contents import Contents, Report
from triton_lora.export.llm_models import Served, write_llm_models
from triton_lora.identity.keys import revision_id
from triton_lora.sources import local_copy
from triton_lora.verification.probes import is_conclusive


@dataclass(frozen=True)
class Written:
    adapters: dict[str, Served]
    needs_orchestrator: bool = False
    """For an engine on several GPUs, or several engines: NVIDIA supports one in a process."""

    @property
    def engines(self) -> list[str]:
        return sorted({served.engine for served in self.adapters.values() if served.engine})


def write_models(contents: Contents, folder: Path, mount: str, report: Report) -> Written:
    """`mount` is the path at which Triton will see what is now in `folder`."""
    if contents.backend == "tensorrt":
        import_tensorrt()  # fails now, instead of after the export
    with ExitStack() as sources:
        adapters = {}
        for name, address in contents.adapters.items():
            with contents.blaming(name):
                adapters[name] = sources.enter_context(local_copy(address, kind="adapter"))
        base_files = sources.enter_context(local_copy(contents.base, kind="base"))
        base = open_base(base_files.path)
        # All of them, before the first build takes minutes.
        recipes = {}
        for name, files in adapters.items():
            with contents.blaming(name):
                fit, notes = _check_fit(contents, base, files.path)
            for note in notes:
                report(f"note: {note}")
            report(f"The adapter {name} fits the base, for {fit.task}")
            recipes[name] = Recipe(
                base=base_files.digest,
                adapter=files.digest,
                options=contents.options,
                fit=fit,
                engine=contents.engine,
                mode=contents.mode,
            )
        paths = {name: files.path for name, files in adapters.items()}
        if contents.is_llm:
            served = write_llm_models(contents, base, paths, recipes, folder, mount, report)
            is_split = any(recipe.tensor_parallelism > 1 for recipe in recipes.values())
            are_several = len({each.engine for each in served.values()}) > 1
            return Written(served, (is_split or are_several) and not contents.llmapi)
        for name, recipe in recipes.items():
            with contents.blaming(name):
                _write_graph(contents, base, paths[name], recipe, folder / name, report)
        return Written(dict.fromkeys(recipes, Served()))


def _check_fit(contents: Contents, base: Base, adapter: Path) -> tuple[Fit, list[str]]:
    if not contents.allow_other_base:
        require_trained_on(adapter, contents.options, contents.base, base.settings())
    given = (adapter, contents.options, contents.task, contents.engine)
    if not contents.is_llm:
        return check_fit(base, *given)
    if base.engine:
        require_text(base)
    return check_llm_fit(base, *given, contents.mode)


def _write_graph(
    contents: Contents, base: Base, adapter: Path, recipe: Recipe, model: Path, report: Report
) -> None:
    engine, version = contents.engine, model / "1"
    export = cached_export(base.folder(), recipe, report)
    report(f"Merging {model.name}, and building for {contents.backend} in {engine.precision}")
    built = build_model(export, base.index, adapter, contents.options, engine, version)
    report(f"{built.survival}.")
    if not is_conclusive(built.probes):
        report(f"note: The adapter's effect is below the noise of {engine.precision} on a GPU.")
    gather(built.files, version)
    serving, id = contents.serving, revision_id(recipe, contents.serving, None)
    served = ServedModel(model.name, built.signature, serving, revision=id)
    (model / "config.pbtxt").write_text(serve_of(contents.backend).model_folder(served).config)
