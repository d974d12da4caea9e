"""What the pool's chart renders, and what `doctor` says of it and of each mistake in it."""

import json
from functools import cache

import pytest

from tests.charts.render import VERSION
from tests.decide.world import START, stored_base
from tests.sidecar.chart import EVERYTHING, PLAIN, Refused, pod_of, render
from triton_lora.api.containers import triton_container
from triton_lora.api.pool import PoolReplica, PoolStatus, TritonPool
from triton_lora.backends.registry import Defaults
from triton_lora.backends.tensorrt_llm.rules import orchestrates
from triton_lora.decide.replicas import read_pod
from triton_lora.decide.state import State, conditions_for
from triton_lora.plugin.doctor.pod_checks import check_pod
from triton_lora.plugin.doctor.pool_checks import check_pool
from triton_lora.plugin.surroundings import Fleet

LABELS = {"nvidia.com/gpu.product": "L4", "nvidia.com/gpu.memory": "23034"}
SERVING = State("ready", "Serving", "So it is.")


@cache
def everything():
    return json.dumps(render(EVERYTHING))


def examined(old="", new="", without=(), state=SERVING, replica=None):
    """With one piece of the pod's text replaced, and without some fields of the pool."""
    objects = json.loads(everything())
    text = json.dumps(pod_of(objects))
    assert old in text
    pod = json.loads(text.replace(old, new))
    pod["spec"]["nodeName"] = "n"
    for field in without:
        del objects["TritonPool"]["spec"][field]
    pool = TritonPool.model_validate(objects["TritonPool"])
    status = PoolStatus(
        observed_generation=1,
        conditions=conditions_for(pool, state, START),
        replicas=[replica or PoolReplica(pod="triton-0", state="Ready")],
    )
    fleet = Fleet(pool.replace(status=status), [pod], {"n": LABELS})
    base = stored_base()
    engine = base.spec.engine.model_copy(
        update={"backend": "tensorrt-llm", "tensor_parallelism": 2}
    )
    base = base.replace(spec=base.spec.replace(engine=engine))
    findings = check_pool(fleet, [base], Defaults(), False)
    assert "hunter2" not in str(findings)
    assert all(e.fix for e in findings if e.result in ("fail", "warning") and e.check != "status")
    return {each.check: each.result for each in findings if each.result != "pass"}


@pytest.mark.parametrize("endpoint", ["", "https://s3.test", "http://minio:9000/"])
def test_doctor_passes_a_pool_that_reads_the_store_itself(endpoint):
    objects = render(
        {"store": PLAIN["store"] | {"endpoint": endpoint}, "sidecar": {"enabled": False}}
    )
    pool, pod = TritonPool.model_validate(objects["TritonPool"]), pod_of(objects)

    assert {each.result for each in check_pod(pod, pool.spec, None)} == {"pass"}
    assert pool.spec.selector.matches(pod["metadata"]["labels"])
    assert "initContainers" not in pod["spec"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", {}),
        ('"triton-lora", "sidecar"', '"sleep"', {"sidecar": "fail", "model repository": "unknown"}),
        ('"triton-lora", "sidecar"', '"sidecar"', {}),
        ("--store=s3://models/triton", "--store=s3://models/other", {"sidecar": "fail"}),
        ("--store=s3://models/triton", "--store=$(STORE)", {"sidecar": "unknown"}),
        ("--port=9003", "--port=9004", {"sidecar": "fail"}),
        ("metadata.uid", "metadata.name", {"sidecar": "fail"}),
        ("triton-sidecar", "another", {"sidecar": "warning"}),
        ("minio:9000", "minio.ml:9000", {"sidecar": "warning"}),
        ("--model-repository=/models", "--model-repository=/models/", {}),
        ("--model-repository=/models", "--model-repository=/mnt", {"model repository": "fail"}),
        (
            '"/models", "readOnly"',
            '"/models", "subPath": "a", "readOnly"',
            {"model repository": "fail"},
        ),
        ("admin-key", "other-key", {"restricted API": "fail"}),
        ("--http-restricted-api", "--id", {"restricted API": "fail"}),
        ("$(TRITON_API_KEY)", "hunter2", {"restricted API": "warning"}),
        ("=true", "=false", {"TLS": "fail"}),
        ("http-thread-count", "exit-timeout-secs", {"LLM calls": "warning"}),
        ("http-thread-count=32", "allow-http=false", {"LLM calls": "fail"}),
        ("-trtllm-python", "", {"LLM image": "warning"}),
        ("TRTLLM_ORCHESTRATOR", "OTHER", {"LLM ranks": "fail"}),
        ('["tritonserver"]', '["mpirun", "-n", "2", "tritonserver"]', {"LLM ranks": "fail"}),
    ],
)
def test_doctor_finds_each_mistake_in_the_pod(old, new, expected):
    assert examined(old, new) == expected


