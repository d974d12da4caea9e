"""Servers on loopback: a scripted one, and a way to run real programs."""

import datetime
import ipaddress
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from triton_lora.sandbox.install import install_toolchain
from triton_lora.store.s3 import Connection


@dataclass
class Reply:
    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    path: str
    query: str
    authorization: str | None


def redirect(location):
    return Reply(status=302, headers={"Location": location})


class Server(ThreadingHTTPServer):
    """`routes` maps a path to bytes, to a Reply, or to a function from a Request to either."""

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if certificate else 'http'}://{self.host}"
        self.routes = {}
        self.requests = []

    def answer(self, request):
        route = self.routes.get(request.path, Reply(status=404))
        return route(request) if callable(route) else route

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        # Not self.path, from which the base class drops a second leading slash.
        path, _, query = self.requestline.split()[1].partition("?")
        request = Request(path, query, self.headers["Authorization"])
        self.server.requests.append(request)
        reply = self.server.answer(request)
        reply = Reply(reply) if isinstance(reply, bytes) else reply
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def write_certificate(path):
    """One file with the key and a self-signed certificate for 127.0.0.1."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tests")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([loopback]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(secret + certificate.public_bytes(pem))
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def closed_port():
    """Bound and not listening, so that connections are refused and nothing else can take it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def running(command, environment, ready_url, certificate=None):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **quiet) as process:
        try:
            patience = urllib3.Retry(
                300, backoff_factor=0.05, backoff_max=0.1, status_forcelist=[503]
            )
            with urllib3.PoolManager(ca_certs=certificate) as pool:
                pool.request("GET", ready_url, retries=patience)
            yield
        finally:
            process.kill()


@contextmanager
def minio_server(folder):
    host = f"127.0.0.1:{free_port()}"
    environment = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": "tests",
        "MINIO_ROOT_PASSWORD": "only-for-tests",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [install_toolchain().bin / "minio", "server", "--address", host, folder / "data"]
    with running(command, environment, f"http://{host}/minio/health/cluster"):
        yield Connection(f"http://{host}", "us-east-1", "tests", "only-for-tests")
