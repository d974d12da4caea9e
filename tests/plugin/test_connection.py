"""Kubeconfigs and broken connections, against a scripted stand-in for the API server."""

import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.plugin.commands import run
from triton_lora.plugin import watching


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        status, body = self.server.answer(self.path)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode() if isinstance(body, str) else json.dumps(body).encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def log_message(self, *_):
        pass


def listing(*items):
    return 200, {"metadata": {"resourceVersion": "1"}, "items": items}


def write_config(path, url, name="here", user=None, **context):
    config = {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name} | context}],
        "clusters": [{"name": name, "cluster": {"server": url}}],
        "users": [{"name": name, "user": user or {"token": name}}],
    }
    path.write_text(json.dumps(config))
    return path


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.requests, server.answer = [], lambda path: listing()
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("KUBECONFIG", str(write_config(tmp_path / "config", server.url)))
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("words", "place", "token"),
    [
        (["status"], "namespaces/team/", "first"),
        (["status", "-n", "other"], "namespaces/other/", "first"),
        (["-n", "other", "--context=second", "status"], "namespaces/other/", "second"),
        (["status", "--context", "second"], "namespaces/default/", "second"),
        (["status", "-A"], "", "first"),
    ],
)
def test_picks_what_kubectl_would(server, tmp_path, monkeypatch, words, place, token):
    (empty := tmp_path / "empty").touch()
    first = write_config(tmp_path / "first", server.url, "first", namespace="team")
    second = write_config(tmp_path / "second", server.url, "second")
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/absent:{empty}:{first}:{second}")

    assert run(*words).code == 0
    path, authorization = server.requests[0]
    assert path.startswith(f"/apis/triton-lora.dev/v1alpha1/{place}loraadapters")
    assert authorization == f"Bearer {token}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "There is no kubeconfig at"),
        ("", "names no current context"),
        ("token: [secret", "it is not YAML (line 1)"),
        ("just text", "it is not a kubeconfig"),
        (
            "current-context: a\ncontexts: [{name: b}]",
            "no context 'a': pass --context with one of b",
        ),
        ("current-context: a\ncontexts: [{name: a, context: {cluster: c}}]", "cannot be used"),
    ],
)
def test_an_unusable_kubeconfig_is_explained(server, tmp_path, content, cause):
    config = tmp_path / "config"
    config.unlink() if content is None else config.write_text(content)

    done = run("status")

    assert (done.code, server.requests) == (1, [])
    assert cause in done.err
    assert "secret" not in done.err


def credential_plugin(code):
    version = "client.authentication.k8s.io/v1"
    return {"exec": {"apiVersion": version, "command": sys.executable, "args": ["-c", code]}}


def test_a_credential_plugin_that_fails_is_not_followed_by_an_anonymous_request(server, tmp_path):
    write_config(tmp_path / "config", server.url, user=credential_plugin("exit('session over')"))

    assert "session over" in run("status").err
    assert server.requests == []


def test_an_expired_token_is_renewed(server, tmp_path):
    code = """import json, uuid; print(json.dumps({
        "apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential",
        "status": {"token": str(uuid.uuid4()), "expirationTimestamp": "2000-01-01T00:00:00Z"}}))"""
    write_config(tmp_path / "config", server.url, user=credential_plugin(code))

    assert run("status").code == 0
    assert len({token for _, token in server.requests}) == len(server.requests) > 1


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((404, "404 page not found"), "does not have the CRDs"),
        ((401, {"message": "Unauthorized"}), "log in again"),
        ((403, {"message": 'User "a" cannot get it'}), 'User "a" cannot get it. Check -n'),
        ((502, "<html>Bad Gateway"), "with 502"),
        ((404, {"message": "not found"}), "There is no LoraAdapter 'support' in the namespace"),
    ],
)
def test_a_refusal_is_explained(server, answer, cause):
    server.answer = lambda path: answer

    done = run("history", "lora/support")

    assert done.code == 1
    assert cause in done.err


def test_an_unreachable_server_is_named(server, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        write_config(tmp_path / "config", url)
        done = run("doctor", "-o", "json")

    assert (done.code, done.json["reason"]) == (1, "ClusterUnreachable")
    assert url in done.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["status", "deploy/support"], "names no LoraAdapter"),
        (["status", "support", "-A"], "one namespace"),
        (["status", "", "-w"], "is empty"),
        (["status", "--timeout", "soon"], "no length of time"),
    ],
)
def test_a_wrong_command_line_asks_nothing(server, words, cause):
    done = run(*words)

    assert done.code != 0
    assert cause in " ".join(done.err.replace("│", "").split())
    assert server.requests == []


def script(server, monkeypatch, adapter, lists, watches):
    def answer(path):
        if "watch=true" in path:
            return watches.pop(0)
        if "loraadapters?" in path:
            return lists.pop(0)
        return (200, adapter) if path.endswith("/support") else (403, {"message": "no"})

    server.answer = answer
    monkeypatch.setattr(watching, "_PAUSE_SECONDS", 0)


def test_a_watch_outlasts_every_way_of_being_dropped(server, world, monkeypatch):
    world.apply("v1")
    before = world.adapter.to_json()
    world.finish()
    expired = json.dumps({"type": "ERROR", "object": {"code": 410}}) + "\n"
    watches = [(200, '{"type": "MODIF'), (200, expired), (503, "restarting"), (200, "")]
    lists = [listing(before)] * 3 + [(500, "down"), listing(before)]
    script(server, monkeypatch, before, [*lists, listing(world.adapter.to_json())], watches)

    done = run("status", "support", "--watch")

    assert (done.code, watches) == (0, [])
    assert [line.split()[2] for line in done.out.splitlines()] == ["Progressing", "RolledOut"]
    # Once for the cut line, and once for the restart with the failed listing after it.
    assert done.err.count("Lost the watch") == 2


def test_a_watch_ends_when_the_adapter_is_deleted(server, world, monkeypatch):
    world.apply("v1")
    adapter = world.adapter.to_json()
    event = json.dumps({"type": "DELETED", "object": adapter}) + "\n"
    script(server, monkeypatch, adapter, [listing(adapter)], [(200, event)])

    done = run("status", "support", "--watch")

    assert done.code == 1
    assert "was deleted" in done.err
