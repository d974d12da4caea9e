"""Language models on real Triton, with the stand-ins for TensorRT-LLM. PEFT gives the texts."""

import itertools
import json
import re
from contextlib import closing

import pytest

from tests.e2e.cluster import eventually, message, reason, triton_at
from tests.export.commands import exported
from tests.llm import tiny
from triton_lora.identity.names import ENGINE_PREFIX, ROUTER
from triton_lora.sandbox.node.container import log_file
from triton_lora.sandbox.session import has_settled, holds
from triton_lora.sandbox.text_clients import TEXT_PROTOCOLS, text_request
from triton_lora.sandbox.traffic import Traffic

PROMPT = tiny.PROMPTS[2]
REQUEST = text_request(PROMPT, tiny.TOKENS)
ENGINE = {"backend": "tensorrt-llm", "precision": "bf16", "lora": {"maxRank": 4}}
# It is raised to the least, which holds two adapters.
TINY_CACHE = {"loraCache": {"hostMemory": "1Ki"}}


class Llm:
    def __init__(self, cluster, name, replicas, **triton):
        self.cluster, self.name, self.count = cluster, name, replicas
        self.folder = cluster.folder / name
        self.base = tiny.write_base(self.folder / "base")
        self.texts, self._seeds = {}, itertools.count(1)
        cluster.kubectl.apply(cluster.start_triton(name, replicas, sidecar=True, **triton))

    def apply_base(self, folder=None, **spec):
        source = {"uri": self.cluster.upload(folder or self.base, f"{self.name}/base")}
        base = self.cluster.base(self.name, self.name, **{"source": source} | spec)
        self.cluster.kubectl.apply(base)

    def train(self, **lora):
        seed = next(self._seeds)
        folder = tiny.write_adapter(self.base, self.folder / str(seed), seed, **lora)
        uri = self.cluster.upload(folder, f"{self.name}/{seed}")
        self.texts[uri] = tiny.greedy_text(self.base, folder, PROMPT)
        assert len(set(self.texts.values())) == len(self.texts)
        return uri

    def apply(self, name, uri, **spec):
        self.cluster.kubectl.apply(self.cluster.adapter(name, uri, self.name, **spec))

    def serve(self, name, uri, **spec):
        return self.cluster.serve(name, uri, base=self.name, **spec)

    @property
    def hosts(self):
        return self.cluster.hosts(self.name, self.count)

    def answers(self, model, request=REQUEST):
        texts = set()
        for host, protocol in itertools.product(self.hosts, TEXT_PROTOCOLS.values()):
            with closing(protocol(host)) as client:
                texts.add(client.infer(model, request)["text_output"].item())
        return texts

    def traffic(self, name, *uris, hosts=None):
        known = {self.texts[uri]: uri for uri in uris}

        def recognise(answer):
            return known.get(answer["text_output"].item())

        return Traffic(hosts or self.hosts, name, REQUEST, recognise, protocols=TEXT_PROTOCOLS)

    def engines(self, host):
        with triton_at(host) as triton:
            models = triton.get_inference_statistics(client_timeout=10).model_stats
        return {each.name for each in models if each.name.startswith(ENGINE_PREFIX)}

    @property
    def pods(self):
        return self.cluster.kubectl.get("pods", f"--selector=app={self.name}")["items"]

    def log(self, pod):
        file = log_file(self.cluster.state, "default", pod["metadata"]["name"], self.name)
        return file.read_text(errors="replace")

    def repository(self, pod):
        return self.cluster.state.data / "pods" / pod["metadata"]["uid"] / "repository"

    def folders(self, pod):
        return {each.parent.name for each in self.repository(pod).glob("*/config.pbtxt")}


