import pytest

from tests.llm.engine_checks import Trained


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    return Trained.write(tmp_path_factory.mktemp("trained"))


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setenv("TRITON_LORA_LLM_STAND_IN", "1")
