"""Real vLLM in real Triton on the sandbox, called through the gateway. PEFT gives the texts."""

import json
from contextlib import closing
from functools import partial

import psutil
import pytest

from tests.backends.vllm.families import quantise
from tests.e2e.cluster import Cluster, message, reason
from tests.gateway import public_models
from tests.gateway.chats import MESSAGES, OTHER_TEMPLATE, Chats, chat, greedy_chat
from tests.gateway.clients import calling, client_of
from tests.llm import tiny
from triton_lora.sandbox.lifecycle import running
from triton_lora.sandbox.session import holds
from triton_lora.sandbox.text_clients import GenerateClient, text_request

ENGINE = {"backend": "vllm", "precision": "fp32", "lora": {"maxRank": 8}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with running(folder / "sandbox", vllm=True) as state:
        yield Cluster(state, folder)


def engine_process(cluster, pod):
    children = cluster.process_of(pod).children(recursive=True)
    (found,) = (each for each in children if each.name().startswith("VLLM::"))
    return found


def recovers(cluster, name):
    cluster.until(f"lora/{name}", lambda each: each["status"]["pods"] != "2/2")
    cluster.until(f"lora/{name}", lambda e: holds(e, "Ready") and e["status"]["pods"] == "2/2")


def each_replica_answers(cluster, name, version):
    """Asks Triton itself, since the gateway would pass over a replica that fails."""
    for host in cluster.hosts():
        with closing(GenerateClient(host)) as client:
            answer = client.infer(name, text_request(tiny.PROMPTS[2], tiny.TOKENS))
        assert answer["text_output"] == version.text


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_text_stays_pefts_through_an_update_evictions_a_killed_engine_and_a_restart(cluster):
    # Two adapters and the bare base take turns in two slots.
    serving = {"loraCache": {"maxAdapters": 2}}
    chats = Chats(cluster, "tiny", engine=ENGINE, serving=serving, loadAllAtOnce=True)
    client = client_of(cluster.state)
    first, second, other = chats.train(), chats.train(OTHER_TEMPLATE), chats.train(r=8)
    chats.apply("other", other)
    old, beside = chats.serve("talk", first), chats.serve("other", other)
    bare = chat(client, "tiny")
    assert bare[1] == greedy_chat(chats.base, None, MESSAGES, tiny.TOKENS)[0]
    pods = cluster.kubectl.get("pods", "--selector=app=triton")["items"]
    engines = [engine_process(cluster, each) for each in pods]
    whole = (partial(chat, client, name) for name in ("talk", "other", "tiny"))

    with calling(*whole, pause=0.5) as calls:
        with calling(partial(chat, client, "talk", True), pause=0.2) as streams:
            new = chats.serve("talk", second)
            streams.await_more((new, second.text))
        assert engines == [engine_process(cluster, each) for each in pods]

        engines[0].kill()
        recovers(cluster, "other")
        each_replica_answers(cluster, "other", other)

        cluster.process_of(pods[1]).kill()
        recovers(cluster, "other")
        each_replica_answers(cluster, "other", other)
        calls.await_more((new, second.text), 2)

    assert calls.failures == streams.failures == []
    updated = {(old, first.text), (new, second.text)}
    assert set(calls.answers) == {*updated, (beside, other.text), bare}
    assert set(streams.answers) == updated
    assert not psutil.wait_procs(engines, timeout=30)[1]
    assert "Traceback" not in cluster.operator_log()
    cluster.kubectl("delete", "lora/talk", "lora/other", "basemodel/tiny")


@pytest.mark.release
def test_an_engine_model_that_is_killed_leaves_no_process_and_comes_back(cluster):
    chats, client = Chats(cluster, "merged", engine=ENGINE), client_of(cluster.state)
    version = chats.train(use_dora=True)
    answer = chats.serve("dora", version, mode="Merged"), version.text
    pod, _ = cluster.kubectl.get("pods", "--selector=app=triton")["items"]
    engine = engine_process(cluster, pod)

    with calling(partial(chat, client, "dora"), pause=0.2) as calls:
        engine.parent().kill()
        recovers(cluster, "dora")

    assert (calls.failures, set(calls.answers)) == ([], {answer})
    assert not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE
    each_replica_answers(cluster, "dora", version)
    cluster.kubectl("delete", "lora/dora", "basemodel/merged")


@pytest.mark.release
def test_on_a_quantised_base_the_samples_decide(cluster):
    plain = tiny.write_base(cluster.folder / "plain")
    source = {"uri": cluster.upload(quantise(plain, cluster.folder / "gptq"), "gptq")}
    engine = {"backend": "vllm", "lora": {"maxRank": 8}}
    cluster.kubectl.apply(cluster.base("gptq", source=source, engine=engine, loadAllAtOnce=True))
    right, wrong = (tiny.write_adapter(plain, cluster.folder / f"gptq-{n}", n) for n in (1, 2))
    samples = [
        {"prompt": e, "max_tokens": tiny.TOKENS, "completion": tiny.greedy_text(plain, right, e)}
        for e in tiny.PROMPTS
    ]
    cluster.adapters.write("gptq-samples.json", json.dumps(samples).encode())
    with_samples = {"samples": {"uri": "s3://adapters/gptq-samples.json"}}

    def settle(folder, **spec):
        uri = cluster.upload(folder, folder.name)
        return cluster.settle("small", uri, base="gptq", mode="Runtime", **spec)

    assert reason(settle(right)) == "SamplesRequired"
    assert reason(adapter := settle(right, **with_samples)) == "Serving", message(adapter)
    assert reason(settle(wrong, **with_samples)) == "SamplesDiffer"
    cluster.kubectl("delete", "lora/small", "basemodel/gptq")


@pytest.mark.release
@pytest.mark.timeout(900)
def test_smollm_answers_as_peft_does_across_an_update(cluster):
    model, client = public_models.CHAT, client_of(cluster.state)
    engine = ENGINE | {"maxSequenceLength": 256}
    cluster.kubectl.apply(cluster.base("smollm", source={"uri": f"hf://{model}"}, engine=engine))
    messages = [{"role": "user", "content": "Describe a lighthouse in one sentence."}]
    folders = [
        public_models.write_adapter(
            model, cluster.folder / f"smol-{n}", n, 0.06, target_modules="all-linear"
        )
        for n in (1, 2)
    ]
    texts = [greedy_chat(model, each, messages, 16)[0] for each in (*folders, None)]
    assert len(set(texts)) == 3

    def serve(folder):
        uri = cluster.upload(folder, folder.name)
        return cluster.serve("writer", uri, base="smollm", mode="Runtime")["status"]["serving"]

    old = serve(folders[0])
    assert chat(client, "smollm", False, messages, 16)[1] == texts[2]
    with calling(
        *(partial(chat, client, "writer", e, messages, 16) for e in (False, True))
    ) as calls:
        new = serve(folders[1])
        calls.await_more((new, texts[1]))

    assert calls.failures == []
    assert set(calls.answers) == {(old, texts[0]), (new, texts[1])}
