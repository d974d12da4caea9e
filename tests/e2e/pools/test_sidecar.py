"""A pool from its chart, with the sidecar, the restricted API and mutual TLS."""

import base64
import json
from contextlib import closing
from pathlib import Path

import pytest
import urllib3

from tests.e2e.cluster import INPUTS, eventually, message, reason
from tests.plugin import commands
from tests.sidecar.certificates import Authority
from triton_lora.sandbox.session import holds
from triton_lora.sandbox.traffic import PROTOCOLS, Traffic

CHART = Path(__file__).parents[3] / "charts" / "triton-pool"
NAME = "local"
POOL = f"tritonpool/{NAME}"
# Its gRPC port is for those who have a certificate.
HTTP = PROTOCOLS["HTTP"]
AUTHORITY = Authority()


def secret(name, files):
    data = {key: base64.b64encode(value).decode() for key, value in files.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}


def certify(cluster, authority, also_trusted=b""):
    server, client = authority.issue(f"{NAME}.default.svc"), authority.issue("operator")
    server["ca.crt"] += also_trusted
    cluster.kubectl.apply(secret("server-tls", server), secret("client-tls", client))


def install(cluster, **more):
    values = {
        "replicas": 1,
        "gpus": 0,
        "podLabels": {"app": NAME},
        "readinessProbe": {"periodSeconds": 1},
        "store": {
            "uri": f"s3://models/{NAME}",
            "endpoint": cluster.state.url("s3"),
            "region": "us-east-1",
            "existingSecret": "store",
        },
        "allowedSources": [{"prefix": "s3://adapters/"}],
        "sidecar": {"repositorySize": "1Gi"},
        "tls": {"enabled": True, "existingSecret": "server-tls", "clientSecret": "client-tls"},
    }
    arguments = ("upgrade", "--install", NAME, str(CHART), "--values=-", "--force-conflicts")
    cluster.kubectl(*arguments, text=json.dumps(values | more), program="helm")


@pytest.fixture
def local(cluster, request):
    cluster.warm_up()
    for each in cluster.store.objects("triton/.triton-lora/exports/"):
        cluster.store.copy(each.key, each.key.replace("triton", NAME, 1))
    certify(cluster, AUTHORITY)
    install(cluster, **getattr(request, "param", {}))
    cluster.kubectl.apply(cluster.base(NAME, pool=NAME))
    yield cluster
    cluster.kubectl("delete", "lora", "--all", "--timeout=60s")
    cluster.kubectl("uninstall", NAME, program="helm")
    cluster.kubectl("delete", "secrets", f"{NAME}-sidecar", f"{NAME}-api-key", "--ignore-not-found")


