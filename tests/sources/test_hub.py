"""Against a stand-in for the Hub, and once against the Hub itself."""

import hashlib
import re
import subprocess
import sys
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from tests.sources.samples import (
    ADAPTER,
    ADAPTER_DIGEST,
    BASE,
    CLUTTER,
    WEIGHTS,
    as_json,
    fails,
    prefixes,
    read,
    under,
    write,
    zipped,
)
from tests.sources.servers import Reply, Server, closed_port
from triton_lora.errors import Outage, Refusal

OLD, NEW = "1" * 40, "2" * 40


class HubStandIn(Server):
    """Holds the one repository acme/lora."""

    def __init__(self):
        super().__init__()
        self.commits = {OLD: ADAPTER | CLUTTER, NEW: ADAPTER | {"vocab.txt": b"a"}}
        self.branches = {"main": NEW, "v1": OLD, "refs/pr/3": OLD}
        self.token = None

    def answer(self, request):
        if request.path in self.routes:
            return super().answer(request)
        if self.token and request.authorization != f"Bearer {self.token}":
            return Reply(status=401, headers={"X-Error-Code": "RepoNotFound"})
        if match := re.fullmatch(r"/api/models/acme/lora(/revision/(.+))?", request.path):
            return self._listing(unquote(match[2] or "main"))
        if match := re.fullmatch(r"/acme/lora/resolve/(\w{40})/(.+)", request.path):
            data = self.commits[match[1]][unquote(match[2])]
            etag = hashlib.sha256(data).hexdigest()
            return Reply(data, headers={"X-Repo-Commit": match[1], "ETag": etag})
        return Reply(status=404, headers={"X-Error-Code": "RepoNotFound"})

    def _listing(self, revision):
        commit = self.branches.get(revision, revision)
        if commit not in self.commits:
            return Reply(status=404, headers={"X-Error-Code": "RevisionNotFound"})
        files = [{"rfilename": n, "size": len(data)} for n, data in self.commits[commit].items()]
        return as_json({"id": "acme/lora", "sha": commit, "siblings": files})


@pytest.fixture(autouse=True)
def no_login_and_no_telemetry(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)


@pytest.fixture
def hub():
    with HubStandIn() as server:
        yield server


@pytest.mark.parametrize("revision", ["v1", "refs/pr/3", OLD])
def test_a_revision_is_pinned_and_only_its_adapter_downloaded(get, hub, revision):
    fetched = get(f"hf://acme/lora@{revision}", endpoint=hub.url)
    assert (fetched.resolved, fetched.digest) == (f"hf://acme/lora@{OLD}", ADAPTER_DIGEST)
    assert read(fetched.path) == ADAPTER
    downloads = {request.path for request in hub.requests if "/resolve/" in request.path}
    assert downloads == set(under(f"/acme/lora/resolve/{OLD}", ADAPTER))


def test_a_path_names_a_folder_a_file_or_an_archive(get, hub):
    hub.commits[NEW] = under("unet", BASE) | under("unet2", ADAPTER) | {"a.zip": zipped(ADAPTER)}
    fetched = get("hf://acme/lora/unet", "base", endpoint=hub.url)
    assert (fetched.resolved, read(fetched.path)) == (f"hf://acme/lora@{NEW}/unet", BASE)
    assert get("hf://acme/lora/a.zip", endpoint=hub.url).digest == ADAPTER_DIGEST
    weights = "hf://acme/lora/unet2/adapter_model.safetensors"
    assert get(weights, endpoint=hub.url).digest == ADAPTER_DIGEST
    alone = get(weights, endpoint=hub.url, allowed=prefixes(weights))
    assert read(alone.path) == {"adapter_model.safetensors": WEIGHTS}


def test_a_job_uses_no_token_but_the_one_it_is_given(get, hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    write(tmp_path, {"token": b"from-the-file"})
    get("hf://acme/lora", endpoint=hub.url)
    assert {request.authorization for request in hub.requests} == {None}
    hub.token = "given"
    with fails("SourceNotFound", "private"):
        get("hf://acme/lora", endpoint=hub.url)
    assert get("hf://acme/lora@v1", endpoint=hub.url, token="given\n").digest == ADAPTER_DIGEST


LOCAL_COPY = """
from triton_lora.sources import local_copy
with local_copy("hf://acme/lora@v1", kind="adapter") as fetched:
    print(fetched.digest)
"""


def test_the_command_line_uses_the_login_and_the_cache(hub, tmp_path):
    hub.token = "mine"
    # In a process of its own, because the library reads its endpoint once, on import.
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(write(tmp_path / "home", {"token": b"mine"})),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    for _ in range(2):
        hub.requests.clear()
        output = subprocess.check_output([sys.executable, "-c", LOCAL_COPY], env=environment)
        assert output.decode().strip() == ADAPTER_DIGEST
    assert [request.path for request in hub.requests] == ["/api/models/acme/lora/revision/v1"]


def test_a_repository_that_has_moved_must_still_be_allowed(get, hub):
    moved = Reply(status=307, headers={"Location": "/api/models/acme/lora"})
    hub.routes["/api/models/team/old"] = moved
    with fails("SourceNotAllowed", "hf://acme/lora"):
        get("hf://team/old", endpoint=hub.url, allowed=prefixes("hf://team"))
    fetched = get("hf://team/old", endpoint=hub.url, allowed=prefixes("hf://team", "hf://acme"))
    assert read(fetched.path) == hub.commits[NEW]


@pytest.mark.parametrize(
    ("uri", "error", "reason", "message"),
    [
        ("hf://acme/typo", Refusal, "SourceNotFound", "does not exist"),
        ("hf://acme/lora@v9", Refusal, "SourceNotFound", "no revision 'v9'"),
        ("hf://acme/lora/typo", Refusal, "SourceNotFound", "no files"),
        ("hf://acme/lora", Refusal, "SourceDenied", "gated"),
        ("hf://acme/a--b", Refusal, "InvalidSource", "check its name"),
        ("hf://acme/busy", Outage, "SourceUnreachable", "503"),
    ],
)
def test_failures_are_sorted(get, hub, uri, error, reason, message):
    gated = Reply(status=403, headers={"X-Error-Code": "GatedRepo"})
    hub.routes[f"/acme/lora/resolve/{NEW}/adapter_config.json"] = gated
    hub.routes["/api/models/acme/busy"] = Reply(status=503)
    with fails(reason, message, error):
        get(uri, endpoint=hub.url)


def test_a_hub_that_is_down_is_an_outage(get):
    with closed_port() as port, fails("SourceUnreachable", error=Outage):
        get("hf://acme/lora", endpoint=f"http://127.0.0.1:{port}")


def test_too_much_is_refused_before_any_download(get, hub, small_limits):
    hub.commits[NEW] = ADAPTER | {"adapter_model.safetensors": bytes(6000)}
    with fails("SourceTooLarge"):
        get("hf://acme/lora", endpoint=hub.url)
    assert len(hub.requests) == 1


@pytest.mark.slow
def test_a_public_model_comes_without_its_duplicates(get):
    fetched = get("hf://sentence-transformers/all-MiniLM-L6-v2", "base")
    assert re.fullmatch(r"hf://sentence-transformers/all-MiniLM-L6-v2@\w{40}", fetched.resolved)
    assert {path.name for path in fetched.path.iterdir()} == {
        "1_Pooling",
        "config.json",
        "config_sentence_transformers.json",
        "model.safetensors",
        "modules.json",
        "sentence_bert_config.json",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "vocab.txt",
    }
