"""Telling a model, a TensorRT-LLM engine and a Triton repository apart."""

import pytest

from tests.sources.samples import BASE, as_json, fails, read, tarred, under, write
from triton_lora.sources import local_copy

ENGINE = {
    "config.json": as_json({"version": "1.2.1", "build_config": {}}),
    "rank0.engine": b"0",
    "rank1.engine": b"1",
}
TOKENIZER = {"tokenizer.json": b"{}", "tokenizer_config.json": b"{ }"}
STORED = under("engine", ENGINE) | TOKENIZER
REPOSITORY = {"tensorrt_llm/config.pbtxt": b"", **under("tensorrt_llm/1", ENGINE)}
OTHER_TOKENIZER = {"tokenizer.json": b"[]"}


@pytest.mark.parametrize(
    ("files", "content"),
    [
        (ENGINE | TOKENIZER | {"model.cache": b""}, "engine"),
        (STORED | under("engine/lora/0", OTHER_TOKENIZER), "engine"),
        (under("h100/built", ENGINE) | under("h100/words", TOKENIZER) | OTHER_TOKENIZER, "engine"),
        (REPOSITORY | under("pre/1", TOKENIZER) | under("post/1", TOKENIZER), "repository"),
    ],
)
def test_an_engine_has_one_digest_wherever_it_lies(get, tmp_path, files, content):
    source = write(tmp_path / "volume/model", files)
    (tmp_path / "model.tar.gz").write_bytes(tarred(files))

    fetched = get("pvc://claim/model", "base", volume=tmp_path / "volume")
    unpacked = get(tmp_path / "model.tar.gz", "base")

    assert read(fetched.path) == STORED
    assert read(source) == files
    with local_copy(str(source), kind="base") as local:
        assert read(local.path) == STORED
        assert {(each.digest, each.content) for each in (fetched, unpacked, local)} == {
            (fetched.digest, content)
        }


def test_a_clone_that_serves_as_the_tokenizer_is_not_the_base(get, tmp_path):
    source = write(tmp_path / "source", REPOSITORY | under("clone", BASE | TOKENIZER))

    assert read(get(source, "base").path) == STORED | {"config.json": BASE["config.json"]}


def test_a_model_that_ships_an_engine_is_still_that_model(get, tmp_path):
    fetched = get(write(tmp_path / "source", BASE | REPOSITORY), "base")

    assert (read(fetched.path), fetched.content) == (BASE, "model")


@pytest.mark.parametrize(
    ("files", "reason", "cause"),
    [
        (REPOSITORY | under("draft/1", ENGINE), "SourceAmbiguous", "several engines.*draft/1"),
        (
            REPOSITORY | under("a", TOKENIZER) | under("b", OTHER_TOKENIZER),
            "SourceAmbiguous",
            "several tokenizers",
        ),
        ({"llm/config.pbtxt": b"", **TOKENIZER}, "SourceIncomplete", "gpt_model_path"),
        (ENGINE | {"config.json": b"{"}, "CorruptSource", "config.json"),
    ],
)
def test_what_is_not_one_engine_is_refused(get, tmp_path, files, reason, cause):
    with fails(reason, cause):
        get(write(tmp_path / "source", files), "base")
