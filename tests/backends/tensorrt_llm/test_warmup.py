"""`pack --warmup` on real Triton, whose tensorrtllm backend is the stand-in."""

import shutil

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException
from typer.testing import CliRunner

from tests.llm.builds import build_shared
from tests.llm.server import triton_server
from tests.llm.tiny import PROMPTS, TOKENS, Reference, write_adapter, write_base
from triton_lora.api.serving import ServingSettings
from triton_lora.backends.tensorrt_llm.serve import engine_folder
from triton_lora.cli.main import app


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warmup")
    base = write_base(folder / "base")
    patterned = {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}}
    adapters = [
        write_adapter(base, folder / "a", 1),
        write_adapter(base, folder / "b", 2, **patterned),
    ]
    return base, {adapter: Reference(base, adapter) for adapter in adapters}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("repository")


@pytest.fixture(scope="module")
def server(repository):
    with triton_server(repository) as server:
        yield server


def write_model(base, model, precision):
    built = build_shared(base, model / "1", precision=precision)
    order = engine_folder(model.name, built.llm, ServingSettings(), str(model.parent))
    (model / "config.pbtxt").write_text(order.config)


def add_warmup(model, adapter, out):
    """Does what the command says to do, and returns the task id."""
    arguments = ["pack", "--base", model, "--adapter", adapter, "--out", out, "--warmup"]
    said = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
    shutil.copytree(out / "warmup", model / "warmup", dirs_exist_ok=True)
    with (model / "config.pbtxt").open("a") as config:
        config.write((out / "model_warmup.pbtxt").read_text())
    return int(said.rpartition("Task id: ")[2])


def text_of(server, model, task_id, tokenizer, prompt):
    ids = tokenizer.encode(prompt).ids
    request = {
        "input_ids": np.int32([ids]),
        "input_lengths": np.int32([[len(ids)]]),
        "request_output_len": np.int32([[TOKENS]]),
        "lora_task_id": np.uint64([[task_id]]),
    }
    (answer,) = server.stream(model, request)
    return tokenizer.decode(answer["output_ids"].ravel().tolist())


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_after_warmup_the_task_id_alone_gives_pefts_text(
    trained, server, repository, tmp_path, precision
):
    (base, references), model = trained, repository / precision
    write_model(base, model, precision)
    task_ids = [add_warmup(model, adapter, tmp_path / adapter.name) for adapter in references]

    server.client.load_model(model.name)

    texts = set()
    for task_id, reference in zip(task_ids, references.values(), strict=True):
        for prompt in PROMPTS:
            text = text_of(server, model.name, task_id, reference.tokenizer, prompt)
            assert text == reference.answer(prompt).text
            texts.add(text)
    assert len(texts) == len(references) * len(PROMPTS)
    with pytest.raises(InferenceServerException, match="not found in cache"):
        text_of(server, model.name, task_ids[0] + 1, reference.tokenizer, prompt)
