"""Classification through the gateway on the sandbox, and all that it refuses."""

import json
import string

import numpy as np
import openai
import peft
import pytest
import transformers as hf
import urllib3

from tests.e2e.cluster import CLASSIFIER, admin_headers, eventually, message, reason, triton_at
from tests.gateway.clients import calling, client_of, metric, post
from triton_lora.sandbox import workloads
from triton_lora.sandbox.session import has_settled, holds
from triton_lora.triton.config import ALIAS_FILES, reloadable

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PIECES = [*string.ascii_lowercase, *(f"##{each}" for each in string.ascii_lowercase)]
# More than one batch, of many lengths, and one that has to be cut.
TEXTS = ["Café", "a longer text", "word " * 30, *(string.ascii_lowercase[:n] for n in range(1, 9))]


class Classifier:
    """An adapter with its own labels, and a tokenizer in the old files, without tokenizer.json."""

    def __init__(self, cluster, name, seed, pieces=PIECES, problem_type=None):
        folder = cluster.folder / name
        CLASSIFIER.write_adapter(cluster.base_folder, folder, seed)
        (folder / "vocab.txt").write_text("\n".join(SPECIAL + pieces) + "\n")
        (folder / "tokenizer_config.json").write_text('{"model_max_length": 24}')
        model = CLASSIFIER.load(cluster.base_folder)
        model.config.id2label = {n: f"{name} {n}" for n in range(model.config.num_labels)}
        model.config.problem_type = problem_type
        model.config.save_pretrained(folder)
        tokenizer = hf.AutoTokenizer.from_pretrained(folder)
        model = peft.PeftModel.from_pretrained(model, folder).merge_and_unload()
        pipeline = hf.pipeline("text-classification", model, tokenizer=tokenizer, top_k=None)
        self.expected = pipeline(TEXTS, truncation=True)
        self.folder, self.uri = folder, cluster.upload(folder, name)

    def gave(self, answer):
        for row, scores in zip(answer["data"], self.expected, strict=True):
            given = dict(zip(answer["labels"], row["probs"], strict=True))
            if row["label"] != scores[0]["label"] or not all(
                np.isclose(given[each["label"]], each["score"], atol=1e-4) for each in scores
            ):
                return False
        return True


@pytest.fixture(scope="module")
def served(sandbox):
    version = Classifier(sandbox, "tickets", 101)
    yield (
        version,
        sandbox.serve("sorter", version.uri)["status"]["serving"],
        client_of(sandbox.state),
    )
    sandbox.kubectl("delete", "lora/sorter")


def classify(client, model="sorter"):
    return post(client, "/classify", model=model, input=TEXTS)


def send(sandbox, path, body=b"", method="POST", key=None):
    key = sandbox.state.secret_for("gateway") if key is None else key
    url, headers = sandbox.state.url("gateway") + path, {"Authorization": f"Bearer {key}"}
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    return urllib3.request(method, url, body=data, headers=headers, retries=False, timeout=60)


def test_texts_are_classified_as_transformers_pipeline_classifies_them(served, sandbox):
    version, revision, client = served

    answer = classify(client)

    assert version.gave(answer)
    assert answer["revision"] == revision
    assert "sorter" in [each.id for each in client.models.list()]
    assert client.models.retrieve("sorter").owned_by == "triton"
    labels = {"adapter": "sorter", "endpoint": "classify", "code": "200"}
    assert eventually(lambda: metric(sandbox.state, "requests_total", **labels)) == 1
    assert (
        metric(sandbox.state, "tokens_total", adapter="sorter") == answer["usage"]["total_tokens"]
    )