@pytest.mark.slow
@pytest.mark.release
def test_runtime_adapters_answer_by_name_after_an_update_an_eviction_and_a_restart(cluster):
    llm = Llm(cluster, "llama", replicas=2)
    llm.apply_base(engine=ENGINE, serving=TINY_CACHE)
    v1, v2 = llm.train(), llm.train(use_rslora=True, alpha_pattern={"v_proj": 2})
    other, dora = llm.train(target_modules=["q_proj", "v_proj"]), llm.train(use_dora=True)
    llm.apply("other", other, mode="Runtime")
    first = llm.serve("chat", v1, mode="Runtime")["status"]
    cluster.until("lora/other", lambda adapter: holds(adapter, "Ready"))
    engine = first["history"][0]["builds"][0]["engine"]["model"]

    with llm.traffic("chat", v1, v2) as traffic:
        second = llm.serve("chat", v2, mode="Runtime")["status"]
        assert traffic.await_only(v2)
        refused = cluster.settle("chat", dora, base="llama", mode="Runtime")
        assert "use merged" in message(refused).lower()
        assert llm.answers("other") == {llm.texts[other]}
        llm.serve("chat", v1, mode="Runtime")
        assert traffic.await_only(v1)
    assert traffic.failures == []
    assert first["taskId"] != second["taskId"]
    for pod in llm.pods:
        log = llm.log(pod)
        assert log.count(f"successfully loaded '{engine}'") == 1
        assert log.count(f"successfully loaded '{ROUTER}'") == 1
        assert log.count(f"received weights of task {first['taskId']}") >= 2

    victim, survivor = llm.pods
    with llm.traffic("chat", v1, hosts=[survivor["status"]["podIP"]]) as traffic:
        cluster.kubectl("delete", "pod", victim["metadata"]["name"])
        assert llm.answers("chat") == {llm.texts[v1]}
        by_input = text_request(PROMPT, tiny.TOKENS, adapter="other")
        assert llm.answers(ROUTER, by_input) == {llm.texts[other]}
    assert traffic.failures == []

    host = survivor["status"]["podIP"]
    with triton_at(host) as triton:
        triton.unload_model(engine)
    eventually(lambda: llm.log(survivor).count(f"successfully loaded '{engine}'") == 2)
    assert llm.answers("chat") == {llm.texts[v1]}

    (router,) = (
        each
        for each in cluster.supervisor().children(recursive=True)
        if each.name().startswith("triton_python")
        and any(survivor["metadata"]["uid"] in w and ROUTER in w for w in each.cmdline())
    )
    # It is killed while it holds a switch's probes, which Triton then never answers.
    for name in ("chat", "other"):
        cluster.until(f"lora/{name}", lambda adapter: holds(adapter, "Ready"))
    (hold := llm.repository(survivor) / engine / "hold").touch()
    with triton_at(host) as triton:
        triton.unload_model("chat")
    # Only once it has nothing to do but wait: killed inside a lock, it takes Triton with it.
    eventually(lambda: re.search(r"holding [4-9] requests", llm.log(survivor)))
    router.kill()
    hold.unlink()
    with llm.traffic("other", other, hosts=[host]) as traffic:
        eventually(lambda: llm.log(survivor).count(f"successfully loaded '{ROUTER}'") == 2)
        assert traffic.await_only(other)
    with llm.traffic("chat", v1, hosts=[host]) as traffic:
        assert traffic.await_only(v1)
    assert llm.log(survivor).count(f"successfully loaded '{engine}'") == 2

    cluster.kubectl("delete", "lora/chat")
    assert llm.answers("other") == {llm.texts[other]}
    cluster.kubectl("delete", "lora/other")
    eventually(lambda: not llm.engines(host) and llm.folders(survivor) == {ROUTER})


@pytest.mark.release
@pytest.mark.parametrize("llmapi", [False, True])
def test_a_merged_model_is_updated_on_an_engine_and_on_llmapi(cluster, llmapi):
    name, image = f"merged{llmapi:d}", "sandbox/tritonserver:26.08-trtllm-python-py3"
    llm = Llm(cluster, name, 1, image=image)
    if llmapi:
        patch = json.dumps({"spec": {"builders": [{"serverImage": image, "llmapi": True}]}})
        cluster.kubectl("patch", "tritonpool", name, "--type=merge", "--patch", patch)
    llm.apply_base(engine={"backend": "tensorrt-llm"})
    v1, v2 = llm.train(), llm.train(use_dora=True)
    llm.serve("chat", v1)

    with llm.traffic("chat", v1, v2) as traffic:
        served = llm.serve("chat", v2, rollout={"rollbackWindow": "1s"})
        assert traffic.await_only(v2)
        (build,) = served["status"]["history"][0]["builds"]
        eventually(lambda: llm.engines(llm.hosts[0]) == {build["engine"]["model"]})

    assert traffic.failures == []
    assert build["target"].get("llmapi", False) == llmapi
    assert not build.get("inconclusive")


@pytest.mark.release
def test_a_canary_of_a_runtime_adapter_is_judged_by_its_traffic(cluster):
    llm = Llm(cluster, "canary", replicas=2)
    llm.apply_base(engine=ENGINE)
    v1, v2 = llm.train(), llm.train()
    llm.serve("chat", v1, mode="Runtime")
    analysis = {"duration": "5s", "minRequests": 10, "maxLatencyRatio": 50}
    steps = [{"replicas": 1}, {"analysis": analysis}, {"pause": {}}]

    with llm.traffic("chat", v1, v2) as traffic:
        llm.apply("chat", v2, mode="Runtime", rollout={"steps": steps})
        paused = cluster.until("lora/chat", lambda e: reason(e) == "Paused" or has_settled(e))
        assert reason(paused) == "Paused", message(paused)
        assert llm.answers("chat") == {llm.texts[v1], llm.texts[v2]}
        cluster.kubectl(
            "annotate", "lora/chat", f"triton-lora.dev/abort={paused['status']['target']}"
        )
        assert traffic.await_only(v1)

    assert traffic.failures == []


@pytest.mark.release
def test_an_engine_on_a_read_only_volume_is_not_built_again(cluster, monkeypatch):
    llm = Llm(cluster, "prebuilt", replicas=1)
    v1, v2 = llm.train(), llm.train()
    repository = llm.folder / "repository"
    monkeypatch.setenv("TRITON_LORA_LLM_STAND_IN", "1")
    exported(llm.base, {"old": llm.folder / "1"}, repository, "--mode=Runtime")
    cluster.claim("engines", repository)
    llm.apply_base(source={"uri": "pvc://engines/"}, engine={"backend": "tensorrt-llm"})
    samples = llm.folder / "samples"
    samples.mkdir()
    sample = {"text_input": PROMPT, "max_tokens": tiny.TOKENS, "text_output": llm.texts[v1]}
    (samples / "v1.json").write_text(json.dumps([sample]))
    spec = {
        "mode": "Runtime",
        "samples": {"uri": cluster.upload(samples, "llm-samples") + "/v1.json"},
    }

    served = llm.serve("chat", v1, **spec)
    wrong = cluster.settle("chat", v2, base="prebuilt", **spec)

    assert served["status"]["history"][0]["recipe"]["fit"]["prebuilt"]
    assert reason(wrong) == "SamplesDiffer"
    assert llm.answers("chat") == {llm.texts[v1]}
