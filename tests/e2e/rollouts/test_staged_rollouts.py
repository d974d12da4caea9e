import onnx
import pytest

from tests.e2e.cluster import INPUTS, eventually, message, reason
from triton_lora.sandbox.session import holds

CANARY, PAUSE = {"replicas": 1}, {"pause": {}}
ANALYSIS = {"analysis": {"duration": "2s", "minRequests": 20, "maxLatencyRatio": 1000}}


def command(cluster, name, verb, value):
    cluster.kubectl("annotate", "--overwrite", f"lora/{name}", f"triton-lora.dev/{verb}={value}")
    return cluster.until(f"lora/{name}", lambda e: e["status"]["acknowledged"].get(verb) == value)


def reaches(cluster, name, phase):
    found = cluster.until(f"lora/{name}", lambda e: reason(e) == phase or holds(e, "Stalled"))
    assert reason(found) == phase, message(found)
    return found


def test_an_abort_a_retry_and_a_promotion_fail_no_request(cluster):
    v1, v2, rollout = cluster.shared(), cluster.shared(1), {"steps": [CANARY, PAUSE, ANALYSIS]}
    spec = {"base": "staged", "rollout": rollout}
    cluster.kubectl.apply(cluster.base("staged"))
    cluster.serve("staged", v1.uri, **spec)
    pods = cluster.ready_replicas()

    with cluster.traffic("staged", v1, v2) as traffic:
        cluster.kubectl.apply(cluster.adapter("staged", v2.uri, **spec))
        status = reaches(cluster, "staged", "Paused")["status"]
        revision, (canary,) = status["target"], status["progress"]["canaries"]
        (other,) = (host for pod, host in pods.items() if pod != canary["pod"])
        assert cluster.answers_as("staged", v2, [pods[canary["pod"]]])
        assert cluster.answers_as("staged", v1, [other])

        aborted = command(cluster, "staged", "abort", revision)
        assert reason(aborted, "Stalled") == "Aborted"
        assert traffic.await_only(v1.name)

        # What a GitOps sync or an autoscaler does must not bring it back.
        cluster.kubectl("annotate", "lora/staged", "triton-lora.dev/abort-")
        assert reason(cluster.settle("staged", v2.uri, **spec, replicas=2)) == "Aborted"
        # Nor must an edit of the base, though that gives it another id.
        cluster.kubectl.apply(cluster.base("staged", serving={"instances": 2}))
        held = cluster.until("lora/staged", lambda e: e["status"].get("target") != revision)
        assert reason(held, "Stalled") == "Aborted"
        cluster.kubectl.apply(cluster.base("staged"))
        cluster.until("lora/staged", lambda e: e["status"].get("target") == revision)

        jobs = cluster.jobs_created()
        command(cluster, "staged", "retry", revision)
        reaches(cluster, "staged", "Paused")
        cluster.restart_operator()
        command(cluster, "staged", "promote", "0123456789ab")
        eventually(lambda: "CommandIgnored" in cluster.events("staged"))
        assert reason(command(cluster, "staged", "promote", revision)) == "Analyzing"
        done = reaches(cluster, "staged", "Serving")
        assert traffic.await_only(v2.name)

        cluster.serve("staged", v1.uri, **spec, replicas=2)
        assert traffic.await_only(v1.name)

    assert traffic.failures == []
    assert cluster.jobs_created() == jobs
    outcomes = [each["outcome"] for each in done["status"]["rollouts"]]
    assert outcomes == ["Succeeded", "Aborted", "Succeeded"]


@pytest.mark.release
def test_an_abort_needs_no_store_though_the_operator_has_restarted(cluster):
    v1, v2, rollout = cluster.shared(), cluster.shared(1), {"steps": [CANARY, PAUSE]}
    cluster.serve("cut-off", v1.uri)

    with cluster.traffic("cut-off", v1, v2) as traffic:
        cluster.kubectl.apply(cluster.adapter("cut-off", v2.uri, rollout=rollout))
        revision = reaches(cluster, "cut-off", "Paused")["status"]["target"]
        with cluster.store_down():
            cluster.restart_operator()
            assert reason(command(cluster, "cut-off", "abort", revision)) == "Aborted"
            eventually(lambda: cluster.answers_as("cut-off", v1))
            cluster.until("lora/cut-off", lambda e: e["status"]["pods"] == "2/2")

    assert traffic.failures == []


