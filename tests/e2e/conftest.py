import pytest

from tests.e2e.cluster import GPUS, Cluster
from tests.sources.servers import write_certificate
from triton_lora.sandbox.lifecycle import running


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_LORA_TENSORRT_RTX", "1")
        patch.setenv("SSL_CERT_FILE", str(write_certificate(folder / "trusted.pem")))
        with running(folder / "sandbox", GPUS) as state:
            # Other tests of this worker need the machine's own certificates.
            patch.undo()
            cluster = Cluster(state, folder)
            cluster.kubectl.apply(cluster.base())
            yield cluster


@pytest.fixture
def cluster(sandbox):
    """Two ready replicas, their pool and the BaseModel `bert`. What a test adds is removed."""
    kinds = "lora,basemodel,tritonpool,deployment"
    before = set(sandbox.kubectl("get", kinds, "-o", "name").split())
    yield sandbox
    if added := set(sandbox.kubectl("get", kinds, "-o", "name").split()) - before:
        sandbox.kubectl("delete", *added, "--timeout=60s")
    log = sandbox.kubectl("logs", "deployment/triton-lora-operator")
    assert "Traceback" not in log, log[log.find("Traceback") - 300 :][:4000]
