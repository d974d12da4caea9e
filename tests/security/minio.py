"""A real MinIO on loopback, whose keys a test can change and whose STS it can set up."""

from contextlib import contextmanager

from tests.sources.servers import free_port, running
from triton_lora.sandbox.install import install_toolchain
from triton_lora.store.s3 import Connection

REGION = "us-east-1"


class Minio:
    def __init__(self, folder):
        self._folder = folder
        self._address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self._address}"

    @contextmanager
    def accepting(self, key_id, key, **settings):
        """It runs, and knows no other keys. Its files stay for the next time."""
        environment = {
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": key_id,
            "MINIO_ROOT_PASSWORD": key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        program = install_toolchain().bin / "minio"
        command = [program, "server", "--address", self._address, self._folder / "minio"]
        with running(command, environment | settings, f"{self.url}/minio/health/cluster"):
            yield Connection(self.url, REGION, key_id, key)