def failing_on_our_requests(cluster):
    """Returns an adapter whose artifact fails on the first text of INPUTS, and on no probe."""
    version = cluster.train()
    adapter = cluster.serve("donor", version.uri, replicas=1)
    file = cluster.artifact_of(adapter)[1]["files"]["model.onnx"]
    model = onnx.load_from_string(cluster.store.read(f"triton/{file['key']}"))
    (last,) = (node for node in model.graph.node if "logits" in node.output)
    last.output[:] = ["trap_logits"]
    trap = onnx.parser.parse_graph(f"""
        trap () => () <
            int64[1] trap_axis = {{1}},
            int64 trap_key = {{{(INPUTS["input_ids"][0] ** 2).sum()}}},
            float[1] trap_table = {{0}}
        > {{
            trap_squares = Mul(input_ids, input_ids)
            trap_sums = ReduceSum(trap_squares, trap_axis)
            trap_found = Equal(trap_sums, trap_key)
            trap_index = Cast<to = {onnx.TensorProto.INT64}>(trap_found)
            trap_zero = Gather(trap_table, trap_index)
            logits = Add(trap_logits, trap_zero)
        }}
    """)
    model.graph.node.extend(trap.node)
    model.graph.initializer.extend(trap.initializer)
    cluster.spoil(adapter, {"model.onnx": model.SerializeToString()})
    return version


def test_a_revision_that_passes_its_probes_but_fails_real_requests_stays_on_the_canary(cluster):
    version, faulty = cluster.shared(), failing_on_our_requests(cluster)
    cluster.serve("guarded", version.uri)
    pods = cluster.ready_replicas()

    with cluster.traffic("guarded", version) as traffic:
        failed = cluster.settle("guarded", faulty.uri, rollout={"steps": [CANARY, ANALYSIS]})
        assert reason(failed, "Stalled") == "AnalysisFailed", message(failed)
        assert traffic.await_only(version.name)

    (canary,) = failed["status"]["progress"]["canaries"]
    host = pods.pop(canary["pod"])
    assert traffic.failures
    assert all(f"to {host}:" in failure for failure in traffic.failures)
    measured = failed["status"]["progress"]["measurement"]
    assert (measured["new"]["succeeded"], measured["old"]["failed"]) == (0, 0)
    assert 20 <= measured["new"]["failed"] <= len(traffic.failures)
    assert len(cluster.loaded(*pods.values(), "guarded")) == 2
    assert failed["spec"]["source"]["uri"] == faulty.uri
    assert cluster.answers_as("guarded", version)


@pytest.mark.slow
def test_no_traffic_is_inconclusive_until_the_deadline_puts_the_canary_back(cluster):
    v1, v2 = cluster.shared(), cluster.shared(1)
    cluster.serve("idle", v1.uri)
    cluster.kubectl.apply(cluster.adapter("idle", v2.uri, rollout={"steps": [ANALYSIS]}))
    reaches(cluster, "idle", "Inconclusive")
    late = cluster.settle("idle", v2.uri, rollout={"steps": [ANALYSIS], "deadline": "1s"})
    assert reason(late, "Stalled") == "RolloutDeadlineExceeded"
    eventually(lambda: cluster.answers_as("idle", v1))


@pytest.mark.slow
def test_a_revision_that_would_break_clients_waits_for_consent(cluster):
    version = cluster.shared()
    cluster.serve("shaped", version.uri)
    cluster.kubectl.apply(cluster.base("smaller", engine={"maxBatchSize": 4}))
    held = cluster.settle("shaped", version.uri, base="smaller")
    assert reason(held, "Stalled") == "InterfaceChanged"
    (build,) = held["status"]["history"][0]["builds"]
    assert "input input_ids INT64 [-1]" in build["tensors"]
    assert all(len(cluster.loaded(host, "shaped")) == 2 for host in cluster.hosts())
    cluster.serve("shaped", version.uri, base="smaller", rollout={"allowInterfaceChange": True})