@pytest.mark.slow
def test_an_adapter_lives_on_a_local_repository_behind_a_key_and_tls(local):
    cluster, kubectl = local, local.kubectl
    first, second = cluster.train(), cluster.train()
    spec = {"base": NAME, "rollout": {"rollbackWindow": "1s"}}

    def model_of(adapter):
        return adapter["status"]["history"][0]["builds"][0]["model"]

    def folders():
        return {path.name for path in repository.iterdir()} - {".triton-lora"}

    def recognise(answer):
        return next((each.name for each in (first, second) if each.gave(answer)), None)

    def answering():
        with closing(HTTP(host)) as client:
            return recognise(client.infer("private", INPUTS))

    def secrets():
        found = kubectl.get("secrets", f"{NAME}-sidecar", f"{NAME}-api-key")["items"]
        return [base64.b64decode(v).decode() for each in found for v in each["data"].values()]

    cluster.serve("private", first.uri, **spec)
    (host,) = cluster.hosts(NAME, 1)
    (pod,) = kubectl.get("pods", f"--selector=app={NAME}")["items"]
    repository = cluster.state.data / "pods" / pod["metadata"]["uid"] / "repository"
    assert not list(cluster.store.objects(f"{NAME}/private--"))
    url = f"http://{host}:8000/v2/repository/models/private/unload"
    assert urllib3.request("POST", url, retries=False).status == 403
    before = secrets()
    install(cluster)
    assert secrets() == before
    assert len(before) == 2

    # An update under traffic, with the token rotated just before.
    new_token = "a token that was typed in by hand"
    with Traffic([host], "private", INPUTS, recognise, protocols={"HTTP": HTTP}) as traffic:
        assert traffic.await_only(first.name)
        kubectl.apply(secret(f"{NAME}-sidecar", {"token": f"{new_token}\n".encode()}))
        updated = cluster.serve("private", second.uri, **spec)
        eventually(lambda: folders() == {model_of(updated)})
        assert traffic.await_only(second.name)
    assert traffic.failures == []

    # Going back to a revision whose stored file has been damaged meanwhile.
    upload = updated["status"]["history"][1]["builds"][0]["upload"]
    stored = cluster.store.objects(f"{NAME}/.triton-lora/artifacts/")
    file = next(each for each in stored if f"/{upload}/files/" in each.key)
    cluster.store.write(file.key, bytes(file.size))
    damaged = updated["status"]["history"][1]["builds"][0]["model"]
    updated = cluster.serve("private", first.uri, **spec)
    assert model_of(updated) != damaged
    assert "StoreRepaired" in cluster.events("private")
    eventually(lambda: folders() == {model_of(updated)})
    assert answering() == first.name

    # A Triton that restarts takes up the folder that is there, and the key that is now in force.
    stamp = (repository / model_of(updated)).stat().st_ctime_ns
    new_key = "a-later-key"
    kubectl.apply(secret(f"{NAME}-api-key", {"key": f"{new_key}\n".encode()}))
    cluster.process_of(pod).kill()
    # Kubernetes hands Triton the line break too, and no header can hold one.
    pool = cluster.until(POOL, lambda pool: reason(pool) == "AccessRefused")
    assert holds(pool, "Stalled")
    assert "line break" in message(pool)
    kubectl.apply(secret(f"{NAME}-api-key", {"key": new_key.encode()}))
    cluster.process_of(pod).kill()
    cluster.until(POOL, lambda pool: holds(pool, "Ready"))
    assert answering() == first.name
    assert (repository / model_of(updated)).stat().st_ctime_ns == stamp

    shown = kubectl("get", "lora,tritonpool,events,pods,jobs", "-o", "json")
    shown += kubectl("logs", "deployment/triton-lora-operator")
    shown += kubectl("logs", pod["metadata"]["name"], "--all-containers")
    assert "Pulled private--" in shown
    for value in (*before, new_token, new_key, "PRIVATE KEY"):
        assert value not in shown

    kubectl("delete", POOL)
    cluster.until(f"basemodel/{NAME}", lambda base: reason(base) == "PoolNotFound")
    kubectl("delete", "lora/private", "--timeout=60s")
    assert "Removed" in cluster.events("private")
    stats = urllib3.request("GET", f"http://{host}:8000/v2/models/stats").json()["model_stats"]
    assert [each["name"] for each in stats] == ["triton-lora-ready"]


@pytest.mark.release
@pytest.mark.parametrize("local", [{"sidecar": {"enabled": False}}], indirect=True)
def test_a_pool_that_serves_gets_a_sidecar_and_new_secrets_with_no_build(local):
    cluster, kubectl, version = local, local.kubectl, local.train()

    def serves_on_new_pods():
        kubectl("rollout", "status", f"deployment/{NAME}", "--timeout=120s")
        (pod,) = eventually(lambda: len(found := cluster.ready_replicas(NAME)) == 1 and found)
        assert pod not in pods
        pods.append(pod)
        with closing(HTTP(cluster.hosts(NAME, 1)[0])) as client:
            assert version.gave(client.infer("private", INPUTS))
        cluster.until(POOL, lambda pool: holds(pool, "Ready"))
        doctor = commands.run("--kubeconfig", cluster.state.kubeconfig, "doctor", NAME, "-ojson")
        assert doctor.code == 0, doctor.out
        return {each["check"] for each in doctor.json["checks"] if each["result"] == "pass"}

    pods = []
    cluster.serve("private", version.uri, base=NAME)
    assert {"TLS", "restricted API", "model repository"} <= serves_on_new_pods()
    builds = cluster.builds_started()

    install(cluster)
    assert "sidecar" in serves_on_new_pods()
    assert "Pulled private--" in kubectl("logs", pods[-1], "--container=sidecar")

    # Another key, and a certificate from another authority.
    old_key = base64.b64decode(kubectl.get(f"secret/{NAME}-api-key")["data"]["key"])
    kubectl.apply(secret(f"{NAME}-api-key", {"key": b"a-later-key", "previousKey": old_key}))
    certify(cluster, Authority(), also_trusted=AUTHORITY.pem)
    kubectl("rollout", "restart", f"deployment/{NAME}")
    serves_on_new_pods()
    url = f"http://{cluster.hosts(NAME, 1)[0]}:8000/v2/repository/index"
    keys = (old_key.decode(), "a-later-key")
    assert [urllib3.request("POST", url, headers={"admin-key": e}).status for e in keys] == [
        403,
        200,
    ]
    assert cluster.builds_started() == builds
