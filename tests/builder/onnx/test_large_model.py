from dataclasses import replace

import pytest
import transformers as hf

from tests.builder.local_builds import LocalBuilds, assert_answers
from tests.builder.tiny_models import TEXT, TINY_MODELS

PROTOBUF_LIMIT = 2**31


@pytest.mark.release
@pytest.mark.usefixtures("rtx")
def test_a_model_over_2_gib_is_served_and_built(tmp_path):
    # No single table is over the limit, and every layer's weights lie beyond it.
    rows = {"vocab_size": 2_200_000, "max_position_embeddings": 2_200_000, "hidden_size": 128}
    config = hf.BertConfig(**TEXT | rows)
    builds = LocalBuilds(tmp_path)
    trained = builds.train(
        replace(TINY_MODELS["text-classification"], new_base=lambda: hf.BertModel(config))
    )

    built = builds.build(trained)
    assert built.files["base.data"].stat().st_size > PROTOBUF_LIMIT
    assert_answers(builds.serve(built), trained.sample)
    engine = builds.build(trained, backend="tensorrt")
    assert engine.files["model.plan"].stat().st_size > PROTOBUF_LIMIT / 2
