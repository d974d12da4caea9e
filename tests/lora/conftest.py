import pytest

from tests.lora.models import tiny, train


@pytest.fixture
def llama(tmp_path):
    """A base and its PEFT adapter, saved in `tmp_path` and returned as models."""
    model = tiny("LlamaForCausalLM")
    model.save_pretrained(tmp_path / "base")
    adapted = train(model, target_modules=["q_proj", "v_proj"])
    adapted.save_pretrained(tmp_path / "adapter")
    return model, adapted
