"""Renders the operator's chart. As a program, it writes deploy/operator.yaml."""

import json
import subprocess
from pathlib import Path

import yaml

from triton_lora.sandbox.install import install_toolchain

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "triton-lora-operator"
PLAIN = ROOT / "deploy" / "operator.yaml"
NAME = "triton-lora-operator"
VERSION = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]


class Refused(Exception):
    pass


def render(values=None, *flags, chart=CHART):
    """Without the CRDs, unless the values ask for them."""
    command = [install_toolchain().bin / "helm", "template", NAME, chart, "--values=-"]
    done = subprocess.run(
        [*command, "--namespace=triton-lora", *flags],
        input=json.dumps({"crds": {"install": False}} | (values or {})),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise Refused(done.stderr)
    return [each for each in yaml.load_all(done.stdout, yaml.CSafeLoader) if each]


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def plain_manifests():
    objects = render({}, "--no-hooks")
    for each in objects:
        for holder in (each, each.get("spec", {}).get("template")):
            if holder:
                del holder["metadata"]["labels"]["app.kubernetes.io/managed-by"]
    header = "# Written by `make generate` from charts/triton-lora-operator.\n"
    return header + yaml.safe_dump_all(objects, sort_keys=False)


if __name__ == "__main__":
    PLAIN.write_text(plain_manifests())
