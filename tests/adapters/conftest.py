import pytest

from tests.adapters.models import tiny, train


@pytest.fixture
def llama(tmp_path):
    """A base and its PEFT adapter, saved in `tmp_path` and returned as models."""
    model = tiny("LlamaForCausalLM")
    model.save_pretrained(tmp_path / "base")
    adapted = train(model, target_modules=["q_proj", "v_proj"])
    adapted.save_pretrained(tmp_path / "adapter")
    return model, adapted


@pytest.fixture(autouse=True, scope="package")
def _one_thread():
    """On models this small, torch's threads spend their time waiting for each other."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
