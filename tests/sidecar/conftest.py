import pytest

from tests.sidecar.pod import Pod
from tests.sources.servers import free_port, running
from triton_lora.sandbox.install import install_toolchain
from triton_lora.store.s3 import Bucket, Connection


@pytest.fixture(scope="session")
def store_server(tmp_path_factory):
    folder, host = tmp_path_factory.mktemp("minio"), f"127.0.0.1:{free_port()}"
    keys = Connection(f"http://{host}", "us-east-1", "tests", "only-for-tests")
    environment = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": keys.access_key_id,
        "MINIO_ROOT_PASSWORD": keys.secret_access_key,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [install_toolchain().bin / "minio", "server", "--address", host, folder / "data"]
    with running(command, environment, f"http://{host}/minio/health/cluster"):
        Bucket("models", keys).create()
        yield keys


@pytest.fixture
def pod(store_server, tmp_path):
    return Pod(store_server, tmp_path)
