"""Renders the pool's chart."""

import json
import subprocess
from pathlib import Path

import yaml

from triton_lora.sandbox.install import install_toolchain

CHART = Path(__file__).parents[2] / "charts" / "triton-pool"
PLAIN = {"store": {"uri": "s3://models/triton"}}
EVERYTHING = {
    "images": {"triton": {"tag": "26.07-trtllm-python-py3"}, "pullSecrets": ["123"]},
    "store": {
        "uri": "s3://models/triton/",
        "endpoint": "http://minio:9000",
        "region": "us-east-1",
        "existingSecret": "store",
    },
    "sidecar": {"repositorySize": "100Gi", "port": 9003},
    "tensorrtLlm": {"enabled": True, "orchestrator": True},
    "allowedSources": [{"prefix": "s3://adapters/", "secretRef": {"name": "team"}}],
    "tls": {"enabled": True, "existingSecret": "server", "clientSecret": "client"},
    "networkPolicy": {"enabled": True, "egress": [{"ports": [{"port": 443}]}]},
    "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/a"}},
    "pool": {"spec": {"memoryBudgets": [{"size": "20Gi"}]}},
    "gpus": 2,
    "scratchSize": "10Gi",
    "resources": {"limits": {"memory": "64Gi"}},
    "podLabels": {"on": "true"},
    "nodeSelector": {"zone": "1"},
    "extraArgs": ['--id=a: "b" #c'],
}


class Refused(Exception):
    pass


def render(values, release="triton", flags=()):
    """By kind. The hook's objects have `hook` before their kind, and the gateway's `gateway`."""
    command = [install_toolchain().bin / "helm", "template", release, CHART, "--namespace=ml"]
    done = subprocess.run(
        [*command, *flags, "--values=-"], input=json.dumps(values), capture_output=True, text=True
    )
    if done.returncode:
        raise Refused(done.stderr)
    objects = filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))
    return {_owner(each) + each["kind"]: each for each in objects}


def _owner(each):
    if "helm.sh/hook" in each["metadata"].get("annotations", {}):
        return "hook"
    return "gateway" if each["metadata"]["name"].endswith("-gateway") else ""


def pod_of(objects, kind="Deployment"):
    template = objects[kind]["spec"]["template"]
    metadata = template["metadata"] | {"name": "triton-0", "uid": "1"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
