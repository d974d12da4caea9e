import logging
import os
import random
import signal
import sys
from contextlib import chdir

import pytest

# Before any library is imported, since it switches their usage reports off.
import triton_lora  # noqa: F401

# On models this small, threads spend their time waiting for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay on one worker. So do all the builder's, which share their exports."""
    for item in items:
        group = "builder" if item.nodeid.startswith("tests/builder/") else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def same_random_numbers():
    """Or a test's random tensors would depend on which tests have drawn some before it."""
    random.seed(0)
    # Tests that need neither should not wait for their import.
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def restored_process():
    """Commands that tests run in this process set it up as their own."""
    environment, on_sigterm = dict(os.environ), signal.getsignal(signal.SIGTERM)
    loggers = (logging.getLogger(), logging.getLogger("triton_lora"))
    settings = [(each, each.level, list(each.handlers)) for each in loggers]
    with chdir("."):
        yield
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    signal.signal(signal.SIGTERM, on_sigterm)
    for logger, level, handlers in settings:
        logger.setLevel(level)
        logger.handlers = handlers


@pytest.fixture(scope="session")
def sandbox(tmp_path_factory):
    """One for each worker, whichever folders its tests are in."""
    # They import torch, for which most tests should not wait.
    from tests.e2e.cluster import GPUS, Cluster
    from tests.sources.servers import write_certificate
    from triton_lora.sandbox.lifecycle import running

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
    log = sandbox.operator_log()
    assert "Traceback" not in log, log[log.find("Traceback") - 300 :][:4000]
