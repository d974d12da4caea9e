from importlib.util import find_spec

import pytest

from tests.builder.local_builds import LocalBuilds
from tests.llm.tiny import write_adapter, write_base
from triton_lora.backends.tensorrt import build as tensorrt


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    """tests/backends has an instance of its own, so the exports lie where both find them."""
    exports = tmp_path_factory.getbasetemp() / "exports"
    return LocalBuilds(tmp_path_factory.mktemp("builds"), exports)


@pytest.fixture
def rtx(monkeypatch):
    if find_spec("tensorrt_rtx_bindings") is None:
        pytest.skip("the TensorRT-RTX wheels are not installed")
    monkeypatch.setenv(tensorrt.RTX_VARIABLE, "1")


@pytest.fixture(scope="session")
def llm(tmp_path_factory):
    """The folders of a tiny Llama with a tokenizer, and of a PEFT adapter for it."""
    folder = tmp_path_factory.mktemp("llm")
    base = write_base(folder / "base")
    return base, write_adapter(base, folder / "adapter", sharpen=False)
