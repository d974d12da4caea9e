import itertools

import pytest

from tests.sources.servers import Server, write_certificate
from triton_lora.sources import Access, fetch
from triton_lora.sources.origin import LIMITS, Limits


@pytest.fixture
def get(tmp_path):
    """Fetches into a new folder, and checks that a failure leaves nothing in it."""
    numbers = itertools.count()

    def run(uri, kind="adapter", digest=None, **access):
        into = tmp_path / f"fetched-{next(numbers)}"
        try:
            return fetch(str(uri), into, kind=kind, access=Access(**access), expected_digest=digest)
        except Exception:
            assert not list(into.glob("*"))
            raise

    return run


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setitem(LIMITS, "adapter", Limits(bytes=5000, files=20))


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return write_certificate(tmp_path_factory.mktemp("tls") / "loopback.pem")


@pytest.fixture
def trusted(certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return certificate


@pytest.fixture
def site(trusted):
    with Server(trusted) as server:
        yield server


@pytest.fixture
def other_site(trusted):
    with Server(trusted) as server:
        yield server
