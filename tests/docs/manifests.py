"""Every YAML document that the manual shows, as something that the API server can judge."""

import json
import re

import yaml

from tests.docs.pages import PAGES, ROOT, code_blocks, name_of
from triton_lora.sandbox.session import manifest

FOREIGN = {
    "argoproj.io": "Argo CD",
    "kustomize.toolkit.fluxcd.io": "Flux",
    "monitoring.coreos.com": "the Prometheus operator",
    "source.toolkit.fluxcd.io": "Flux",
}
"""NOT VALIDATED: these API groups' CRDs are other projects', which the sandbox does not have."""

_HERE_DOCUMENT = re.compile(r"kubectl .*<<'?(\w+)'?\n(?P<text>(?s:.*?))^\1$", re.MULTILINE)
_REQUIRED_FIELDS = {
    "TritonPool": {"selector": {"matchLabels": {"a": "b"}}, "store": {"uri": "s3://models/x"}},
    "BaseModel": {"pool": "triton", "source": {"uri": "hf://acme/base"}},
    "LoraAdapter": {"baseModel": "base", "source": {"uri": "hf://acme/adapter"}},
}


def texts():
    """(where it stands, its YAML)"""
    for path in sorted((ROOT / "examples").rglob("*.yaml")):
        yield name_of(path), path.read_text()
    for page in PAGES:
        for line, text in code_blocks(page, "yaml", "yml"):
            yield f"{name_of(page)}:{line}", text
        for line, script in code_blocks(page, "sh"):
            for number, match in enumerate(_HERE_DOCUMENT.finditer(script)):
                yield f"{name_of(page)}:{line}.{number}", match["text"]


def objects(where, text, kubectl):
    """Whole objects. What cannot be made into one is an error."""
    if chart := re.match(r"# Values of (charts/[-\w]+)", text):
        rendered = kubectl("template", "x", str(ROOT / chart[1]), "-f-", text=text, program="helm")
        # The CRDs do not depend on values, and compiling their rules takes the server seconds.
        return [each for each in _documents(rendered) if each["kind"] != "CustomResourceDefinition"]
    if where.endswith("/kustomization.yaml"):
        return _documents(kubectl("kustomize", str((ROOT / where).parent)))
    return [_completed(where, each, kubectl) for each in _documents(text)]


def _documents(text):
    return [each for each in yaml.safe_load_all(text) if each]


def _completed(where, document, kubectl):
    kind = document.get("kind")
    if "apiVersion" in document:
        return document
    if kind in _REQUIRED_FIELDS:
        return _merged(manifest(kind, "fragment", **_REQUIRED_FIELDS[kind]), document)
    assert kind == "Deployment", (
        f"{where} is a fragment of an unknown thing: give it a `kind`, "
        "or begin it with `# Values of charts/<chart>`"
    )
    examples = _documents((ROOT / "examples" / "triton.yaml").read_text())
    (deployment,) = (each for each in examples if each["kind"] == kind)
    patch = ("patch", "--local", "-f-", "-ojson", f"--patch={json.dumps(document)}")
    return json.loads(kubectl(*patch, text=json.dumps(deployment)))


def _merged(whole, part):
    if isinstance(whole, dict) and isinstance(part, dict):
        return whole | {key: _merged(whole.get(key), value) for key, value in part.items()}
    return part
