"""How Jobs are set up, and what becomes of them in a busy cluster."""

import json
import sys
import time

import pytest

from tests.charts.render import VERSION
from tests.e2e.cluster import eventually, message, reason
from triton_lora.identity.jobs import NAME_VARIABLE
from triton_lora.identity.labels import BASE_LABEL
from triton_lora.sandbox.session import has_settled, holds

HELD = {"podTemplate": {"spec": {"nodeSelector": {"held": "yes"}}}}


@pytest.fixture(autouse=True)
def _exported(sandbox):
    sandbox.warm_up()


@pytest.mark.release
def test_a_base_says_how_its_jobs_run_and_a_cache_volume_saves_downloads(cluster, tmp_path):
    cluster.claim("cache", tmp_path)
    container = {"name": "job", "env": [{"name": "TEAM", "value": "ml"}]}
    build = {
        "serviceAccountName": "builder",
        "resources": {"requests": {"cpu": 2}, "limits": {"memory": "3Gi"}},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "podTemplate": {
            "metadata": {"labels": {"team": "ml"}},
            "spec": {"containers": [container]},
        },
        "cacheVolume": {"claimName": "cache"},
        "queueName": "gpus",
    }
    cluster.kubectl("create", "serviceaccount", "builder")
    cluster.kubectl.apply(cluster.base("tuned", build=build))

    def build_log():
        version = cluster.train()
        adapter = cluster.serve("tuned", version.uri, base="tuned")
        assert cluster.answers_as("tuned", version)
        return cluster.log_of(adapter["status"]["history"][0]["builds"][0])

    assert "on the cache volume" not in build_log()
    (job,) = cluster.kubectl.get("jobs", "--selector=kueue.x-k8s.io/queue-name=gpus")["items"]
    template = job["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert template["metadata"]["labels"]["team"] == "ml"
    assert template["spec"]["serviceAccountName"] == "builder"
    assert template["spec"]["tolerations"] == build["tolerations"]
    assert container["resources"] == {"requests": {"cpu": "2"}, "limits": {"memory": "3Gi"}}
    assert "kueue.x-k8s.io/queue-name" not in template["metadata"]["labels"]
    assert {"name": "TEAM", "value": "ml"} in container["env"]

    assert "on the cache volume" in build_log()
    (data,) = tmp_path.rglob("base.data")
    data.write_bytes(bytes(data.stat().st_size))
    assert "on the cache volume" not in build_log()


@pytest.mark.release
def test_a_build_outlasts_preemption_and_eviction(cluster):
    version = cluster.train()
    cluster.kubectl.apply(cluster.base("busy", build={"queueName": "gpus"}))
    cluster.kubectl.apply(cluster.adapter("patient", version.uri, base="busy"))
    pod = cluster.next_pod("build")
    job = f"job/{pod['metadata']['labels']['job-name']}"

    def suspend(value):
        """What Kueue does."""
        cluster.kubectl("patch", job, "-p", json.dumps({"spec": {"suspend": value}}))

    with cluster.frozen(pod):
        suspend(True)
        queued = cluster.until("lora/patient", lambda each: reason(each) == "Queued")
        assert "from the queue gpus" in message(queued)
        cluster.kubectl("delete", f"pod/{pod['metadata']['name']}", "--force", "--ignore-not-found")
    suspend(False)

    pod = cluster.next_pod("build")
    name = pod["metadata"]["name"]
    with cluster.frozen(pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        eviction["deleteOptions"] = {"gracePeriodSeconds": 1}
        path = f"/api/v1/namespaces/default/pods/{name}/eviction"
        cluster.kubectl("create", "--raw", path, "-f", "-", text=json.dumps(eviction))
        cluster.kubectl("wait", f"pod/{name}", "--for=delete", "--timeout=60s")

    assert holds(cluster.until("lora/patient", has_settled), "Ready")
    assert cluster.answers_as("patient", version)
    assert "failed" not in cluster.kubectl.get(job)["status"]


@pytest.mark.release
def test_a_build_whose_artifact_is_seen_before_it_exits_runs_to_its_end(cluster, tmp_path):
    gate = tmp_path / "gate"
    script = f"""
        "$0" -m triton_lora job --result-file "$1" || exit
        case ${NAME_VARIABLE} in *-build-*) until [ -e "$2" ]; do sleep 0.1; done; esac
    """
    command = ["sh", "-c", script, sys.executable, "/dev/termination-log", str(gate)]
    build = {"podTemplate": {"spec": {"containers": [{"name": "job", "command": command}]}}}
    cluster.kubectl.apply(cluster.base("lingering", build=build))
    cluster.kubectl.apply(cluster.adapter("lingering", cluster.train().uri, base="lingering"))
    job = f"job/{cluster.next_pod('build')['metadata']['labels']['job-name']}"

    def is_ready_after_a_reconcile():
        cluster.kubectl("label", "--overwrite", "lora/lingering", f"woken={time.time_ns()}")
        return holds(cluster.kubectl.get("lora/lingering"), "Ready")

    eventually(is_ready_after_a_reconcile)
    gate.touch()
    cluster.kubectl("wait", job, "--for=condition=Complete", "--timeout=60s")
    assert "JobCancelled" not in cluster.events("lingering")


@pytest.mark.release
def test_jobs_with_a_sidecar_that_never_exits_give_up_their_slots(cluster, tmp_path):
    cluster.claim("meshed", tmp_path)
    proxy = {"name": "proxy", "image": "proxy", "command": ["sh", "-c", "exec tail -f /dev/null"]}
    build = {
        "maxParallel": 1,
        "cacheVolume": {"claimName": "meshed"},
        "podTemplate": {"spec": {"containers": [proxy]}},
    }
    cluster.kubectl.apply(cluster.base("meshed", build=build))
    version = cluster.train()
    cluster.serve("meshed", version.uri, base="meshed")
    assert cluster.answers_as("meshed", version)
    assert cluster.kubectl.get("basemodel/meshed")["status"]["snapshots"][0]["parameters"] > 0
    eventually(lambda: not cluster.kubectl.get("jobs", f"--selector={BASE_LABEL}=meshed")["items"])


@pytest.mark.parametrize(
    ("build", "expected", "words"),
    [
        ({"resources": {"limits": {"memory": "20Mi"}}}, "OutOfMemory", "build.resources"),
        ({"serviceAccountName": "absent"}, "Queued", "has no pod"),
        ({"tolerations": [{"operator": "Odd"}]}, "JobRejected", "tolerations"),
        (
            # The sandbox has no images, and says of an unknown program what a kubelet says of one.
            {"podTemplate": {"spec": {"containers": [{"name": "job", "command": ["absent"]}]}}},
            "ImagePullFailed",
            f"triton-lora-builder:{VERSION} cannot be pulled",
        ),
    ],
)
@pytest.mark.release
def test_a_pod_that_cannot_run_says_so_until_the_base_is_corrected(cluster, build, expected, words):
    cluster.kubectl.apply(cluster.base("mended"))
    cluster.until("basemodel/mended", has_settled)
    cluster.kubectl.apply(cluster.base("mended", build=build))
    cluster.kubectl.apply(cluster.adapter("mended", cluster.train().uri, base="mended"))
    assert words in message(cluster.until("lora/mended", lambda each: reason(each) == expected))

    cluster.kubectl.apply(cluster.base("mended"))
    assert holds(cluster.until("lora/mended", has_settled), "Ready")


@pytest.mark.release
def test_a_wave_keeps_its_limit_across_a_restart_and_halts_after_failures(cluster):
    names, limits = [f"wave-{number}" for number in range(5)], {"maxParallel": 2, "maxFailures": 1}
    cluster.kubectl.apply(cluster.base("wave", build=limits))
    cluster.kubectl.apply(*(cluster.adapter(n, cluster.train().uri, base="wave") for n in names))
    for name in names:
        cluster.until(f"lora/{name}", lambda each: holds(each, "Ready"))

    def adapters():
        return cluster.kubectl.get(*(f"lora/{name}" for name in names))["items"]

    def waiting_for_a_slot():
        return sum("build.maxParallel" in message(each) for each in adapters())

    # No node has this label, so the Jobs stay.
    started, change = len(cluster.jobs_created()), {"engine": {"maxBatchSize": 16}}
    cluster.kubectl.apply(cluster.base("wave", build=limits | HELD, **change))
    eventually(lambda: waiting_for_a_slot() == 3)
    cluster.restart_operator()
    assert waiting_for_a_slot() == 3
    assert len(cluster.jobs_created()) == started + 2

    # This builder lacks TensorRT, which every build then finds out.
    broken = {"name": "job", "env": [{"name": "PYTHONPATH", "value": str(cluster.folder)}]}
    (cluster.folder / "tensorrt_rtx_libs.py").write_text("raise ImportError('not here')")
    faulty = limits | {"podTemplate": {"spec": {"containers": [broken]}}}
    builds = cluster.builds_started()
    cluster.kubectl.apply(cluster.base("wave", build=faulty, engine={"backend": "tensorrt"}))
    eventually(lambda: all(holds(each, "Stalled") for each in adapters()))
    reasons = [reason(each) for each in adapters()]
    assert set(reasons) == {"TensorRtMissing", "WaveHalted"}
    assert cluster.builds_started() - builds == reasons.count("TensorRtMissing") <= 2
    assert all(holds(each, "Available") for each in adapters())

    cluster.kubectl.apply(cluster.base("wave", build=limits, **change))
    eventually(lambda: not any(holds(each, "Stalled") for each in adapters()))
    eventually(lambda: all(holds(each, "Ready") for each in adapters()))
    assert {e["status"]["history"][0]["recipe"]["engine"]["maxBatchSize"] for e in adapters()} == {
        16
    }
