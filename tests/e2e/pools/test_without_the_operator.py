"""Real Tritons fill themselves while no operator runs, and lost status comes from the store."""

import json
from contextlib import ExitStack

import pytest

from tests.e2e.cluster import eventually, reason
from triton_lora.sandbox.session import has_settled, holds

pytestmark = pytest.mark.slow

CANARY = {"steps": [{"replicas": 1}, {"pause": {}}]}


def kill_every_triton(cluster):
    pods = [cluster.kubectl.get(f"pod/{name}") for name in cluster.ready_replicas()]
    for pod in pods:
        cluster.process_of(pod).kill()
    for pod in pods:
        before = pod["status"]["containerStatuses"][0]["restartCount"]
        cluster.until(
            f"pod/{pod['metadata']['name']}",
            lambda each, n=before: (
                (status := each["status"]["containerStatuses"][0])["ready"]
                and status["restartCount"] > n
            ),
        )


def pause_a_canary(cluster, name, version, **spec):
    cluster.kubectl.apply(cluster.adapter(name, version.uri, rollout=CANARY, **spec))
    return cluster.until(f"lora/{name}", lambda each: reason(each) == "Paused")


def abort(cluster, name, adapter):
    cluster.kubectl(
        "annotate", f"lora/{name}", f"triton-lora.dev/abort={adapter['status']['target']}"
    )
    cluster.until(f"lora/{name}", lambda each: reason(each) == "Aborted")


def test_restarted_and_new_pods_serve_what_served_and_the_operator_loads_nothing_again(cluster):
    old, new = cluster.shared(), cluster.shared(1)
    for name in ("stopped", "deleted"):
        cluster.serve(name, old.uri)
    cluster.serve("runtime", new.uri, mode="Runtime")
    abort(cluster, "stopped", pause_a_canary(cluster, "stopped", new))

    def check():
        assert cluster.answers_as("stopped", old)
        assert cluster.answers_as("runtime", new)
        assert not any(cluster.loaded(host, "deleted") for host in cluster.hosts())

    with ExitStack() as operator_away:
        with cluster.store_down(until_ready=False):
            cluster.kubectl("delete", "lora/deleted")
            operator_away.enter_context(cluster.no_operator())
            kill_every_triton(cluster)
            check()
        # The store is back, and its record still has the deleted adapter.
        cluster.kubectl("delete", "pod", "--selector=app=triton")
        check()
        loads = cluster.triton_logs().count('"loading: ')
    cluster.until("configmap/triton-lora-records", lambda each: not each.get("binaryData"))
    pods = cluster.ready_replicas().keys()
    for name in ("stopped", "runtime"):
        cluster.until(
            f"lora/{name}",
            lambda each: {e["pod"] for e in each["status"]["replicas"] if e["routed"]} == pods,
        )
    assert cluster.triton_logs().count('"loading: ') == loads > 0


def test_a_replaced_adapter_keeps_its_pin_and_its_abort(cluster):
    old, new = cluster.train(), cluster.shared(1)
    policy = {"deletionPolicy": "Orphan"}
    cluster.serve("kept", old.uri, **policy)
    abort(cluster, "kept", pause_a_canary(cluster, "kept", new, **policy))
    eventually(lambda: cluster.answers_as("kept", old))
    # Other bytes at the address that served.
    cluster.upload(new.folder, old.name)
    jobs = cluster.jobs_created()

    def replace(version, **spec):
        manifest = json.dumps(cluster.adapter("kept", version.uri, **policy | spec))
        cluster.kubectl("replace", "--force", "-f-", text=manifest)
        return cluster.until("lora/kept", has_settled)

    with cluster.traffic("kept", old) as traffic:
        assert reason(replace(new, rollout=CANARY)) == "Aborted"
        assert holds(replace(old), "Ready")
    assert traffic.failures == []
    assert cluster.jobs_created() == jobs
    assert "Recovered" in cluster.events("kept")
    cluster.kubectl("patch", "lora/kept", "--type=merge", '-p={"spec":{"deletionPolicy":"Delete"}}')
