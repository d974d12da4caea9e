"""What an engine cannot take is refused with the setting that would take it."""

import pytest

from tests.builder.local_builds import assert_answers
from triton_lora.errors import Refusal


@pytest.mark.parametrize(
    ("lora", "settings", "expected"),
    [
        ({"r": 9}, {"maxRank": 8}, r"rank 9, and the engine takes 8.*maxRank.* to 9 or more"),
        ({"use_dora": True}, {}, "DoRA.*mode: Merged"),
        ({"bias": "all"}, {}, r"replaces .*bias.*mode: Merged"),
        ({"lora_bias": True}, {}, "adds to the bias.*mode: Merged"),
        ({"target_modules": ["word_embeddings"]}, {}, "no plain linear.*mode: Merged"),
        ({"modules_to_save": ["LayerNorm"]}, {}, "replaces .*LayerNorm.*mode: Merged"),
        ({"trainable_token_indices": [4]}, {}, "tokens' rows.*mode: Merged"),
        ({"target_modules": ["intermediate.dense"]}, {}, r"intermediate.dense.*to \[all\]"),
        ({}, {"targetModules": ["query"]}, r"value, for which .* to \[query, value\]"),
    ],
)
def test_it_names_the_setting_or_the_other_mode(builds, lora, settings, expected):
    trained = builds.train("text-classification", **lora)

    with pytest.raises(Refusal, match=expected) as refusal:
        builds.runtime(trained, lora=settings)
    assert refusal.value.reason == "NeedsMerging"


def test_the_list_that_a_refusal_suggests_takes_the_adapter(builds):
    trained = builds.train("text-classification", target_modules=["query", "dense"])
    with pytest.raises(Refusal) as refusal:
        builds.runtime(trained)
    suggested = refusal.value.message.rpartition("[")[2].partition("]")[0].split(", ")

    packed, engine = builds.runtime(trained, lora={"targetModules": suggested})

    assert_answers(builds.serve_runtime(packed, engine()), trained.sample)
    with pytest.raises(Refusal, match=r"pooler.dense.weight is merged into its head"):
        builds.runtime(trained, lora={"targetModules": suggested}, per_request=True)


def test_a_mistyped_module_is_answered_with_the_bases_own(builds):
    with pytest.raises(Refusal, match=r"has querry.*Choose from dense, key, query, value") as error:
        builds.runtime(builds.train("text-classification"), lora={"targetModules": ["querry"]})
    assert error.value.reason == "InvalidEngineSettings"


@pytest.mark.parametrize("modules", [["q_proj", "v_proj"], ["query", "value"]])
def test_a_module_may_have_the_checkpoints_name_or_todays(builds, modules):
    trained = builds.train("image-classification")
    packed, engine = builds.runtime(trained, lora={"targetModules": modules})

    assert_answers(builds.serve_runtime(packed, engine()), trained.sample)
