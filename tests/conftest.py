import gc
import logging
import os
import random
import signal
import sys
from contextlib import chdir

import pytest

# Before any library is imported, since it switches their usage reports off.
import triton_lora  # noqa: F401
from tests.scheduling import SANDBOX_GROUPS, SandboxOnFirstWorker

# On models this small, threads spend their time waiting for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# The libraries make millions of objects that never become garbage. By default, Python would
# search them again and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps each file's tests on one worker, and all tests that share the builder's exports."""
    with_sandbox = {item.path for item in items if "sandbox" in item.fixturenames}
    for item in items:
        if item.path in with_sandbox:
            group = f"{SANDBOX_GROUPS}{item.path.stem}"
        elif item.nodeid.startswith(("tests/builder/", "tests/backends/")):
            group = "builder"
        else:
            group = item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return SandboxOnFirstWorker(config, log) if config.getvalue("dist") == "loadgroup" else None


@pytest.fixture(autouse=True)
def same_random_numbers():
    """Seeds every generator, so that a test's random tensors do not depend on earlier tests."""
    random.seed(0)
    # Tests that need neither should not wait for their import.
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def restored_process():
    """Restores the environment, signal handler and loggers, which commands run in tests change."""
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
    """The worker's sandbox, which all its tests share."""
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
