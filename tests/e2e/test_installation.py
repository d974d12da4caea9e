"""The operator's own life: takeovers, an upgrade to Roles alone, an uninstall and a reinstall."""

import json

import psutil
import pytest

from tests.charts.render import NAME
from tests.e2e.cluster import eventually
from tests.e2e.operator_release import Operator, ask, name_of, value, work_done
from tests.plugin import commands
from triton_lora.identity import layout

pytestmark = pytest.mark.slow

LEASE_SECONDS = 9


@pytest.fixture
def operator(cluster):
    operator = Operator(cluster)
    yield operator
    operator.install()
    operator.settled(1)


def test_the_standby_takes_over_and_nothing_is_loaded_or_built_again(cluster, operator):
    version = cluster.shared()
    cluster.serve("steady", version.uri)
    before = work_done(cluster)
    with cluster.traffic("steady", version) as traffic:
        (store,) = cluster.kubectl.get("pods", "--selector=app=minio")["items"]
        with cluster.frozen(store):
            operator.install(replicas=2, leaseSeconds=LEASE_SECONDS)
            leader, standby = operator.settled(2)
            assert operator.lease()["holderIdentity"].startswith(name_of(leader))
            assert (value(standby, "leader"), value(standby, "passes_total")) == (0, 0)
            assert ask(leader, "/healthz", cluster.state.host).status is None

            # A clean stop hands the Lease over, even while a thread hangs in a call to the store.
            process = cluster.process_of(leader)
            port = cluster.state.ports["s3"]
            eventually(lambda: port in [e.raddr.port for e in process.net_connections() if e.raddr])
            with operator.holders() as holders:
                cluster.kubectl("delete", "pod", name_of(leader), "--wait=false")
                assert next(holders) == ""
        leader, standby = operator.settled(2)

        # A kill leaves the Lease as it is.
        cluster.process_of(leader).suspend()
        with operator.holders() as holders:
            cluster.kubectl("delete", "pod", name_of(leader), "--force", "--grace-period=0")
            assert next(holders) != ""
        leader, standby = operator.settled(2)

        # Cut off, the leader ends itself. The standby waits, and counts as alive.
        leading, waiting = map(cluster.process_of, (leader, standby))
        (server,) = [e for e in leading.parent().children() if e.name() == "kube-apiserver"]
        server.suspend()
        try:
            psutil.wait_procs([leading], timeout=LEASE_SECONDS)
            assert not leading.is_running()
            assert ask(standby, "/healthz").status == 200
        finally:
            server.resume()
        assert waiting.is_running()
        leader, _ = operator.settled(2)
        eventually(lambda: value(leader, "condition", name="steady", type="Ready") == 1)
    assert traffic.failures == []
    assert work_done(cluster) == before


def test_roles_alone_suffice_and_an_uninstall_leaves_all_serving(cluster, operator):
    kubectl, first, second = cluster.kubectl, cluster.shared(), cluster.train()
    cluster.serve("kept", first.uri)
    for namespace in ("listed", "unlisted", "revoked"):
        kubectl("create", "namespace", namespace)
    served = ["default", "listed", "revoked"]
    with cluster.frozen(operator.pods()[0]):
        operator.install(watchNamespaces=served, rbac={"clusterScoped": False})
        kubectl("delete", "-n", "revoked", f"rolebinding/{NAME}")
    (pod,) = operator.settled(1)
    assert [value(pod, "namespace_served", namespace=each) for each in served] == [1, 1, 0]
    assert NAME not in kubectl("get", "clusterroles,clusterrolebindings", "--output=name")

    for namespace in ("listed", "unlisted"):
        stray = cluster.adapter("stray", first.uri)
        kubectl("apply", "-n", namespace, "-f-", text=json.dumps(stray))
    cluster.serve("kept", second.uri)
    cluster.serve("twin", second.uri)
    assert kubectl.get("-n", "listed", "lora/stray")["metadata"]["finalizers"]
    assert "finalizers" not in kubectl.get("-n", "unlisted", "lora/stray")["metadata"]
    log = operator.log(pod)
    assert not [each for each in log if "forbidden" in each["message"].lower()]
    assert ("kept", "Switched") in [(each.get("name"), each.get("reason")) for each in log]
    checks = commands.run("--kubeconfig", cluster.state.kubeconfig, "doctor", "-ojson").json
    found = {each["check"]: each for each in checks["checks"]}
    assert [found[each]["result"] for each in ("running", "scope")] == ["pass", "warning"]
    assert found["RBAC"]["message"].endswith("create events in revoked.")

    assert value(pod, "rollouts_total", outcome="succeeded") == 2
    assert [value(pod, "artifacts_total", source=each) for each in ("job", "store")] == [1, 1]
    assert value(pod, "jobs_created_total", step="build") == 1
    assert eventually(lambda: value(pod, "jobs_ended_total", step="build", result="succeeded")) == 1
    assert value(pod, "replica_steps_total", step="flip", result="succeeded") >= 4
    assert value(pod, "adapter_replicas", name="twin", state="Serving") == 2
    kubectl("delete", "lora/twin")
    eventually(lambda: b'"twin"' not in ask(pod, "/metrics").data)

    before = work_done(cluster)
    with cluster.traffic("kept", second) as traffic:
        operator.helm("uninstall", NAME)
        assert (operator.pods(), operator.lease()["holderIdentity"]) == ([], "")
        assert "finalizers" not in kubectl.get("lora/kept")["metadata"]
        kubectl("delete", "namespace", "listed", "unlisted", "revoked", "--wait=false")
        # Without kube-system it signed the store under another name, which would block clean-up.
        signer = kubectl.get("namespace/default")["metadata"]["uid"]
        cluster.store.delete(f"triton/{layout.owner_key(signer, 'default')}")

        operator.install()
        (pod,) = operator.settled(1)
        eventually(lambda: value(pod, "condition", name="kept", type="Ready") == 1)
        assert kubectl.get("lora/kept")["metadata"]["finalizers"]
        kubectl("wait", "namespace/listed", "--for=delete", "--timeout=90s")
    assert traffic.failures == []
    assert work_done(cluster) == before
