"""Every use of TensorRT, recorded during real builds on RTX, must exist in TensorRT 10 and 11."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.tensorrt.test_engines import one_operator
from triton_lora.api.recipe import EngineSettings
from triton_lora.backends.tensorrt import build as tensorrt
from triton_lora.builder.tasks.definition import Input
from triton_lora.errors import Refusal

BINDINGS = Path(sys.prefix, "tensorrt-bindings")
ENTRY_POINTS = [
    *(f"createInfer{name}_INTERNAL" for name in ("Builder", "Refitter", "Runtime")),
    *(f"createNvOnnx{name}_INTERNAL" for name in ("Parser", "ParserRefitter")),
    *("getBuilderPluginRegistry", "getNvOnnxParserVersion", "getPluginRegistry"),
    "initLibNvInferPlugins",
]


class Recorder:
    """Stands before a TensorRT object, and notes each name with the number of its arguments."""

    def __init__(self, target, name, uses):
        self.__dict__.update(target=target, label=name, uses=uses)

    def __getattr__(self, name):
        target = self.target
        owner = target.__name__ if isinstance(target, type) else type(target).__name__
        label = f"{'trt' if owner == 'module' else owner}.{name}"
        self.uses.setdefault(label, None)
        return self._wrapped(getattr(target, name), label)

    def __call__(self, *arguments):
        is_class = isinstance(self.target, type)
        self.uses[f"{self.target.__name__}.__init__" if is_class else self.label] = len(arguments)
        plain = (each.target if isinstance(each, Recorder) else each for each in arguments)
        return self._wrapped(self.target(*plain), self.label)

    def __mro_entries__(self, _):
        return (self.target,)

    def __int__(self):
        return int(self.target)

    def __str__(self):
        return str(self.target)

    def _wrapped(self, value, label):
        is_data = isinstance(value, int | str | None) or type(value).__name__ == "IHostMemory"
        return value if is_data else Recorder(value, label, self.uses)


@pytest.fixture
def uses(rtx, monkeypatch, tmp_path):
    uses, (product, module) = {}, tensorrt.import_tensorrt()
    monkeypatch.setattr(tensorrt, "import_tensorrt", lambda: (product, Recorder(module, "", uses)))
    inputs = [Input("x", "FP32", (4,))]
    tensorrt.compile_engine(one_operator(tmp_path, "Relu"), inputs, EngineSettings(), tmp_path, b"")
    with pytest.raises(Refusal):
        tensorrt.compile_engine(
            one_operator(tmp_path, "Homemade"), inputs, EngineSettings(), tmp_path, b""
        )
    return uses


def listed(major, folder):
    if not (BINDINGS / major).exists():
        pytest.skip("NVIDIA's bindings are not installed: run make test")
    source = "".join(f"void *{name}() {{ return 0; }}" for name in ENTRY_POINTS)
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        placeholder = ["gcc", "-shared", "-xc", "-", "-o", folder / f"lib{library}.so.{major}"]
        subprocess.run(placeholder, input=source, text=True, check=True)
    paths = {"PYTHONPATH": str(BINDINGS / major), "LD_LIBRARY_PATH": str(folder)}
    script = Path(__file__).with_name("list_bindings.py")
    return json.loads(subprocess.check_output([sys.executable, script], env=os.environ | paths))


def takes(signature, count):
    parameters = re.findall(r"(?:^|, )(\w+): (.*?)(?=, \w+: |$)", signature)[1:]
    return sum(" = " not in kind for _, kind in parameters) <= count <= len(parameters)


@pytest.mark.parametrize("major", ["10", "11"])
def test_every_call_exists_with_its_arguments(uses, major, tmp_path):
    names = listed(major, tmp_path)
    assert ("BuilderFlag.FP16" in names) == (major == "10")
    assert set(uses) - set(names) == set()
    for name, count in uses.items():
        assert count is None or any(takes(each, count) for each in names[name]), name

    # A name of TensorRT's in the source that no build above reached would go unchecked.
    source = ast.parse(Path(tensorrt.__file__).read_text())
    objects = {"trt", "builder", "network", "parser", "config", "profile", "cache"}
    written = {
        node.attr
        for node in ast.walk(source)
        if isinstance(node, ast.Attribute) and ast.unparse(node).partition(".")[0] in objects
    }
    assert written <= {name.partition(".")[2] for name in uses}
