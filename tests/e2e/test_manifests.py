"""What the manual and examples/ show, judged by the real API server."""

import json
import re
from collections import Counter

import pytest

from tests.docs import manifests
from tests.docs.pages import PAGES, name_of
from triton_lora.errors import Outage


@pytest.fixture(scope="module")
def kubectl(sandbox):
    sandbox.kubectl("create", "namespace", "manual")
    return sandbox.kubectl


def validate(kubectl, texts, folder):
    """Returns how many objects the server accepted, and the API groups that it was not shown."""
    foreign = set()
    for where, text in texts:
        for number, each in enumerate(manifests.objects(where, text, kubectl)):
            if (group := each["apiVersion"].rpartition("/")[0]) in manifests.FOREIGN:
                foreign.add(group)
                continue
            each["metadata"].pop("namespace", None)
            # kubectl's error names the file.
            (folder / f"{where.replace('/', '_')}-{number}.json").write_text(json.dumps(each))
    flags = ("--dry-run=server", "--validate=strict", "--namespace=manual", "--output=name")
    accepted = kubectl("apply", *flags, "-f", str(folder)).split()
    assert len(accepted) == len([*folder.iterdir()])
    return len(accepted), foreign


def test_the_api_server_accepts_every_manifest_in_the_manual(kubectl, tmp_path):
    texts = list(manifests.texts())
    accepted, foreign = validate(kubectl, texts, tmp_path)

    assert accepted > len(texts)
    served = {each.rpartition("/")[0] for each in kubectl("api-versions").split()}
    assert not foreign & served, "the server could validate these, so they are not foreign"


def test_a_mistake_in_a_fragment_is_found_and_placed(kubectl, tmp_path):
    fragments = {
        "a.md:1": "kind: BaseModel\nspec: {engine: {precison: fp16}}",
        "b.md:2": "kind: LoraAdapter\nspec: {replicas: 0}",
        "c.md:3": "kind: Deployment\nspec: {template: {spec: {volume: []}}}",
    }
    with pytest.raises(Outage, match=r"(?s)a.md:1.*precison.*replicas.*c.md:3.*volume"):
        validate(kubectl, fragments.items(), tmp_path)
    with pytest.raises(AssertionError, match="fragment of an unknown thing"):
        validate(kubectl, [("d.md:4", "spec: {}")], tmp_path)


def test_no_manifest_on_a_page_is_overlooked():
    def count(text):
        return len(re.findall(r"^\s*apiVersion:", text, re.MULTILINE))

    found = Counter()
    for where, text in manifests.texts():
        found[where.partition(":")[0]] += count(text)
    assert [name_of(p) for p in PAGES if count(p.read_text()) != found[name_of(p)]] == []
