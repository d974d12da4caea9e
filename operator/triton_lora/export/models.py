"""Runs the build pipeline on local files, and writes Triton's model folders.

A language model gets the folders that the sidecar would give it: alias, revision, router, engine.
"""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from triton_lora.api.model import Model
from triton_lora.api.recipe import Recipe, Stacked
from triton_lora.backends.factors import ensemble_folder, member_folders
from triton_lora.backends.interface import ServedModel
from triton_lora.backends.registry import build_of, serve_of
from triton_lora.builder import pipeline
from triton_lora.builder.bases import Base, open_base
from triton_lora.builder.interface import BuildInputs, Built, Candidate, Launch, files_in
from triton_lora.builder.onnx.description import read_description
from triton_lora.errors import Refusal
from triton_lora.export.contents import Contents, Report
from triton_lora.identity.jobs import HubModel
from triton_lora.identity.keys import export_key, fingerprint, revision_id
from triton_lora.identity.manifests import EngineFacts
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.names import ROUTER, SHARED_MODEL, engine_model, revision_model
from triton_lora.identity.parts import Part, engine_part, own_part
from triton_lora.lora.stack import Entry
from triton_lora.router.config import revision_folder, router_folder
from triton_lora.router.files import engine_files, router_files
from triton_lora.router.signature import TEXT_SIGNATURE
from triton_lora.router.version.routes import ROUTE_FILE
from triton_lora.sources import local_copy
from triton_lora.triton.config import alias_config_text


class Served(Model):
    """What stands behind an adapter's name. Both are absent where the adapter is one model."""

    engine: str | None = None
    task_id: int | None = None


@dataclass(frozen=True)
class Written:
    adapters: dict[str, Served]
    engines: list[str]
    """Those that generate text."""
    launch: Launch
    takes_factors: bool


def write_models(
    contents: Contents, folder: Path, mount: str, report: Report, beside: Path | None = None
) -> Written:
    """Builds every adapter into `folder`, which Triton will see at `mount`.

    `beside` is a repository that the models will join. An engine for factors that it has is used.
    """
    builder = build_of(contents.engine.backend)
    builder.require_precision(contents.engine.stated_precision, "--precision")
    builder.require_toolchain(contents.target)
    with ExitStack() as sources:
        adapters = {}
        for name, address in contents.adapters.items():
            with contents.blaming(name):
                adapters[name] = sources.enter_context(local_copy(address, kind="adapter"))
        stacked = [
            (sources.enter_context(local_copy(address, kind="adapter")), options)
            for address, options in contents.further
        ]
        base_files = sources.enter_context(local_copy(contents.base, kind="base"))
        base = open_base(base_files.path)
        if base.engine and contents.generates_text:
            base.require_usable()
        trained_on = None if contents.allow_other_base else HubModel(uri=contents.base)
        options, engine, mode = contents.options, contents.engine, contents.mode
        further = [Entry(files.path, own) for files, own in stacked]
        # All are checked before the first build takes minutes.
        recipes = {}
        for name, files in adapters.items():
            candidate = Candidate(base, files.path, options, engine, contents.task, mode, further)
            with contents.blaming(name):
                fit, notes = pipeline.check(candidate, trained_on)
            for note in notes:
                report(f"note: {note}")
            report(f"The adapter {name} fits the base, for {fit.task}")
            recipes[name] = Recipe(
                base=base_files.digest,
                adapter=files.digest,
                options=options,
                fit=fit,
                engine=engine,
                mode=mode,
                stack=[Stacked(adapter=each.digest, options=own) for each, own in stacked] or None,
                scale_per_request=contents.scale_per_request or None,
            )
        paths = {e.digest: e.path for e in (*adapters.values(), *(each for each, _ in stacked))}
        writer, served = _Writer(contents, base, paths, folder, mount, report), {}
        add = writer.add_with_factors if mode else writer.add_model
        for name, recipe in recipes.items():
            with contents.blaming(name):
                served[name] = (writer.add_routed if contents.generates_text else add)(name, recipe)
        for name, part in writer.shared.items():
            if not (beside and (beside / name).is_dir()):
                writer.add_shared(name, part)
    if writer.engines:
        _write(folder / ROUTER, router_folder(), router_files())
    launch = builder.launch(list(writer.engines.values()))
    return Written(served, sorted(writer.engines), launch, bool(writer.shared))


def left_behind(repository: Path, adapter: str, new: Path) -> list[str]:
    """Returns the folders that only the earlier `adapter` needs. Triton would still load them."""
    own = [path.parents[1].name for path in repository.glob(f"{adapter}--*/1/{ROUTE_FILE}")]
    configs = [*repository.glob("*/config.pbtxt"), *new.glob("*/config.pbtxt")]
    called, needed = set[str](), set[str]()
    for path in configs:
        is_replaced = path.parents[1] == repository and path.parent.name in (adapter, *own)
        names = {each[0].decode() for each in re.finditer(SHARED_MODEL.encode(), path.read_bytes())}
        (called if is_replaced else needed).update(names - {path.parent.name})
    return [*own, *(called - needed)]


