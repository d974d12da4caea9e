"""Manifests as people save them, and as they get them wrong."""

import json
from pathlib import Path

import pytest
import yaml

from triton_lora.errors import Refusal
from triton_lora.plugin.plan.manifests import MAX_BYTES, parse_documents, read_documents
from triton_lora.plugin.plan.proposal import pick_manifests

BASE = """apiVersion: triton-lora.dev/v1alpha1
kind: BaseModel
metadata: {name: bert}
spec: {pool: triton, source: {uri: "hf://acme/bért"}}
"""
ADAPTER = """apiVersion: triton-lora.dev/v1alpha1
kind: LoraAdapter
metadata:
  name: support
spec:
  baseModel: bert
  scale: 0.05
  source:
    uri: s3://adapters/v1
"""
BOTH = f"{BASE}---\n{ADAPTER}"
OBJECTS = list(yaml.safe_load_all(BOTH))
LIST = {"apiVersion": "v1", "kind": "List", "items": OBJECTS}
FOREIGN = "apiVersion: production-stack.vllm.ai/v1alpha1\nkind: LoraAdapter\nspec: {a: =}\n"


def pick(data, namespace="default", is_forced=False):
    data = data.encode() if isinstance(data, str) else data
    return pick_manifests(parse_documents(data, "file"), namespace, is_forced)


SAVED_AS = {
    "crlf": BOTH.replace("\n", "\r\n"),
    "bom": BOTH.encode("utf-8-sig"),
    "joined with boms": f"\ufeff{BASE}---\n\ufeff{ADAPTER}",
    "utf-16": BOTH.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": BOTH.encode("utf-16-be"),
    "empty documents": f"---\n# Source: chart\n---\n{BOTH}---\n",
    "other kinds": f"{FOREIGN}---\n{BOTH}---\nkind: Kustomization\n---\nreplicas: 2\n",
    "list": yaml.safe_dump(LIST),
    "json with tabs": json.dumps(LIST, indent="\t"),
    "json array": json.dumps(OBJECTS),
    "json stream": "\n".join(map(json.dumps, OBJECTS)),
    "exponent": BOTH.replace("0.05", "5e-2"),
    "anchor": BOTH.replace("uri: s3://adapters/v1", "<<: &from {uri: s3://adapters/v1}"),
    "twice": f"{BOTH}---\n{ADAPTER}",
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_gives_the_same_objects(form):
    manifests, problems = pick(SAVED_AS[form])

    assert ([each.content for each in manifests], problems) == (OBJECTS, [])


def test_what_kubectl_get_prints_is_accepted():
    stored = json.loads(
        (Path(__file__).parents[1] / "identity/format-1/LoraAdapter.json").read_text()
    )
    text = yaml.safe_dump(stored).replace("'20", "20").replace("Z'", "Z")

    manifests, problems = pick(text)

    assert (len(manifests), problems) == (1, [])


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
UNREADABLE = {
    "larger than 16 MiB": b" " * (MAX_BYTES + 1),
    "over 1,000,000 values": BOMB,
    "aliases written out": "a: &a [*a]",
    "nested over 100": "[" * 100_000,
    "line 5 repeats 'apiVersion'": BASE + ADAPTER,
    "on line 2": "a: 1\n\tb: 2",
    "Render templates first": "{{- if .Values.a }}\na: 1\n{{- end }}",
    "is not UTF-8": BOTH.encode("latin-1"),
    "special characters": "a: \x1b",
    "could not determine a constructor": "a: !!python/name:os.getcwd",
    "does not fit its tag": "a: !!bool maybe",
    "a value does not fit": "a: !!int ''",
    "expected a scalar": "a: !!timestamp [b]",
    "other than Kubernetes objects": "hello",
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_an_unreadable_file_is_refused_with_its_cause(cause):
    with pytest.raises(Refusal, match=f"Cannot read file: .*{cause}"):
        pick(UNREADABLE[cause])


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (
            "baseModel",
            "base_model",
            "spec.base_model: there is no such field. Did you mean baseModel?",
        ),
        ("0.05", '"0.05"', "spec.scale: Input should be a valid number"),
        ("0.05", ".nan", "spec.scale"),
        ("0.05", "!!binary aGk=", "spec.scale"),
        ("scale: 0.05", "2: 3", "spec.2: there is no such field"),
        ("scale: 0.05", "rollout: {steps: [{pause: }]}", "exactly one of replicas, pause"),
        ("scale: 0.05", "rollout: {steps: [{replicas: 0%}]}", "steps.0.replicas: give a count"),
        ("scale: 0.05", "rollout: {steps: [{replicas: 0}]}", "steps.0.replicas: give a count"),
        ("scale: 0.05", "rollout: {steps: [{pause: {duration: 5min}}]}", "such as 5m or 1h30m"),
        ("name: support", "name: a--b", "metadata.name: an adapter's name"),
        ("name: support", "generateName: a", "metadata.name: Field required"),
        ("name: support", "name: a\n  namespace: ../b", "metadata.namespace"),
        ("name: support", 'name: ""', "metadata.name"),
        ("v1alpha1", "v1", "apiVersion must be"),
        ("triton-lora.dev", "triton-lora.io", "apiVersion must be"),
        ("LoraAdapter", "LoRAAdapter", "kind must be one of"),
    ],
)
def test_an_invalid_manifest_is_a_problem(old, new, fault):
    manifests, (problem,) = pick(ADAPTER.replace(old, new))

    assert manifests == []
    assert fault in problem.message


def test_a_base_needs_a_name_too():
    assert "metadata.name" in pick(BASE.replace("{name: bert}", "{name: ''}"))[1][0].message


def test_a_whole_number_may_have_a_point():
    assert pick(ADAPTER.replace("scale: 0.05", "replicas: 2.0"))[1] == []


def test_two_specs_for_one_object_are_a_problem():
    _, (problem,) = pick(f"{ADAPTER}---\n{ADAPTER.replace('0.05', '1')}")

    assert "given twice" in problem.message


def test_a_manifest_keeps_its_own_namespace_unless_the_flag_names_another():
    text = ADAPTER.replace("name: support", "name: support\n  namespace: team")

    assert pick(text)[0][0].namespace == "team"
    assert "leave out -n" in pick(text, "other", is_forced=True)[1][0].message


def test_folders_are_entered_only_when_asked(tmp_path):
    for name in ("a.yml", "notes.md", "below/b.yaml", ".github/c.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(ADAPTER)

    def names(recursive):
        return [Path(each.place).name for each in read_documents([str(tmp_path)], recursive)]

    assert (names(False), names(True)) == (["a.yml"], ["a.yml", "b.yaml"])
    with pytest.raises(Refusal, match="No such file"):
        read_documents([str(tmp_path / "absent.yaml")])
