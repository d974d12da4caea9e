"""Runs the three steps of a build as the Jobs do, and keeps exports, which take seconds each."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnxruntime

from tests.builder.tiny_models import TINY_MODELS, Sample, TinyModel
from triton_lora.api.recipe import EngineSettings, MergeOptions
from triton_lora.builder.bases import open_base
from triton_lora.builder.onnx.build import BuiltModel, build_model
from triton_lora.builder.onnx.description import read_description
from triton_lora.builder.onnx.export import export_base
from triton_lora.builder.onnx.fit import check_fit
from triton_lora.builder.onnx.patch import match_updates
from triton_lora.builder.probes.probing import make_probes
from triton_lora.builder.tasks import task_definition
from triton_lora.identity.keys import export_settings
from triton_lora.lora.base.checkpoint import read_base_index
from triton_lora.lora.plan import plan_merge
from triton_lora.verification.probes import Probes


@dataclass(frozen=True)
class Trained:
    task: str
    base: Path
    adapter: Path
    sample: Sample


class JobContext:
    def __init__(self, root: Path):
        self._root = root
        self._bases = {}
        self._exports = {}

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
        engine = EngineSettings(**settings)
        fit, _ = check_fit(
            open_base(trained.base), trained.adapter, MergeOptions(), trained.task, engine
        )
        key = (trained.base, fit.model_dump_json(), export_settings(engine))
        if key not in self._exports:
            export_base(trained.base, fit, engine, out := self.folder())
            self._exports[key] = out
        return self._exports[key]

    def build(self, trained: Trained, scale=1.0, timings=b"", **settings) -> BuiltModel:
        return build_model(
            self.export(trained, **settings),
            read_base_index(trained.base),
            trained.adapter,
            MergeOptions(scale=scale),
            EngineSettings(**{"backend": "onnxruntime"} | settings),
            self.folder(),
            timings,
        )

    def probes(self, trained: Trained, **settings) -> Probes:
        """Without the engine."""
        export, engine = self.export(trained, **settings), EngineSettings(**settings)
        description = read_description(export)
        plan = plan_merge(trained.adapter, read_base_index(trained.base), MergeOptions())
        inputs = task_definition(trained.task).inputs(description.config, engine)
        patch = match_updates(export, description, plan)
        return make_probes(patch, inputs, engine.max_batch_size, self.folder())

    def serve(self, built: BuiltModel):
        """Lays the files out as in a version folder, and returns a function that infers."""
        version = self.folder()
        for name, path in built.files.items():
            shutil.copyfile(path, version / name)
        return open_model(version)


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
