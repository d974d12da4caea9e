"""Each mistake in a pod or a pool is found, and nothing passes that was not seen."""

from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from tests.charts.render import NAME, of_kind, render
from tests.decide.world import POOL as OPEN_POOL
from tests.decide.world import START, World, stored_base
from triton_lora.api.pool import PoolReplica, PoolStatus, RestrictedApiSpec
from triton_lora.backends.checks import BackendPool, check_backend
from triton_lora.backends.registry import Defaults
from triton_lora.decide.state import State, conditions_for
from triton_lora.plugin.doctor.examine import check_sources
from triton_lora.plugin.doctor.operator_checks import RIGHTS, check_running, check_scope
from triton_lora.plugin.doctor.pod_checks import check_pod
from triton_lora.plugin.doctor.pool_checks import check_pool
from triton_lora.plugin.installation import Installation, is_abandoned, operator_for, why_stale
from triton_lora.plugin.surroundings import Fleet

ROOT = Path(__file__).parents[2]
MODE, LENIENT = "--model-control-mode=explicit", "--strict-readiness=false"
REPOSITORY = "--model-repository=s3://models/triton"
CLOSED = [
    f"{flag}=model-repository:admin-key=$(KEY)"
    for flag in ("--http-restricted-api", "--grpc-restricted-protocol")
]
KEY = RestrictedApiSpec(secretRef={"name": "triton-api-key"})
POOL = OPEN_POOL.replace(spec=OPEN_POOL.spec.replace(restricted_api=KEY))
FLAGS = ("control mode", "strict readiness", "model repository")
LABELS = {"nvidia.com/gpu.product": "L4", "nvidia.com/gpu.memory": "23034"}


def pod(**container):
    """That of the example, which must pass."""
    spec = next(yaml.safe_load_all((ROOT / "examples/triton.yaml").read_text()))["spec"]
    spec = spec["template"]["spec"] | {"nodeName": "n"}
    spec["containers"][0] |= {"args": []} | container
    if "command" in container:
        spec["containers"][0]["args"] = [*container.get("args", []), *CLOSED]
    return {"metadata": {"name": "a", "uid": "1"}, "spec": spec}


def unwell(findings):
    assert all(e.fix for e in findings if e.result in ("fail", "warning") and e.check != "status")
    return {each.check: each.result for each in findings if each.result != "pass"}


@pytest.mark.parametrize(
    ("container", "expected"),
    [
        ({}, {}),
        ({"command": ["tritonserver", LENIENT, REPOSITORY]}, {"control mode": "fail"}),
        ({"command": ["tritonserver", MODE, REPOSITORY]}, {"strict readiness": "fail"}),
        ({"command": ["tritonserver", MODE, LENIENT, f"{REPOSITORY}2"]}, {FLAGS[2]: "fail"}),
        ({"command": ["tritonserver", MODE, LENIENT, "--model-store", "s3://models/triton/"]}, {}),
        (
            {
                "command": [
                    "sh",
                    "-c",
                    f"cd /; exec tritonserver {MODE} \\\n {LENIENT} {REPOSITORY};",
                ]
            },
            {},
        ),
        ({"command": [], "args": ["tritonserver", MODE, "--strict-readiness=0", REPOSITORY]}, {}),
        (
            {
                "command": ["tritonserver", MODE, LENIENT, "--model-repository=$(FROM)"],
                "env": [{"name": "FROM", "value": "s3://models/triton"}],
            },
            {},
        ),
        ({"command": ["tritonserver", MODE, LENIENT, "--model-store=$(A)"]}, {FLAGS[2]: "unknown"}),
        ({"command": ["/start.sh"]}, dict.fromkeys(FLAGS, "unknown")),
        ({"command": ["sh", "-c", "tritonserver $MORE"]}, dict.fromkeys(FLAGS, "unknown")),
        ({"readinessProbe": {}}, {"readiness probe": "fail"}),
        (
            {"readinessProbe": {"httpGet": {"path": "/v2/health/ready"}}},
            {"readiness probe": "fail"},
        ),
        ({"readinessProbe": {"exec": {"command": ["/ready.sh"]}}}, {"readiness probe": "unknown"}),
        ({"lifecycle": {}}, {"preStop hook": "warning"}),
        ({"lifecycle": {"preStop": {"sleep": {"seconds": 5}}}}, {}),
        ({"lifecycle": {"preStop": {"sleep": {"seconds": 60}}}}, {"preStop hook": "warning"}),
    ],
)
def test_a_pod_is_judged_by_its_spec(container, expected):
    assert unwell(check_pod(pod(**container), POOL.spec, None)) == expected


