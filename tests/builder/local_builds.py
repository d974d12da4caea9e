"""Runs the build pipeline on folders, and keeps the exports, which take seconds each."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnxruntime

from tests.builder.tiny_models import TINY_MODELS, Sample, TinyModel
from triton_lora.api.recipe import ANY_TARGET, EngineSettings, MergeOptions, Recipe, Stacked
from triton_lora.builder import pipeline
from triton_lora.builder.bases import open_base
from triton_lora.builder.interface import BuildInputs, Built, Candidate
from triton_lora.builder.onnx.description import read_description
from triton_lora.builder.onnx.export import export_base
from triton_lora.builder.onnx.patch import match_updates
from triton_lora.builder.probes.probing import probe_merged
from triton_lora.builder.tasks import task_definition
from triton_lora.identity.keys import export_key
from triton_lora.identity.parts import engine_part, own_part
from triton_lora.lora.base.checkpoint import read_base_index
from triton_lora.lora.plan import plan_merge
from triton_lora.lora.stack import Entry
from triton_lora.sources.digest import digest_folder
from triton_lora.verification.probes import Probes


@dataclass(frozen=True)
class Trained:
    task: str
    base: Path
    adapter: Path
    sample: Sample


class LocalBuilds:
    def __init__(self, root: Path, exports: Path | None = None):
        self._root, self._exports = root, exports or root
        self._bases, self._engines = {}, {}

    def folder(self) -> Path:
        return Path(mkdtemp(dir=self._root))

    def train(self, model: str | TinyModel, **lora) -> Trained:
        model = TINY_MODELS[model] if isinstance(model, str) else model
        if model.new_base not in self._bases:
            self._bases[model.new_base] = self.folder()
            model.write_base(self._bases[model.new_base])
        base, adapter = self._bases[model.new_base], self.folder()
        return Trained(model.task, base, adapter, model.write_adapter(base, adapter, **lora))

    def export(self, trained: Trained, **settings) -> Path:
        return self._export(trained, _recipe(trained, 1.0, settings))

    def _export(self, trained: Trained, recipe: Recipe) -> Path:
        out = self._exports / export_key(recipe)
        if not (out / "export.json").exists():
            export_base(trained.base, recipe.fit, recipe.engine, out)
        return out

    def build(self, trained: Trained, scale=1.0, export=None, timings=None, **settings) -> Built:
        """`timings` is a list of TensorRT's timing caches. It reads the last, and adds its own."""
        recipe, timings = _recipe(trained, scale, settings), timings or [b""]
        inputs = BuildInputs(
            recipe,
            ANY_TARGET,
            open_base(trained.base),
            adapter=lambda _: trained.adapter,
            export=lambda: export or self._export(trained, recipe),
            read_timings=lambda: timings[-1],
            write_timings=timings.append,
        )
        return pipeline.build(inputs, self.folder())

    def runtime(self, trained: Trained, *further: Entry, scale=1.0, per_request=None, **settings):
        """Returns the packed adapter, and a function that builds its engine or finds it."""
        recipe = _recipe(trained, scale, {"lora": {}} | settings, "Runtime", further)
        recipe = recipe.replace(scale_per_request=per_request)
        paths = {"adapter": trained.adapter} | {str(each.path): each.path for each in further}

        def build(part):
            export = partial(self._export, trained, recipe)
            inputs = BuildInputs(*part, open_base(trained.base), paths.__getitem__, export)
            return pipeline.build(inputs, self.folder())

        def engine():
            part = engine_part(recipe, ANY_TARGET)
            if part.key not in self._engines:
                self._engines[part.key] = build(part)
            return self._engines[part.key]

        return build(own_part(recipe, ANY_TARGET)), engine

    def serve_runtime(self, packed: Built, engine: Built, run_engine=None):
        """Returns a function that infers as Triton's ensemble does."""
        folder = packed.files["factors/model.onnx"].parents[1]
        members = {name: open_model(folder / name) for name in packed.members}
        steps = [(members["factors"], packed.members["factors"])]
        steps.append((run_engine or self.serve(engine), engine.signature))
        steps += [(members["head"], packed.members["head"])] if "head" in members else []

        def infer(inputs):
            tensors = dict(inputs)
            for run, signature in steps:
                tensors |= run({each.name: tensors[each.name] for each in signature.inputs})
            return {each.name: tensors[each.name] for each in packed.signature.outputs}

        return infer

    def probes(self, trained: Trained, **settings) -> Probes:
        """Computes the probes without building an engine."""
        export, engine = self.export(trained, **settings), EngineSettings(**settings)
        description = read_description(export)
        plan = plan_merge(trained.adapter, read_base_index(trained.base), MergeOptions())
        inputs = task_definition(trained.task).inputs(description.config, engine)
        patch = match_updates(export, description, plan)
        return probe_merged(patch, inputs, engine.max_batch_size, self.folder())

    def serve(self, built: Built):
        """Lays the files out as in a version folder, and returns a function that infers."""
        version = self.folder()
        for name, path in built.files.items():
            shutil.copyfile(path, version / name)
        return open_model(version)


def _recipe(trained: Trained, scale: float, settings: dict, mode=None, further=()) -> Recipe:
    engine = EngineSettings(**{"backend": "onnxruntime"} | settings)
    options, base = MergeOptions(scale=scale), open_base(trained.base)
    candidate = Candidate(base, trained.adapter, options, engine, trained.task, mode, further)
    return Recipe(
        base=digest_folder(trained.base),
        adapter="adapter",
        options=options,
        fit=pipeline.check(candidate, None)[0],
        engine=engine,
        mode=mode,
        stack=[Stacked(adapter=str(each.path), options=each.options) for each in further] or None,
    )


def open_model(version: Path):
    session = onnxruntime.InferenceSession(version / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, dict(inputs)), strict=True))


def assert_answers(infer, sample: Sample, tolerance=1e-4):
    answers = infer(sample.inputs)
    assert list(answers) == list(sample.outputs)
    for name, expected in sample.outputs.items():
        assert (answers[name].shape, answers[name].dtype) == (expected.shape, np.float32)
        assert np.linalg.norm(answers[name] - expected) <= tolerance * np.linalg.norm(expected)