CHAT = {"model": "sorter", "messages": [{"role": "user", "content": "a"}]}
ONE = {"model": "sorter", "input": "a"}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
REFUSED = [
    ("classify", ONE | {"model": "sortr"}, 404, "Did you mean sorter?"),
    ("classify", ONE | {"model": "triton-lora-ready"}, 404, "no LoraAdapter"),
    ("classify", ONE | {"model": "../repository/models/sorter/unload"}, 404, "no LoraAdapter"),
    ("classify", ONE | {"input": ["a"] * 513}, 400, "at most 512 texts"),
    ("classify", ONE | {"input": "a" * 2**21}, 413, "more than 2097152 bytes"),
    ("classify", ONE | {"input": []}, 400, "input"),
    ("classify", ONE | {"input": "\ud800"}, 400, "input"),
    ("classify", ONE | {"model": "\ud800"}, 400, "model"),
    ("classify", ONE | {"\ud800": 1}, 400, ""),
    ("classify", ONE | {"lora_scale": 2}, 400, "scalePerRequest"),
    ("classify", b'{"model": ', 400, "not JSON"),
    ("classify", b"\xff\xfe\xfd", 400, "not JSON"),
    ("classify", b"[" * 100_000, 400, "nested"),
    ("classify", b"[]", 400, "JSON object"),
    ("classify", b"", 400, "JSON object"),
    ("embeddings", ONE, 400, "is a text-classification model"),
    ("embeddings", ONE | {"input": [[1, 2]]}, 400, "not token ids"),
    ("rerank", {"model": "sorter", "query": "a", "documents": ["b"]}, 400, "a reranker has one"),
    ("chat/completions", CHAT, 400, "generate text"),
    ("chat/completions", CHAT | {"n": 2}, 400, "n is not supported"),
    ("chat/completions", CHAT | {"logprobs": True}, 400, "logprobs is not supported"),
    ("chat/completions", CHAT | {"tools": [{"type": "function"}]}, 400, "tools is not"),
    ("chat/completions", CHAT | {"response_format": {"type": "json_object"}}, 400, "is not"),
    ("chat/completions", CHAT | {"temprature": 0}, 400, "temprature is not"),
    ("chat/completions", CHAT | {"temperature": float("nan")}, 400, "temperature"),
    ("chat/completions", CHAT | {"max_tokens": 0}, 400, "max_tokens"),
    ("chat/completions", CHAT | {"messages": IMAGE}, 400, "only parts"),
    ("completions", {"model": "sorter", "prompt": "a", "logprobs": 0}, 400, "logprobs is not"),
    ("completions", {"model": "sorter", "prompt": ["a", "b"], "stream": True}, 400, "one prompt"),
    ("chat/completions", CHAT | {"stream_options": {"include_usage": True}}, 400, "needs `stream`"),
    ("chat/completions", CHAT | {"stop": "é" * 200}, 400, "256 bytes"),
    ("responses", CHAT, 404, "is not supported"),
    ("../v2/repository/models/sorter/unload", {}, 404, "is not supported"),
]


