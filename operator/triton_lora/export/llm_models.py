"""The folders of language models, laid out as the sidecar does: front, revision, router, engine."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_lora.api.model import Model
from triton_lora.api.recipe import Recipe, Target
from triton_lora.backends.tensorrt_llm.build import (
    BuiltLlm,
    build_merged,
    build_packed,
    build_shared,
)
from triton_lora.backends.tensorrt_llm.serve import engine_folder
from triton_lora.builder.bases import Base
from triton_lora.builder.repository import gather
from triton_lora.export.contents import Contents, Report
from triton_lora.identity.keys import fingerprint, revision_id
from triton_lora.identity.manifests import EngineFacts
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.names import ENGINE_PREFIX, ROUTER, engine_model, revision_model
from triton_lora.identity.parts import engine_part, own_part
from triton_lora.router.config import revision_folder, router_folder
from triton_lora.router.files import router_files
from triton_lora.router.signature import TEXT_SIGNATURE
from triton_lora.router.version.routes import ROUTE_FILE
from triton_lora.triton.config import alias_config_text


class Served(Model):
    """What stands behind an adapter's name. Other backends' adapters are one model each."""

    engine: str | None = None
    task_id: int | None = None


def write_llm_models(
    contents: Contents,
    base: Base,
    adapters: Mapping[str, Path],
    recipes: Mapping[str, Recipe],
    folder: Path,
    mount: str,
    report: Report,
) -> dict[str, Served]:
    if contents.stand_in:
        report("note: This is built with the stand-in toolchain. Only the sandbox can serve it.")
    runtime = "stand-in" if contents.stand_in else None
    target = Target(image="local", runtime=runtime, llmapi=contents.llmapi or None)
    engines: dict[str, EngineFacts] = {}
    served = {}
    for name, recipe in recipes.items():
        engine = engine_model(fingerprint(engine_part(recipe, target).key, contents.serving))
        revision = revision_model(name, fingerprint(own_part(recipe, target).key, engine))
        task_id = None
        with contents.blaming(name):
            if engine not in engines:
                model = folder / engine
                engines[engine] = _write_engine(contents, base, adapters[name], model, report)
                _write(model, engine_folder(engine, engines[engine], contents.serving, mount))
            if contents.mode:
                report(f"Packing {name}")
                given = (base, adapters[name], recipe.options, recipe.precision)
                pack = partial(build_packed, *given)
                task_id = _build_into(folder / revision, pack).task_id
        _write(folder / revision, revision_folder(revision, engine, engines[engine], task_id))
        # The file keeps the version folder through git and object stores.
        id = revision_id(recipe, contents.serving, None)
        alias = ModelFolder(config=alias_config_text(name, revision, TEXT_SIGNATURE, id))
        _write(folder / name, alias, {".keep": b""})
        served[name] = Served(engine=engine, task_id=task_id)
    _write(folder / ROUTER, router_folder(), router_files())
    return served


def left_behind(repository: Path, adapter: str) -> list[str]:
    """The folders that only this adapter needs. Triton would load them, onto the GPU too."""
    engines = {
        path.parents[1].name: str(json.loads(path.read_bytes())["engine"])
        for path in repository.glob(f"*--*/1/{ROUTE_FILE}")
    }
    own = [revision for revision in engines if revision.startswith(f"{adapter}--")]
    its_engines = {engines.pop(revision) for revision in own}
    unused = its_engines & {path.name for path in repository.glob(f"{ENGINE_PREFIX}*")}
    return [*own, *(unused - set(engines.values()))]


def _write_engine(
    contents: Contents, base: Base, adapter: Path, model: Path, report: Report
) -> EngineFacts:
    settings, stand_in = contents.engine, contents.stand_in
    if contents.mode:
        report("Copying the engine" if base.engine else "Building the engine for runtime adapters")
        build = partial(build_shared, base, settings, stand_in=stand_in)
    else:
        report("Merging" if contents.llmapi else "Merging, and building an engine")
        given = (base, adapter, contents.options, settings)
        build = partial(build_merged, *given, stand_in=stand_in, llmapi=contents.llmapi)
    built = _build_into(model, build)
    if built.survival:
        report(f"{built.survival}.")
    facts = built.llm
    assert facts, "every engine has them"
    # So that the export can be a base in its turn.
    (model / "1" / "generation_config.json").write_text(json.dumps({"eos_token_id": facts.end_ids}))
    return facts


def _build_into(model: Path, build: Callable[[Path], BuiltLlm]) -> BuiltLlm:
    model.mkdir()
    with TemporaryDirectory(dir=model) as scratch:
        built = build(Path(scratch))
        gather(built.files, model / "1", movable=Path(scratch))
    return built


def _write(model: Path, order: ModelFolder, files: Mapping[str, bytes] = {}) -> None:
    (model / "1").mkdir(parents=True, exist_ok=True)
    (model / "config.pbtxt").write_text(order.config, "utf-8")
    texts: dict[str, bytes] = {name: text.encode() for name, text in order.texts.items()}
    for name, content in (texts | dict(files)).items():
        (model / "1" / name).write_bytes(content)