@pytest.mark.parametrize(
    ("endpoint", "repository", "expected"),
    [
        ("http://minio:9000", "s3://http://minio:9000/models/triton", None),
        ("http://minio:9000/", "s3://minio:9000/models/triton", None),
        ("https://s3.test", "s3://https://s3.test:443/models/triton", None),
        ("http://minio:9000", "s3://minio.ml.svc:9000/models/triton", "warning"),
        ("http://minio:9000", "s3://minio:9000/models/other", "fail"),
        ("http://minio:9000", "/models/triton", "fail"),
    ],
)
def test_the_repository_is_compared_with_the_store(endpoint, repository, expected):
    store = POOL.spec.store.replace(endpoint=endpoint)
    triton = pod(command=["tritonserver", MODE, LENIENT, f"--model-repository={repository}"])

    findings = check_pod(triton, POOL.spec.replace(store=store), None)

    assert unwell(findings).get("model repository") == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "warning"),
        (["--http-thread-count=1"], "warning"),
        (["--http-thread-count=32"], None),
        (["--http-thread-count=$(THREADS)"], "unknown"),
        (["--allow-http=OFF"], "fail"),
        (["--allow-http=0", "--allow-http=1", "--http-thread-count", "64"], None),
    ],
)
def test_language_models_need_http_with_enough_threads(flags, expected):
    pool = BackendPool(POOL.spec, [pod(command=["tritonserver", *flags])], [], 1, "stand-in")
    findings = check_backend("tensorrt-llm", pool)

    assert unwell(findings).get("LLM calls") == expected


@pytest.mark.parametrize(
    ("tag", "ranks", "expected"),
    [
        ("26.07-vllm-python-py3", 1, {}),
        ("25.10-vllm-python-py3", 1, {"vLLM image": "warning"}),
        ("26.07-py3", 1, {"vLLM image": "warning"}),
        ("26.07-vllm-python-py3", 2, {"vLLM GPUs": "fail"}),
    ],
)
def test_vllm_needs_its_image_its_gpus_and_the_sidecar(tag, ranks, expected):
    triton = pod(image=f"tritonserver:{tag}", command=["tritonserver", "--http-thread-count=32"])
    findings = check_backend("vllm", BackendPool(POOL.spec, [triton], [], ranks, None))

    assert unwell(findings) == expected | {"LLM delivery": "fail"}


def examined(reason="Serving", replica="Ready", is_down=False, generation=1, **fleet):
    state = State("ready" if reason == "Serving" else "troubled", reason, "So it is.")
    status = PoolStatus(
        observed_generation=generation,
        conditions=conditions_for(POOL, state, START),
        replicas=[PoolReplica(pod="a", state=replica, target={"image": "t", "gpu": "L4"})],
    )
    pool = POOL.replace(status=status)
    fleet = Fleet(**{"pool": pool, "pods": [pod()], "node_labels": {"n": LABELS}} | fleet)
    return unwell(check_pool(fleet, [stored_base()], Defaults(), is_down))