@dataclass(frozen=True)
class _Writer:
    contents: Contents
    base: Base
    adapters: Mapping[str, Path]
    """By their digests."""
    folder: Path
    mount: str
    report: Report
    engines: dict[str, EngineFacts] = field(default_factory=dict)
    shared: dict[str, Part] = field(default_factory=dict)
    """The engines for factors that the adapters need, by name."""

    def add_model(self, name: str, recipe: Recipe) -> Served:
        """Writes one model that clients call directly."""
        backend, precision = recipe.engine.backend, recipe.engine.precision
        self.report(f"Merging {name}, and building for {backend} in {precision}")
        built = self._build(name, Part(recipe, self.contents.target))
        self._note_noise(built, recipe)
        self._write_config(name, built, revision_id(recipe, self.contents.serving, None))
        return Served()

    def add_with_factors(self, name: str, recipe: Recipe) -> Served:
        """Writes an ensemble and its small models. The engine comes last, as it takes longest."""
        serving, target = self.contents.serving, self.contents.target
        shared, own = engine_part(recipe, target), own_part(recipe, target)
        engine = engine_model(fingerprint(shared.key, serving))
        self.report(f"Packing {name}")
        built, digest = self._build(name, own), fingerprint(own.key, name)
        assert built.members
        self._note_noise(built, recipe)
        for model, folder in member_folders(digest, built.members).items():
            (self.folder / model).mkdir()
            (self.folder / name / "1" / str(folder.member)).rename(self.folder / model / "1")
            _write(self.folder / model, folder)
        given = (built.signature, built.members, revision_id(recipe, serving, None))
        _write(self.folder / name, ensemble_folder(name, digest, engine, *given))
        self.shared[engine] = shared
        return Served(engine=engine)

    def add_shared(self, name: str, part: Part) -> None:
        self.report("Building the engine for runtime adapters")
        self._write_config(name, self._build(name, part))

    def _note_noise(self, built: Built, recipe: Recipe) -> None:
        if built.inconclusive:
            precision = recipe.engine.precision
            self.report(f"note: The adapter's effect is below the noise of {precision} on a GPU.")

    def add_routed(self, name: str, recipe: Recipe) -> Served:
        """Writes an alias, its revision, and the engine unless an earlier adapter shares it."""
        serving, target, task_id = self.contents.serving, self.contents.target, None
        shared, own = engine_part(recipe, target), own_part(recipe, target)
        engine = engine_model(fingerprint(shared.key, serving))
        revision = revision_model(name, fingerprint(own.key, engine))
        if engine not in self.engines:
            what = "the engine for runtime adapters" if recipe.mode else f"{name}, merged"
            self.report("Copying the engine" if self.base.engine else f"Building {what}")
            built = self._build(engine, shared)
            assert built.llm, "every engine has them"
            self.engines[engine] = built.llm
            self._write_config(engine, built)
            # So that the export can be a base in its turn.
            end_tokens = json.dumps({"eos_token_id": built.llm.end_ids})
            (self.folder / engine / "1" / "generation_config.json").write_text(end_tokens)
        if recipe.mode:
            self.report(f"Packing {name}")
            task_id = self._build(revision, own).task_id
        facts, id = self.engines[engine], revision_id(recipe, serving, None)
        _write(self.folder / revision, revision_folder(revision, engine, facts, task_id))
        alias = alias_config_text(name, revision, TEXT_SIGNATURE, id)
        # The file keeps the version folder through git and object stores.
        _write(self.folder / name, ModelFolder(config=alias), {".keep": b""})
        return Served(engine=engine, task_id=task_id)

    def _build(self, model: str, part: Part) -> Built:
        """Builds an artifact into the model's version folder."""
        export = partial(_cached_export, self.base.folder(), part.recipe, self.report)
        inputs = BuildInputs(part.recipe, part.target, self.base, self.adapters.__getitem__, export)
        version = self.folder / model / "1"
        with TemporaryDirectory(dir=self.folder) as scratch:
            built = pipeline.build(inputs, Path(scratch))
            kept = files_in(self.base.folder(), built.from_base) if built.from_base else {}
            _gather(built.files | kept, version, movable=Path(scratch))
        if built.survival:
            self.report(f"{built.survival}.")
        return built

    def _write_config(self, model: str, built: Built, revision: str | None = None) -> None:
        served = ServedModel(
            model, built.signature, self.contents.serving, built.llm, self.mount, revision
        )
        _write(self.folder / model, serve_of(self.contents.engine.backend).model_folder(served))


def _write(model: Path, folder: ModelFolder, files: Mapping[str, bytes] = {}) -> None:
    (model / "1").mkdir(parents=True, exist_ok=True)
    (model / "config.pbtxt").write_text(folder.config, "utf-8")
    texts: dict[str, bytes] = {name: text.encode() for name, text in folder.texts.items()}
    for name, content in (texts | engine_files(folder.code) | dict(files)).items():
        (model / "1" / name).write_bytes(content)


def _gather(files: Mapping[str, Path], version: Path, movable: Path) -> None:
    """Moves in the files under `movable`, and copies the others: onnxruntime refuses links."""
    for name, path in files.items():
        (version / name).parent.mkdir(parents=True, exist_ok=True)
        if path.is_relative_to(movable) and not path.is_symlink():
            path.rename(version / name)
        else:
            shutil.copyfile(path, version / name)


def _cached_export(base_folder: Path, recipe: Recipe, report: Report) -> Path:
    """Returns the base's export from a cache on the local disk. Only a miss imports torch."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "triton-lora")
    folder = cache / "exports" / export_key(recipe)
    if _is_usable(folder):
        report(f"Using the base's export in {folder}")
        return folder

    report(f"Exporting the base to {folder}. Further adapters of it skip this step")
    from triton_lora.builder.onnx.export import export_base

    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        fresh = Path(scratch, "export")
        export_base(base_folder, recipe.fit, recipe.engine, fresh)
        # Another build may have made it meanwhile, and be reading it.
        if not _is_usable(folder):
            shutil.rmtree(folder, ignore_errors=True)
            fresh.rename(folder)
    return folder


def _is_usable(folder: Path) -> bool:
    try:
        read_description(folder)
    except Refusal:
        return False
    return True
