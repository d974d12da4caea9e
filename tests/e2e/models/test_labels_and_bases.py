"""What fits in every shape, and would still give clients wrong answers."""

import json

import pytest
import transformers
import urllib3

from tests.e2e.cluster import message, reason
from tests.sources.test_hub import NEW, HubStandIn
from triton_lora.sandbox.session import has_settled


def labelled(cluster, id2label):
    version = cluster.train()
    config = transformers.AutoConfig.from_pretrained(cluster.base_folder, id2label=id2label)
    config.save_pretrained(version.folder)
    cluster.upload(version.folder, version.name)
    return version


def told_to_clients(cluster, name):
    """The labels and the revision, where all replicas agree."""
    urls = (f"http://{host}:8000/v2/models/{name}/config" for host in cluster.hosts())
    first, second = (urllib3.request("GET", url).json()["parameters"] for url in urls)
    assert first == second
    labels, revision = (
        first[f"triton-lora.dev/{k}"]["string_value"] for k in ("labels", "revision")
    )
    return json.loads(labels), revision


def test_clients_read_the_labels_and_reordering_them_needs_consent(cluster):
    names = ['bad "}', "très bien"]
    old = labelled(cluster, {1: names[1], 0: names[0]})
    new = labelled(cluster, {0: names[1], 1: names[0]})
    first = cluster.serve("labelled", old.uri)["status"]["serving"]
    assert told_to_clients(cluster, "labelled") == (names, first)

    held = cluster.settle("labelled", new.uri)
    assert (reason(held, "Stalled"), "labels" in message(held)) == ("InterfaceChanged", True)
    assert cluster.answers_as("labelled", old)

    consent = {"allowInterfaceChange": True}
    second = cluster.serve("labelled", new.uri, rollout=consent)["status"]["serving"]
    assert told_to_clients(cluster, "labelled") == (names[::-1], second)


@pytest.mark.slow
def test_an_adapter_of_another_hub_model_needs_consent(cluster):
    version = cluster.train()
    path = version.folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "a/b"}))
    cluster.upload(version.folder, version.name)

    with HubStandIn() as hub:
        hub.commits[NEW] = {each.name: each.read_bytes() for each in cluster.base_folder.iterdir()}
        source = {"uri": "hf://acme/lora", "endpoint": hub.url}
        cluster.kubectl.apply(cluster.base("hub", source=source))
        refused = cluster.settle("foreign", version.uri, base="hub")

    assert (reason(refused, "Stalled"), "a/b" in message(refused)) == ("WrongBase", True)
    cluster.serve("foreign", version.uri, base="hub", allowOtherBase=True)
    assert cluster.answers_as("foreign", version)


def test_a_base_that_no_task_can_serve_stalls(cluster, tmp_path):
    config = transformers.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=1, vocab_size=16)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    cluster.kubectl.apply(cluster.base("t5", source={"uri": cluster.upload(tmp_path, "bases/t5")}))

    base = cluster.until("basemodel/t5", has_settled)

    assert reason(base, "Stalled") == "UnsupportedBase"
    assert "T5ForConditionalGeneration" in message(base)
