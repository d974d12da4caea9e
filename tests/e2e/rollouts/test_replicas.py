import json

import pytest

from tests.e2e.cluster import admin_headers, eventually, message, reason, triton_at
from triton_lora.sandbox.session import holds
from triton_lora.sandbox.workloads import TRITON_IMAGE
from triton_lora.triton.config import READINESS_FILES, readiness_config


@pytest.fixture(scope="module")
def version(sandbox):
    return sandbox.shared()


def has_readiness_model(host):
    with triton_at(host) as triton:
        try:
            return triton.is_model_ready("triton-lora-ready", client_timeout=5)
        except Exception:
            return False


def test_a_new_replica_loads_every_adapter_before_it_is_ready(cluster, version):
    ready_since = [cluster.serve(name, version.uri)["status"]["conditions"] for name in ("a", "b")]
    old = set(cluster.hosts())
    try:
        cluster.kubectl("scale", "deployment/triton", "--replicas=3")

        def new_host():
            pods = cluster.kubectl.get("pods", "--selector=app=triton")["items"]
            return {pod["status"].get("podIP") for pod in pods} - old - {None}

        (host,) = eventually(new_host)
        eventually(lambda: has_readiness_model(host))
        assert cluster.answers_as("a", version, [host])
        assert cluster.answers_as("b", version, [host])
        assert host in cluster.hosts(count=3)
        after = [cluster.kubectl.get(f"lora/{name}")["status"] for name in ("a", "b")]
        assert [each["pods"] for each in after] == ["3/3", "3/3"]
        assert [each["conditions"] for each in after] == ready_since
    finally:
        cluster.kubectl("scale", "deployment/triton", "--replicas=2")
        cluster.hosts()


@pytest.mark.slow
def test_a_restarted_replica_stays_unready_for_as_long_as_it_lacks_an_adapter(cluster, version):
    cluster.serve("phoenix", version.uri)
    (victim, host), (_, survivor) = cluster.ready_replicas().items()
    operator = "deployment/triton-lora-operator"

    with cluster.traffic("phoenix", version, hosts=[survivor]) as traffic:
        cluster.kubectl("scale", operator, "--replicas=0")
        try:
            eventually(lambda: "triton-lora-operator" not in cluster.kubectl("get", "pods"))
            cluster.process_of(cluster.kubectl.get(f"pod/{victim}")).kill()
            eventually(lambda: cluster.kubectl("logs", victim).count("Started GRPC") > 1)
            assert cluster.loaded(host, "phoenix") == set()
            assert victim not in cluster.ready_replicas()
        finally:
            cluster.kubectl("scale", operator, "--replicas=1")
        eventually(lambda: has_readiness_model(host))
        assert cluster.answers_as("phoenix", version, [host])
    assert traffic.failures == []


# In CI, tests/decide/test_readiness.py has the rule.
@pytest.mark.release
def test_a_replica_that_cannot_load_is_held_back_only_while_another_serves(cluster):
    # With Triton's own S3 reader, which downloads everything again after a restart.
    cluster.warm_up()
    cluster.kubectl.apply(cluster.start_triton("reader"), cluster.base("reader", pool="reader"))
    sound, doomed = cluster.train(), cluster.train()
    cluster.hosts("reader")
    cluster.serve("sound", sound.uri, base="reader")
    adapter = cluster.serve("doomed", doomed.uri, base="reader")
    model = adapter["status"]["history"][0]["builds"][0]["model"]
    cluster.spoil(adapter, {"model.onnx": b"damaged"}, "reader")
    cluster.store.write(f"reader/{model}/1/model.onnx", b"damaged")
    first, second = cluster.ready_replicas("reader")

    cluster.process_of(cluster.kubectl.get(f"pod/{first}")).kill()
    adapter = cluster.until("lora/doomed", lambda each: each["status"].get("faults"))
    assert holds(adapter, "Ready")
    held = {"pod": first, "state": "Filling", "message": "Waiting for the adapters doomed."}
    held["target"] = {"image": TRITON_IMAGE}
    cluster.until("tritonpool/reader", lambda pool: held in pool["status"]["replicas"])
    assert list(cluster.ready_replicas("reader")) == [second]

    cluster.process_of(cluster.kubectl.get(f"pod/{second}")).kill()
    adapter = cluster.until("lora/doomed", lambda each: holds(each, "Stalled"))
    assert reason(adapter) == "LoadFailed"
    assert not holds(adapter, "Available")
    cluster.until("lora/doomed", lambda each: len(each["status"]["faults"]) == 2)
    assert cluster.answers_as("sound", sound, cluster.hosts("reader"))


def test_a_model_that_we_did_not_load_keeps_its_name(cluster, version):
    host, key = cluster.hosts()[0], admin_headers(cluster.state)
    with triton_at(host) as triton:
        triton.load_model("theirs", key, config=readiness_config("theirs"), files=READINESS_FILES)
        stalled = cluster.settle("theirs", version.uri)
        assert reason(stalled, "Stalled") == "NameTaken"
        assert "did not load" in message(stalled)

        cluster.kubectl("delete", "lora/theirs")
        config = triton.get_model_config("theirs", as_json=True)["config"]
        assert config["backend"] == json.loads(readiness_config("theirs"))["backend"]
        triton.unload_model("theirs", key)