@pytest.mark.parametrize(("path", "body", "status", "words"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_answered_gets_openais_error(served, sandbox, path, body, status, words):
    answer = send(sandbox, f"/v1/{path}", body)

    assert answer.status == status
    assert answer.json()["error"].keys() == {"message", "type", "param", "code"}
    assert words in answer.json()["error"]["message"]


def test_only_the_pages_that_describe_it_need_no_key(served, sandbox):
    for key in ("", "wrong" * 8, sandbox.state.api_key):
        assert send(sandbox, "/v1/classify", ONE, key=key).status == 401
        assert send(sandbox, "/v1/models", method="GET", key=key).status == 401
    assert send(sandbox, "/docs", method="GET", key="").status == 200
    assert "/v1/rerank" in send(sandbox, "/openapi.json", method="GET", key="").json()["paths"]
    assert send(sandbox, "/v1/classify", b"\xef\xbb\xbf" + json.dumps(ONE).encode()).status == 200
    assert metric(sandbox.state, "requests_total", adapter="sortr") == 0


def test_tokenizer_labels_and_weights_change_together_and_scaling_fails_no_request(served, cluster):
    first, _, client = served
    second = Classifier(cluster, "moods", 102, PIECES[::-1], "multi_label_classification")
    spec = {"rollout": {"allowInterfaceChange": True}}

    def ask():
        answer = classify(client, "moving")
        return answer["revision"], next((e for e in (first, second) if e.gave(answer)), None)

    old = cluster.serve("moving", first.uri, replicas=1, **spec)["status"]["serving"]
    with calling(ask, ask) as calls:
        calls.await_more((old, first))
        cluster.kubectl("scale", "lora/moving", "--replicas=2")
        cluster.until("lora/moving", lambda each: holds(each, "Ready"))
        new = cluster.serve("moving", second.uri, replicas=2, **spec)["status"]["serving"]
        calls.await_more((new, second))
        cluster.kubectl("scale", "lora/moving", "--replicas=1")
        cluster.until("lora/moving", lambda each: len(each["status"]["replicas"]) == 1)
        calls.await_more((new, second))

    assert calls.failures == []
    assert set(calls.answers) == {(old, first), (new, second)}
    cluster.kubectl("delete", "lora/moving")
    eventually(lambda: not metric(cluster.state, "requests_total", adapter="moving"))
    with pytest.raises(openai.NotFoundError):
        ask()


@pytest.mark.slow
def test_a_switch_shows_in_the_next_answer_although_status_has_not_told_of_it(served, cluster):
    first, _, client = served
    second = Classifier(cluster, "moods", 102, PIECES[::-1], "multi_label_classification")
    spec, configs = {"replicas": 1, "rollout": {"allowInterfaceChange": True}}, {}
    for version in (first, second):
        (replica,) = cluster.serve("prompt", version.uri, **spec)["status"]["replicas"]
        triton = triton_at(replica["address"].rpartition(":")[0])
        configs[version] = reloadable(triton.get_model_config("prompt", as_json=True)["config"])

    with cluster.no_operator():
        for version in (first, second) * 3:
            given = {"config": configs[version], "files": ALIAS_FILES}
            triton.load_model("prompt", admin_headers(cluster.state), **given)
            assert version.gave(classify(client, "prompt"))
    cluster.kubectl("delete", "lora/prompt")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["tokens beyond the embedding", "a damaged tokenizer"])
def test_a_canary_that_fails_the_gateways_requests_is_rolled_back(served, cluster, fault):
    first, _, client = served
    broken = Classifier(cluster, "tickets", 103 + len(fault))
    if fault == "a damaged tokenizer":
        (broken.folder / "tokenizer.json").write_text('{"model": 1}')
    else:
        spare = [f"[spare{number}]" for number in range(200)]
        (broken.folder / "vocab.txt").write_text("\n".join(SPECIAL + spare + PIECES))
    uri = cluster.upload(broken.folder, f"broken-{len(fault)}")
    steps = [{"replicas": 1}, {"analysis": {"duration": "60s", "minRequests": 10}}]
    cluster.serve("canary", first.uri)

    with calling(lambda: first.gave(classify(client, "canary"))) as calls:
        cluster.kubectl.apply(cluster.adapter("canary", uri, rollout={"steps": steps}))
        adapter = cluster.until("lora/canary", has_settled)

    assert reason(adapter) == "AnalysisFailed", message(adapter)
    assert {each.status_code for each in calls.failures} <= {500, 502}


@pytest.mark.release
def test_a_killed_replica_and_a_store_that_is_down_fail_no_request(served, cluster):
    version, _, client = served
    pod, _ = cluster.kubectl.get("pods", f"--selector=app={workloads.POOL}")["items"]

    with calling(*[lambda: version.gave(classify(client))] * 2) as calls:
        calls.await_more(True)
        cluster.process_of(pod).kill()
        calls.await_more(True, 20)
        cluster.until("lora/sorter", lambda each: each["status"]["pods"] == "2/2")
        with cluster.store_down():
            calls.await_more(True, 20)

    assert (calls.failures, set(calls.answers)) == ([], {True})
