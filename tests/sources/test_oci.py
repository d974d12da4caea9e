"""Against a stand-in registry, which can misbehave, and the real one where it is installed."""

import hashlib
import shutil
import subprocess
import tarfile
from urllib.parse import parse_qs

import pytest

from tests.sources.samples import (
    ADAPTER,
    ADAPTER_DIGEST,
    CLUTTER,
    as_json,
    fails,
    prefixes,
    tar_member,
    tarred,
    under,
    write,
)
from tests.sources.servers import Reply, Server, free_port, redirect, running
from triton_lora.sources import local_copy

LAYER = "application/vnd.oci.image.layer.v1.tar"
LOGIN = {"username": "me", "password": "pw"}
BASIC = "Basic bWU6cHc="


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class RegistryStandIn(Server):
    """Holds the one repository team/lora."""

    challenge = None
    accepted = None

    def answer(self, request):
        if self.challenge and request.authorization != self.accepted:
            return Reply(status=401, headers={"WWW-Authenticate": self.challenge})
        return super().answer(request)

    def layer(self, data, title=None, media_type=LAYER):
        self.routes[f"/v2/team/lora/blobs/{digest_of(data)}"] = data
        notes = title and {"org.opencontainers.image.title": title}
        return {
            "mediaType": media_type,
            "digest": digest_of(data),
            "size": len(data),
            "annotations": notes,
        }

    def push(self, **manifest):
        body = as_json(manifest)
        for reference in ("latest", digest_of(body)):
            self.routes[f"/v2/team/lora/manifests/{reference}"] = body
        return {"digest": digest_of(body), "size": len(body)}

    def push_files(self, files):
        return self.push(layers=[self.layer(data, name) for name, data in files.items()])

    @property
    def uri(self):
        return f"oci://{self.host}/team/lora"


@pytest.fixture
def registry(trusted):
    with RegistryStandIn(trusted) as server:
        yield server


def test_a_tag_is_pinned_and_only_the_chosen_layers_downloaded(get, registry):
    pushed = registry.push_files(ADAPTER | CLUTTER)
    fetched = get(registry.uri)
    assert fetched.resolved == f"{registry.uri}@{pushed['digest']}"
    assert len(registry.requests) == 1 + len(ADAPTER)
    registry.push_files({"other.safetensors": b"other"})
    assert fetched.digest == get(fetched.resolved).digest == ADAPTER_DIGEST


def test_later_layers_of_an_image_replace_and_delete(get, registry):
    stale = {"vocab.txt": b"", "adapter_config.json": b"stale"}
    link = tar_member("bin/sh", tarfile.SYMTYPE, "busybox")
    tars = [
        tarred(under("models", stale) | under("old", ADAPTER) | under("older", ADAPTER), link),
        tarred({}),
        tarred({"models/.wh.vocab.txt": b"", ".wh.old": b"", "older/.wh..wh..opq": b""}, mode="w"),
        tarred(under("models", ADAPTER)),
    ]
    image = registry.push(layers=[registry.layer(tar) for tar in tars])
    attestation = registry.push(layers=[]) | {"platform": {"os": "unknown"}}
    registry.push(manifests=[attestation, image])
    assert get(registry.uri).digest == ADAPTER_DIGEST


@pytest.mark.parametrize("name", ["m/adapter_model.safetensors", "./m"])
def test_a_link_in_a_later_layer_hides_what_it_replaces(get, registry, name):
    link = tar_member(name, tarfile.SYMTYPE, "/v2")
    tars = [tarred({"m/adapter_model.safetensors": b"old"}), tarred(under("v2", ADAPTER), link)]
    registry.push(layers=[registry.layer(tar) for tar in tars])
    assert get(registry.uri).digest == ADAPTER_DIGEST


def test_an_index_of_several_platforms_gives_amd64(get, registry):
    arm = registry.push(layers=[]) | {"platform": {"os": "linux", "architecture": "arm64"}}
    amd = registry.push_files(ADAPTER) | {"platform": {"os": "linux", "architecture": "amd64"}}
    registry.push(manifests=[arm, amd])
    assert get(registry.uri).digest == ADAPTER_DIGEST
    registry.push(manifests=[arm, arm])
    with fails("SourceAmbiguous"):
        get(registry.uri)


@pytest.mark.parametrize("part", ["blobs", "manifests"])
def test_other_bytes_than_the_digest_names_are_refused(get, registry, part):
    pushed = registry.push_files(ADAPTER)
    registry.routes |= {path: body + b" " for path, body in registry.routes.items() if part in path}
    with fails("DigestMismatch", "arrived as"):
        get(f"{registry.uri}@{pushed['digest']}")


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ((tarred({"../out": b""}),), "UnsafeArchive"),
        ((b"weights", "../out.safetensors"), "SourceIncomplete"),
        ((b"\x28\xb5\x2f\xfd", None, f"{LAYER}+zstd"), "CorruptArchive"),
        ((bytes(6000), "a.safetensors"), "SourceTooLarge"),
    ],
)
def test_a_bad_layer_is_refused(get, registry, small_limits, layer, reason):
    registry.push(layers=[registry.layer(*layer)])
    with fails(reason):
        get(registry.uri)


