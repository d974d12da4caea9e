"""The tokenizer and the config of a merged folder, as transformers reads them."""

import json
import shutil

import pytest
import tokenizers
import transformers

from tests.lora.models import merge, tiny, train
from triton_lora.sources.selection import stands_for_folder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PEFT = "adapter_model.safetensors"
MULTI_LABEL = "multi_label_classification"


def save_tokenizer(folder, word, template=None, **options):
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: 0}, word))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, chat_template=template)
    tokenizer.save_pretrained(folder, **options)


def merged_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder / "out")


def merged_config(folder):
    return transformers.AutoConfig.from_pretrained(folder / "out")


def save_classifier(folder, **settings):
    model = tiny("BertForSequenceClassification", **settings)
    model.save_pretrained(folder / "base")
    train(model, task_type="SEQ_CLS").save_pretrained(folder / "adapter")


@pytest.mark.parametrize("name", [PEFT, "adapter_model.pt", "support.safetensors"])
def test_named_file_brings_its_neighbours_only_where_an_address_does(name, tmp_path):
    save_classifier(tmp_path)
    save_tokenizer(tmp_path / "base", "base")
    save_tokenizer(tmp_path / "downloads", "beside")
    transformers.BertConfig(id2label={0: "no", 1: "yes"}).save_pretrained(tmp_path / "downloads")
    shutil.copy(tmp_path / "adapter" / PEFT, tmp_path / "downloads" / name)

    notes = merge(tmp_path, f"downloads/{name}", alpha=7).notes

    brings = stands_for_folder(name, "adapter")
    assert ("beside" in merged_tokenizer(tmp_path).get_vocab()) == brings
    assert (merged_config(tmp_path).id2label[1] == "yes") == brings
    assert any(note.startswith("Left out the tokenizer") for note in notes) != brings


@pytest.mark.parametrize("named", ["adapter", "adapter/final.safetensors"])
def test_renamed_weights_keep_the_tokenizer_of_their_save(named, llama, tmp_path):
    (tmp_path / "adapter" / PEFT).rename(tmp_path / "adapter/final.safetensors")
    save_tokenizer(tmp_path / "adapter", "trained")

    merge(tmp_path, named)

    assert "trained" in merged_tokenizer(tmp_path).get_vocab()


@pytest.mark.parametrize("template", [None, "trained", {"default": "trained", "tool_use": "tools"}])
def test_chat_template_in_the_tokenizers_config_wins_over_the_bases(template, llama, tmp_path):
    save_tokenizer(tmp_path / "base", "word", "base")
    save_tokenizer(tmp_path / "adapter", "word", template, save_jinja_files=False)

    merge(tmp_path)

    assert merged_tokenizer(tmp_path).chat_template == (template or "base")


@pytest.mark.parametrize("base_is_legacy", [True, False])
def test_a_processor_gets_the_adapters_chat_template_too(base_is_legacy, llama, tmp_path):
    if base_is_legacy:
        (tmp_path / "base/chat_template.json").write_text('{"chat_template": "base"}')
    else:
        save_tokenizer(tmp_path / "base", "word", "base")
    save_tokenizer(tmp_path / "adapter", "word", "trained", save_jinja_files=base_is_legacy)

    merge(tmp_path)

    settings, _ = transformers.ProcessorMixin.get_processor_dict(tmp_path / "out")
    assert settings["chat_template"] == "trained"


def test_labels_keep_their_numbers_in_any_order_of_keys(tmp_path):
    names = {number: f"class {number}" for number in range(12)}
    save_classifier(tmp_path, id2label=names)
    config = tmp_path / "base/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), sort_keys=True))

    merge(tmp_path)

    assert merged_config(tmp_path).label2id == {name: number for number, name in names.items()}


def test_labels_without_numbers_are_not_used(tmp_path):
    save_classifier(tmp_path)
    (tmp_path / "adapter/config.json").write_text('{"id2label": {"no": 0, "yes": 1}}')

    merge(tmp_path)

    assert merged_config(tmp_path).id2label == {0: "LABEL_0", 1: "LABEL_1"}


@pytest.mark.parametrize(
    ("stated_in", "count", "expected"),
    [("base", 2, MULTI_LABEL), ("adapter", 2, MULTI_LABEL), ("base", 3, None)],
)
def test_problem_type_of_two_labels_that_have_no_names(stated_in, count, expected, tmp_path):
    tiny("BertForSequenceClassification").save_pretrained(tmp_path / "base")
    model = tiny("BertForSequenceClassification", num_labels=count)
    train(model, task_type="SEQ_CLS").save_pretrained(tmp_path / "adapter")
    tiny("BertModel", problem_type=MULTI_LABEL).config.save_pretrained(tmp_path / stated_in)

    merge(tmp_path)

    assert merged_config(tmp_path).problem_type == expected


@pytest.mark.parametrize(
    ("saved_as", "trained_as", "task"),
    [
        ("BertForSequenceClassification", "BertForTokenClassification", "TOKEN_CLS"),
        ("BertForSequenceClassification", "BertForTokenClassification", None),
        ("ViTForImageClassification", "ViTForImageClassification", "SEQ_CLS"),
    ],
)
def test_head_that_replaces_the_bases_names_the_class(saved_as, trained_as, task, tmp_path):
    tiny(saved_as).save_pretrained(tmp_path / "base")
    model = getattr(transformers, trained_as).from_pretrained(tmp_path / "base")
    targets = r".*\.(query|q_proj)"
    adapted = train(model, target_modules=targets, task_type=task, modules_to_save=["classifier"])
    adapted.save_pretrained(tmp_path / "adapter")

    merge(tmp_path)

    assert merged_config(tmp_path).architectures == [trained_as]