UNREPORTED = {"reachability": "unknown", "store": "unknown"}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, {}),
        ({"reason": "StoreUnreachable"}, {"status": "fail", "store": "fail"}),
        ({"reason": "CredentialsMissing"}, {"status": "fail", "store": "unknown"}),
        (
            {"reason": "TlsFailed", "replica": "Misconfigured"},
            {"status": "fail", "reachability": "fail", "store": "unknown"},
        ),
        (
            {"reason": "ReplicaUnreachable", "replica": "Unreachable"},
            {"status": "fail", "reachability": "fail", "store": "unknown"},
        ),
        (
            {"reason": "StoreTaken", "replica": "Misconfigured"},
            {"status": "fail", "reachability": "unknown", "store": "fail"},
        ),
        ({"reason": "StoreTaken"}, {"status": "fail", "store": "fail"}),
        (
            {"reason": "PodTaken", "replica": "Taken"},
            {"status": "fail", "reachability": "fail", "store": "unknown"},
        ),
        ({"is_down": True}, UNREPORTED),
        ({"generation": 0}, UNREPORTED | {"status": "fail"}),
        ({"node_labels": {"n": {}}}, {"GPU labels": "fail", "memory budget": "warning"}),
        ({"node_labels": None}, {"memory budget": "unknown"}),
        (
            {"pods": None, "node_labels": None},
            dict.fromkeys(
                ("pods", *FLAGS, "readiness probe", "preStop hook", "memory budget"), "unknown"
            ),
        ),
    ],
)
def test_a_pool_is_judged_by_what_can_be_seen(case, expected):
    assert examined(**case) == expected


def test_an_adapter_whose_source_no_job_may_read_is_a_warning():
    world = World()
    world.serve("v1")
    assert check_sources([world.adapter], "triton") == []

    world.edit_pool(allowedSources=None)
    (finding,) = check_sources([world.adapter], "triton")

    assert (finding.result, check_sources([world.adapter], "other")) == ("warning", [])
    assert "s3://adapters/" in finding.fix


def test_exactly_one_operator_must_run():
    down = {"metadata": {"namespace": "a", "name": "b"}}
    up, down = Installation(down | {"status": {"availableReplicas": 1}}), Installation(down)

    results = [check_running(each).result for each in ([up], [], [down], [up, up], None)]

    assert results == ["pass", "fail", "fail", "fail", "unknown"]


@pytest.mark.parametrize(
    ("scopes", "result"),
    [((["a"], ["b"]), "pass"), ((["a"], ["b", "a"]), "fail"), ((["a"], []), "fail")],
)
def test_two_operators_may_run_where_they_share_no_namespace(scopes, result):
    def running(namespaces):
        (deployment,) = of_kind(render({"watchNamespaces": namespaces}), "Deployment")
        return Installation(deployment | {"status": {"availableReplicas": 2}})

    assert check_running(list(map(running, scopes))).result == result


def test_a_pool_is_judged_by_the_operator_of_its_own_namespace():
    (chart,) = of_kind(render({"watchNamespaces": [POOL.namespace]}), "Deployment")
    (other,) = of_kind(render({"watchNamespaces": ["other"]}), "Deployment")

    def with_pods(deployment, count):
        return Installation(deployment | {"status": {"availableReplicas": count}})

    def results(*deployments):
        ours = operator_for(list(deployments), POOL.namespace)
        return unwell([check_running(list(deployments)), *check_scope(ours, POOL)])

    assert results(with_pods(other, 2), with_pods(chart, 2)) == {}
    assert results(with_pods(other, 2), with_pods(chart, 1)) == {"running": "warning"}
    assert results(with_pods(other, 2), with_pods(chart, 0)) == {"scope": "fail"}
    assert results(with_pods(other, 2)) == {"scope": "fail"}


def test_the_rights_that_are_checked_are_those_that_the_chart_grants():
    roles = of_kind(render({}, "--no-hooks"), "Role", "ClusterRole")
    bound = [each for each in roles if each["metadata"]["name"] in (NAME, f"{NAME}:lease")]
    rules = [rule for each in bound for rule in each["rules"]]

    assert set(RIGHTS) == {
        (group, resource, verb)
        for rule in rules
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }, "after a change to the chart's rules, change plugin/doctor/operator_checks.py too"


@pytest.mark.parametrize(("minutes", "is_stale"), [(1, False), (2, True)])
def test_an_available_operator_whose_lease_nobody_renews_is_not_at_work(minutes, is_stale):
    lease = {"spec": {"renewTime": "2030-01-01T00:00:00.000000Z", "leaseDurationSeconds": 15}}
    deployment = {"metadata": {"namespace": "a", "name": "b"}, "status": {"availableReplicas": 1}}
    now = datetime(2030, 1, 1, 0, minutes, tzinfo=UTC)

    operators = [Installation(deployment, is_abandoned(lease, now))]

    assert bool(why_stale(operators, "default")) is is_stale
    assert check_running(operators).result == ("fail" if is_stale else "pass")
