"""`triton-lora build` on models from the Hugging Face Hub, against their libraries."""

import pytest
from typer.testing import CliRunner

from tests.builder.local_builds import open_model
from tests.published.models import PUBLISHED, assert_as_the_library
from triton_lora.cli.main import app

# Each takes half a minute. CI has pairs, sentence modules and spans, and tiny models of the rest.
_MARKS = dict.fromkeys(("embedder",), pytest.mark.slow)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=_MARKS.get(name, pytest.mark.release)) for name in PUBLISHED]
)
def test_the_built_model_answers_as_its_library(name, tmp_path, monkeypatch):
    published, adapter, out = PUBLISHED[name], tmp_path / "adapter", tmp_path / "models"
    sample = published.train(published.repository, adapter)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    options = {"base": published.uri, "adapter": adapter, "name": name, "out": out}
    arguments = ["build", "--backend=onnxruntime", *(f"--{k}={v}" for k, v in options.items())]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)

    assert f"fits the base, for {published.task}" in result.stderr
    assert_as_the_library(open_model(out / name / "1")(sample.inputs), sample)
