import traceback

import pytest

from tests.sources.samples import (
    ADAPTER,
    ADAPTER_DIGEST,
    WEIGHTS,
    fails,
    prefixes,
    read,
    tarred,
    under,
    write,
    zipped,
)
from tests.sources.servers import Reply, Server, closed_port, redirect, write_certificate
from triton_lora.api import addresses
from triton_lora.errors import Outage, Refusal
from triton_lora.sources import local_copy

ALONE = {"adapter_model.safetensors": WEIGHTS}
SIGNED = "?signature=SECRET"


@pytest.mark.parametrize(
    ("body", "files"),
    [(zipped(ADAPTER), ADAPTER), (tarred(ADAPTER), ADAPTER), (WEIGHTS, ALONE)],
    ids=["zip", "tar.gz", "weights"],
)
def test_a_link_without_a_file_name_is_told_by_its_content(get, site, body, files):
    site.routes["/download/7"] = body
    fetched = get(f"{site.url}/download/7?format=any")
    assert read(fetched.path) == files
    assert fetched.resolved == f"{site.url}/download/7"
    assert [request.query for request in site.requests] == ["format=any"]


def test_peft_weights_bring_their_config_where_it_exists_and_is_allowed(get, site):
    site.routes |= under("/a", ADAPTER) | under("/b", ALONE)
    uri = f"{site.url}/a/adapter_model.safetensors"
    assert get(uri, allowed=prefixes(site.url)).digest == ADAPTER_DIGEST
    assert read(get(uri, allowed=prefixes(uri)).path) == ALONE
    assert read(get(f"{site.url}/b/adapter_model.safetensors").path) == ALONE


def test_an_outage_does_not_drop_the_config(get, site):
    site.routes |= under("", ALONE) | {"/adapter_config.json": Reply(status=503)}
    with fails("SourceUnreachable", error=Outage):
        get(f"{site.url}/adapter_model.safetensors")


@pytest.mark.parametrize(
    ("login", "header"),
    [({"token": "abc\n"}, "Bearer abc"), ({"username": "me", "password": "pw"}, "Basic bWU6cHc=")],
)
def test_credentials_stay_on_their_host(get, site, other_site, login, header):
    site.routes |= {"/a": redirect("b"), "/b": redirect(f"{other_site.url}/c")}
    other_site.routes["/c"] = zipped(ADAPTER)
    fetched = get(f"{site.url}/a", allowed=prefixes(site.url, other_site.url), **login)
    assert fetched.digest == ADAPTER_DIGEST
    assert [request.authorization for request in site.requests] == [header, header]
    assert [request.authorization for request in other_site.requests] == [None]


@pytest.mark.parametrize(
    "location",
    [
        "/rival/a",
        "../rival/a",
        "/team/%2e%2e/rival/a",
        "/team2/a",
        "{other}/team/b",
        "/team//b",
    ],
)
def test_a_redirect_out_of_the_allowed_prefixes_is_not_made(get, site, other_site, location):
    site.routes["/team/a"] = redirect(location.format(other=other_site.url) + SIGNED)
    with fails("SourceNotAllowed", "redirects to") as caught:
        get(f"{site.url}/team/a", allowed=prefixes(f"{site.url}/team"))
    assert len(site.requests + other_site.requests) == 1
    assert "SECRET" not in caught.value.message


def test_a_redirect_never_leaves_tls(get, site):
    with Server() as plain:
        site.routes["/a"] = redirect(f"{plain.url}/a")
        with fails("SourceNotAllowed", "https://"):
            get(f"{site.url}/a")
    assert not plain.requests


@pytest.mark.parametrize(
    ("reply", "error", "reason", "message"),
    [
        (Reply(status=404), Refusal, "SourceNotFound", "404"),
        (Reply(status=401), Refusal, "SourceDenied", "credentials"),
        (Reply(status=429), Outage, "SourceUnreachable", "429"),
        (Reply(status=502), Outage, "SourceUnreachable", "502"),
        (Reply(b"\n<!DOCTYPE html><html>"), Refusal, "SourceNotFound", "HTML page"),
        (redirect(f"/a{SIGNED}"), Refusal, "SourceNotFound", "redirects more than"),
        (Reply(WEIGHTS, headers={"Content-Length": 99}), Outage, "SourceUnreachable", "broke off"),
        (Reply(headers={"Content-Length": 6000}), Refusal, "SourceTooLarge", "limit"),
        (Reply(bytes(6000), headers={"Content-Length": None}), Refusal, "SourceTooLarge", "limit"),
    ],
)
def test_a_failure_is_sorted_and_shows_no_secret(
    get, site, small_limits, reply, error, reason, message
):
    site.routes["/a"] = reply
    login = {"token": "SECRET"}
    with fails(reason, message, error) as caught:
        get(f"{site.url}/a{SIGNED}", **login)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_a_token_that_cannot_be_a_header_is_not_quoted(get, site):
    with fails("SourceDenied") as caught:
        get(f"{site.url}/a", token="SECRET\nmore")
    assert "SECRET" not in caught.value.message


def test_an_unknown_certificate_is_named(get, trusted, tmp_path):
    stranger = Server(write_certificate(tmp_path / "stranger.pem"))
    with stranger, fails("SourceUnreachable", "is not trusted", Outage):
        get(f"{stranger.url}/a")


def test_a_server_that_is_down_is_an_outage(get, trusted):
    with closed_port() as port, fails("SourceUnreachable", "takes no connection", Outage):
        get(f"https://127.0.0.1:{port}/a")


def test_the_proxy_of_the_environment_is_used(get, site, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    with Server() as proxy_that_refuses:
        monkeypatch.setenv("https_proxy", proxy_that_refuses.url)
        with fails("SourceUnreachable", "proxy", Outage):
            get(f"{site.url}/a")
    assert not site.requests


def test_only_the_command_line_reads_netrc(get, site, tmp_path, monkeypatch):
    write(tmp_path, {"netrc": b"machine 127.0.0.1 login me password pw"})
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    site.routes["/a"] = WEIGHTS
    get(f"{site.url}/a")
    with local_copy(f"{site.url}/a", kind="adapter"):
        assert [request.authorization for request in site.requests] == [None, "Basic bWU6cHc="]


@pytest.fixture
def hub(site, monkeypatch, tmp_path):
    """The loopback server, taken for Hugging Face's web site."""
    monkeypatch.setattr(addresses, "_HUB_HOSTS", (site.url.removeprefix("https://"),))
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    return site


@pytest.mark.parametrize(
    ("page", "meant"),
    [
        ("org/repo", "hf://org/repo"),
        ("org/resolve", "hf://org/resolve"),
        ("org/repo/tree/v2/unet", "hf://org/repo@v2/unet"),
        ("org/repo/blob/main/resolve/a/b.safetensors", "hf://org/repo/resolve/a/b.safetensors"),
    ],
)
def test_a_page_of_the_hub_is_refused_with_the_address_to_write(get, hub, page, meant):
    with fails("InvalidSource", f"Write it as {meant}."):
        get(f"{hub.url}/{page}", "base")
    with fails("InvalidSource", meant), local_copy(f"{hub.url}/{page}", kind="adapter"):
        pass
    assert not hub.requests


@pytest.mark.parametrize("repository", ["org/repo", "gpt2"])
def test_a_download_link_of_the_hub_is_fetched(get, hub, repository):
    path = f"/{repository}/resolve/main/style.safetensors"
    hub.routes[path] = WEIGHTS
    assert read(get(hub.url + path).path) == ALONE
