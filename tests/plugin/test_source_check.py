"""Which sources a plan looks for, where it asks, and what it sends. The servers are stand-ins."""

import json

import pytest

from tests.sources.servers import Reply, Server, closed_port, redirect, write_certificate
from triton_lora.api.sources import AllowedSource, Source, SourceAccess
from triton_lora.decide.prediction.sources import SourceRead
from triton_lora.plugin.plan.sources import SourceCheck
from triton_lora.store.s3 import Connection

DIGEST = "sha256:" + "1" * 64
LISTING = b"""<ListBucketResult><Contents><Key>v20/adapter_config.json</Key><Size>1</Size>
<ETag>e</ETag><LastModified>2026-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    certificate = write_certificate(tmp_path / "loopback.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", "the-users-own")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with Server(certificate) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def s3():
    with Server() as server:
        server.routes["/adapters"] = LISTING
        yield server


def verdict(uri, approved=(), store=None, digest=None, **access):
    stores = {"triton": Connection(store, "us-east-1", "id", "key")} if store else {}
    check = SourceCheck([AllowedSource(prefix=each) for each in approved], stores)
    check.check(SourceRead("triton", Source(uri=uri, digest=digest), SourceAccess(**access)))
    return "missing" if check.missing else next(iter(check.unchecked), "found")


def test_a_bucket_is_listed_with_the_stores_keys(s3):
    assert verdict("s3://adapters/v20", store=s3.url) == "found"
    assert verdict("s3://adapters/v2", store=s3.url) == "missing"
    assert verdict("s3://no-bucket/v2", store=s3.url) == "missing"
    assert "the store may have" in verdict("s3://adapters/v2", store=s3.url, digest=DIGEST)


def test_a_denial_is_no_proof(s3, site):
    s3.routes["/adapters"] = site.routes["/a.zip"] = Reply(status=403)

    assert "denied" in verdict("s3://adapters/v2", store=s3.url)
    assert "denied" in verdict(f"{site.url}/a.zip", [site.url])


def test_the_stores_keys_go_to_no_other_server(s3, site):
    assert "not that of a store" in verdict("s3://adapters/v2", store=s3.url, endpoint=site.url)
    assert "not that of a store" in verdict("s3://adapters/v2")
    assert s3.requests == site.requests == []


@pytest.mark.parametrize("scheme", ["s3://adapters", "hf://acme", "{url}"])
def test_a_source_with_a_secret_is_left_to_the_job(s3, site, scheme):
    uri = f"{scheme.format(url=site.url)}/a"

    assert "Secret keys" in verdict(uri, [site.url], s3.url, secret_ref={"name": "keys"})
    assert s3.requests == site.requests == []


def test_the_hub_is_asked_without_a_token(site):
    files = json.dumps({"siblings": [{"rfilename": "v1/adapter_config.json"}]}).encode()
    site.routes |= {"/api/models/acme/a": files, "/api/models/acme/typo": Reply(status=401)}

    uris = ("hf://acme/a", "hf://acme/a/v1", "hf://acme/a/v2", "hf://acme/a@v3", "hf://acme/typo")

    assert list(map(verdict, uris)) == ["found"] * 2 + ["missing"] * 3
    assert {each.authorization for each in site.requests} == {None}


def test_only_a_server_that_the_cluster_names_is_asked(site):
    site.routes["/in/moved"] = redirect("/out/a.zip")

    assert "names its server" in verdict(f"{site.url}/a.zip")
    assert "names its server" in verdict("hf://acme/a", ["hf://"], endpoint=site.url)
    assert "redirects" in verdict(f"{site.url}/in/moved", [f"{site.url}/in"])
    assert [each.path for each in site.requests] == ["/in/moved"]


def test_a_file_on_the_web_is_asked_for_with_its_query(site):
    site.routes["/a.zip"] = b"PK"

    assert verdict(f"{site.url}/a.zip?signature=SECRET", [site.url]) == "found"
    assert verdict(f"{site.url}/b.zip", [site.url]) == "missing"
    assert site.requests[0].query == "signature=SECRET"


def test_a_server_that_is_down_fails_nothing():
    with closed_port() as port:
        url = f"https://127.0.0.1:{port}"
        cause = verdict(f"{url}/a.zip?signature=SECRET", [url])

    assert "Cannot read" in cause
    assert "SECRET" not in cause