def test_doctor_finds_what_the_pool_lacks():
    assert examined(without=["tls", "restrictedApi"]) == {"TLS": "fail", "restricted API": "fail"}
    assert examined(without=["sidecar"]) == dict.fromkeys(
        ("sidecar", "model repository", "LLM delivery"), "fail"
    )


def test_doctor_blames_neither_the_store_nor_the_control_mode_for_a_key():
    text = "It was started with another key than that of spec.restrictedApi.secretRef."
    refused = PoolReplica(pod="triton-0", state="Misconfigured", message=text)
    hidden = ("--model-control-mode=explicit", "--model-control-mode=$(MODE)")

    assert examined(*hidden, state=State("stalled", "AccessRefused", text), replica=refused) == {
        "status": "fail",
        "reachability": "fail",
        "control mode": "unknown",
        "store": "unknown",
    }
    missing = State("troubled", "CredentialsMissing", "The Secret server is missing.")
    assert examined(state=missing) == {"status": "fail", "store": "unknown"}


def test_the_sidecar_is_never_taken_for_triton():
    objects = json.loads(everything())
    pod, pool = pod_of(objects), TritonPool.model_validate(objects["TritonPool"])
    (sidecar,), (triton,) = pod["spec"].pop("initContainers"), pod["spec"]["containers"]
    sidecar |= {"name": "triton-sidecar", "image": "tritonserver-tools"}
    triton |= {"name": "server", "image": "ours", "ports": []}
    pod["spec"]["containers"] = [sidecar, triton]

    assert triton_container(pod, 8001) is triton
    assert orchestrates(read_pod(pod, pool.spec, {}).container)


def test_the_values_reach_the_objects_as_they_were_written():
    objects = json.loads(everything())
    pod = pod_of(objects)
    (triton,) = pod["spec"]["containers"]

    assert triton["args"][-1] == EVERYTHING["extraArgs"][0]
    assert triton["resources"]["limits"] == {"memory": "64Gi", "nvidia.com/gpu": 2}
    assert pod["metadata"]["labels"]["on"] == "true"
    assert pod["spec"]["imagePullSecrets"] == [{"name": "123"}]
    assert objects["TritonPool"]["spec"]["memoryBudgets"] == [{"size": "20Gi"}]
    assert "store" not in json.dumps(triton), "only the sidecar needs the store's keys"
    clients, operator = objects["NetworkPolicy"]["spec"]["ingress"]
    assert clients["ports"] == [{"port": 8000}, {"port": 8001}]
    assert operator["ports"] == [{"port": 8001}, {"port": 9003}]


def test_with_existing_secrets_every_rendering_is_the_same():
    digest = "sha256:" + "a" * 64
    values = PLAIN | {
        "replicas": None,
        "images": {"registry": "mirror.test:5000/ml/", "triton": {"digest": digest}},
        "sidecar": {"enabled": True, "existingSecret": "token"},
        "restrictedApi": {"enabled": True, "existingSecret": "key"},
        "networkPolicy": {"enabled": True, "clients": [], "operator": []},
    }
    objects = render(values)
    spec = pod_of(objects)["spec"]

    assert objects == render(values)
    assert [each["image"] for each in (*spec["initContainers"], *spec["containers"])] == [
        f"mirror.test:5000/ml/triton-lora-operator:{VERSION}",
        f"mirror.test:5000/ml/nvidia/tritonserver:25.10-py3@{digest}",
    ]
    assert "replicas" not in objects["Deployment"]["spec"]
    assert not objects["NetworkPolicy"]["spec"]["ingress"], "no peers must not mean everyone"


@pytest.mark.parametrize(
    ("values", "hint"),
    [
        ({"store": {"uri": ""}}, "set store.uri"),
        ({"store": {"uri": "s3://models/$(SECRET)"}}, "store/uri"),
        ({"sidecar": {"enable": True}}, "enable"),
        ({"sidecar": {"port": 8001}}, "sidecar/port"),
        ({"tls": {"enabled": True}}, "tls.existingSecret"),
        ({"tensorrtLlm": {"orchestrator": True}}, "tensorrtLlm.enabled"),
        ({"restrictedApi": {"apis": ["health"]}}, "restrictedApi/apis"),
        ({"pool": {"spec": {"selector": {}}}}, "selector"),
        ({"allowedSources": ["s3://adapters"]}, "allowedSources/0"),
        ({"allowedSources": [], "pool": {"spec": {"allowedSources": []}}}, "not both"),
        ({"name": "1.triton"}, "cannot name a Service"),
    ],
)
def test_a_mistake_in_the_values_is_refused(values, hint):
    with pytest.raises(Refused, match=hint):
        render(PLAIN | values)
