import copy
import shutil
from pathlib import Path

import peft
import pytest

from tests.lora.models import tiny, train


@pytest.fixture(autouse=True)
def _short_model_card(monkeypatch):
    """PEFT compiles the card's template on every save, which takes longer than a tiny merge."""

    def write_card(self, folder):
        Path(folder, "README.md").write_text("# An adapter\n")

    monkeypatch.setattr(peft.PeftModel, "create_or_update_model_card", write_card)


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("llama"), tiny("LlamaForCausalLM")
    model.save_pretrained(folder / "base")
    adapted = train(model, target_modules=["q_proj", "v_proj"])
    adapted.save_pretrained(folder / "adapter")
    return folder, (model, adapted)


@pytest.fixture
def llama(saved_llama, tmp_path):
    """A base and its PEFT adapter, saved in `tmp_path` and returned as models."""
    folder, models = saved_llama
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    return copy.deepcopy(models)
