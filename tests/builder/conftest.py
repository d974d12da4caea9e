from importlib.util import find_spec

import pytest

from tests.builder.workshop import Workshop
from triton_lora.builder.backends import tensorrt


@pytest.fixture(scope="session")
def workshop(tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("workshop"))


@pytest.fixture
def rtx(monkeypatch):
    if find_spec("tensorrt_rtx_bindings") is None:
        pytest.skip("the TensorRT-RTX wheels are not installed")
    monkeypatch.setenv(tensorrt.RTX_VARIABLE, "1")
