"""docs/testing.md says what the suite expects of a cluster. It does not know how that was made."""

import json
import os

import pytest

from tests.node.suite.cluster import BASE, Cluster
from triton_lora.store.s3 import Connection

_S3 = ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


@pytest.fixture(scope="session")
def installation(tmp_path_factory):
    # The template is asked for even where it is empty: the suite deletes pods, and a shell that
    # happens to point at a cluster is no consent to that.
    needed = ("KUBECONFIG", "E2E_JOB_TEMPLATE", *_S3)
    if missing := [name for name in needed if not os.environ.get(name)]:
        pytest.exit(f"Run `make e2e`, or set {', '.join(missing)}: see docs/testing.md.", 2)
    cluster = Cluster(Connection(*map(os.environ.get, _S3)), tmp_path_factory.mktemp("models"))
    cluster.create_base(json.loads(os.environ["E2E_JOB_TEMPLATE"]))
    yield cluster
    cluster.kubectl("delete", f"basemodel/{BASE}")


@pytest.fixture(scope="session")
def old(installation):
    return installation.train(seed=1)


@pytest.fixture(scope="session")
def new(installation):
    return installation.train(seed=2)


@pytest.fixture
def cluster(installation):
    """Three ready Triton pods. The adapters that a test adds are removed."""
    kubectl = installation.kubectl
    installation.pods()
    yield installation
    for adapter in kubectl.get("lora")["items"]:
        if adapter["spec"]["baseModel"] == BASE:
            # Shown if the test has failed.
            print(json.dumps(adapter["status"], indent=1))
            kubectl("delete", "lora", adapter["metadata"]["name"], "--timeout=90s")
    kubectl("annotate", "pods", "--selector=app=triton", "triton-lora.dev/evacuate-")