def test_a_digest_cannot_name_another_path(get, registry):
    registry.push(layers=[registry.layer(b"", "a.bin") | {"digest": "../../../rival/blobs/a"}])
    with fails("CorruptSource"):
        get(registry.uri)


def test_basic_login_and_dockers_config(get, registry, tmp_path, monkeypatch):
    registry.push_files(ADAPTER)
    registry.challenge, registry.accepted = 'Basic realm="tests"', BASIC
    write(tmp_path, {"config.json": as_json({"auths": {registry.host: {"auth": "bWU6cHc="}}})})
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with fails("SourceDenied"):
        get(registry.uri)
    with local_copy(registry.uri, kind="adapter") as local:
        assert local.digest == get(registry.uri, **LOGIN).digest == ADAPTER_DIGEST


def test_a_login_is_traded_for_a_token(get, registry, site):
    registry.push_files(ADAPTER)
    registry.challenge = f'Bearer realm="{site.url}/token",service="tests"'
    registry.accepted = "Bearer issued"
    site.routes["/token"] = lambda request: (
        b'{"token": "issued"}' if request.authorization == BASIC else Reply(status=401)
    )
    assert get(registry.uri, allowed=prefixes(registry.uri), **LOGIN).digest == ADAPTER_DIGEST
    (request,) = site.requests
    assert parse_qs(request.query) == {"service": ["tests"], "scope": ["repository:team/lora:pull"]}
    assert get(registry.uri, token="issued").digest == ADAPTER_DIGEST
    with fails("SourceDenied"):
        get(registry.uri, username="me", password="wrong")


def test_a_password_never_travels_without_tls(get, registry):
    with Server() as plain:
        registry.challenge, registry.accepted = f'Bearer realm="{plain.url}/token"', "Bearer a"
        with fails("SourceNotAllowed", "without TLS"):
            get(registry.uri, **LOGIN)
    assert not plain.requests


def test_blobs_may_come_from_a_cdn_but_manifests_may_not(get, registry, site):
    registry.push_files(ADAPTER)
    site.routes = dict(registry.routes)
    access = {"token": "mine", "allowed": prefixes(registry.uri)}
    registry.routes |= {path: redirect(site.url + path) for path in site.routes if "blobs" in path}
    assert get(registry.uri, **access).digest == ADAPTER_DIGEST
    assert {request.authorization for request in site.requests} == {None}
    registry.routes |= {path: redirect(site.url + path) for path in site.routes}
    with fails("SourceNotAllowed"):
        get(registry.uri, **access)


@pytest.mark.parametrize("start", ["//container//docker", "/container//docker"])
def test_a_layer_may_lie_behind_an_empty_segment_as_on_azure(get, registry, site, start):
    registry.push_files(ADAPTER)
    blobs = {path: data for path, data in registry.routes.items() if "blobs" in path}
    site.routes = {start + path: data for path, data in blobs.items()}
    registry.routes |= {path: redirect(f"{site.url}{start}{path}?sig=a//b") for path in blobs}
    assert get(registry.uri, allowed=prefixes(registry.uri)).digest == ADAPTER_DIGEST
    assert {request.query for request in site.requests} == {"sig=a//b"}


def test_a_cdn_cannot_ask_for_the_password(get, registry, site):
    registry.push_files(ADAPTER)
    registry.routes |= {p: redirect(f"{site.url}/blob") for p in registry.routes if "blobs" in p}
    site.routes["/blob"] = Reply(
        status=401, headers={"WWW-Authenticate": f'Bearer realm="{site.url}"'}
    )
    with fails("SourceDenied"):
        get(registry.uri, **LOGIN)
    assert {request.authorization for request in site.requests} == {None}


@pytest.mark.skipif(
    not (shutil.which("docker-registry") and shutil.which("oras")),
    reason="needs docker-registry (Debian) and oras (conda-forge) on PATH",
)
def test_what_oras_pushes_to_a_real_registry(get, trusted, tmp_path):
    host, pem = f"127.0.0.1:{free_port()}", str(trusted)
    config = {
        "version": "0.1",
        "storage": {"inmemory": {}},
        "http": {"addr": host, "tls": {"certificate": pem, "key": pem}},
    }
    files = under("lora", ADAPTER) | {"lora.tar.gz": tarred(ADAPTER), "config.yml": as_json(config)}
    folder = write(tmp_path / "source", files)
    pushes = {"files": list(under("lora", ADAPTER)), "folder": ["lora"], "archive": ["lora.tar.gz"]}
    serve = [shutil.which("docker-registry"), "serve", folder / "config.yml"]
    with running(serve, {}, f"https://{host}/v2/", trusted):
        for tag, paths in pushes.items():
            push = [shutil.which("oras"), "push", "--ca-file", pem, f"{host}/lora:{tag}", *paths]
            subprocess.run(push, cwd=folder, env={"HOME": str(tmp_path)}, check=True)
            pinned = get(f"oci://{host}/lora:{tag}", digest=ADAPTER_DIGEST).resolved
            assert get(pinned).digest == ADAPTER_DIGEST
        with fails("SourceNotFound"):
            get(f"oci://{host}/lora:typo")
