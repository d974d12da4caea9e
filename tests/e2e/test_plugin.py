"""The plugin on the sandbox. One test covers many commands, so that they share its rollouts."""

import json
import os
import pty
import subprocess
import sys
import tomllib
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import yaml

from tests.e2e.cluster import eventually, reason
from tests.plugin import commands
from triton_lora.errors import Outage
from triton_lora.sandbox import workloads

PAUSED = {"steps": [{"replicas": 1}, {"pause": {}}]}


@pytest.fixture
def run(cluster):
    return partial(commands.run, "--kubeconfig", cluster.state.kubeconfig)


@pytest.fixture
def kubectl(cluster, tmp_path):
    """(command, environment) for the real kubectl, with this checkout's scripts on its PATH."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name, entry in project["scripts"].items():
        module, function = entry.split(":")
        (tmp_path / name).write_text(
            f"#!{sys.executable}\nimport {module}\n{module}.{function}()\n"
        )
        (tmp_path / name).chmod(0o755)
    environment = os.environ | cluster.state.environment() | {"PATH": str(tmp_path)}
    return cluster.state.toolchain.bin / "kubectl", environment | {
        "TERM": "xterm",
        "COLUMNS": "160",
    }


def on_a_terminal(kubectl, *words):
    ours, theirs = pty.openpty()
    with subprocess.Popen([kubectl[0], *words], env=kubectl[1], stdout=theirs) as process:
        os.close(theirs)
        drawn = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(65536):
                drawn += piece
    return process.returncode, drawn.decode()


def completions(kubectl, *words):
    command = [kubectl[0], "__complete", "triton-lora", *words]
    lines = subprocess.run(command, env=kubectl[1], capture_output=True, text=True).stdout
    return [line.partition("\t")[0] for line in lines.splitlines()]


def test_a_rollout_from_plan_to_undo(cluster, run, kubectl):
    def plan(*objects):
        return run("plan", "-f", "-", "-o", "json", stdin=json.dumps(objects))

    def outcome():
        done = run("status", "lora/steered", "--watch", "--timeout=4m")
        return done.code, done.out.splitlines()[-1].split()[2]

    def until_paused():
        return cluster.until("lora/steered", lambda each: reason(each) == "Paused")["status"]

    one = cluster.train()
    first = cluster.adapter("steered", one.uri, rollout=PAUSED)
    second = cluster.adapter("steered", one.uri, rollout=PAUSED, scale=0.5)
    assert plan(first).json["totals"] == {"builds": 0, "cacheHits": 0, "unknownBuilds": 1}

    cluster.kubectl.apply(first)
    followed = run("logs", "steered", "-f")
    assert followed.out.count("Building for onnxruntime") == 1, followed.err
    code, drawn = on_a_terminal(kubectl, "triton-lora", "status", "steered", "-w", "--timeout=4m")
    assert (code, "\x1b[" in drawn, "RolledOut" in drawn) == (0, True, True), drawn

    (predicted,) = plan(second).json["objects"]
    cluster.kubectl.apply(second)
    status = until_paused()
    old, new = status["serving"], status["target"]
    assert (predicted["revision"], predicted["builds"][0]["need"]) == (new, "build")
    summary = run("status", "steered", "-o", "json")
    assert (summary.code, summary.json["state"]) == (3, "Paused")
    assert sorted(each["revision"] for each in summary.json["replicas"]) == sorted([old, new])
    assert run("status", "steered", "--timeout=1s").code == 3
    assert completions(kubectl, "prom") == ["promote", ":4"]
    assert completions(kubectl, "-n", "default", "abort", "lora/st") == ["lora/steered", ":4"]
    assert completions(kubectl, "abort", "steered", "--revision", "") == [new, ":4"]

    assert f"its revision is {new}" in run("abort", "steered", "--revision", old).err
    assert run("abort", "steered", "--revision", new).code == 0
    assert outcome() == (1, "Stalled")
    assert run("retry", "steered").code == 0
    until_paused()

    # Only the store remembers the build of a revision that never took over.
    assert run("undo", "steered").code == 0
    assert outcome() == (0, "RolledOut")
    assert plan(second).json["objects"][0]["builds"][0]["need"] == "store"
    cluster.kubectl.apply(second)
    until_paused()
    assert run("suspend", "steered").code == 0
    assert "suspended" in run("promote", "steered").err
    assert run("resume", "steered").code == 0
    assert run("promote", "steered").code == 0
    assert outcome() == (0, "RolledOut")
    assert not any(map(one.gave, cluster.answers("steered")))

    (revert,) = plan(first).json["objects"]
    assert (revert["revision"], revert["builds"][0]["need"]) == (old, "history")
    cluster.kubectl("annotate", "lora/steered", "argocd.argoproj.io/tracking-id=shop:a/b:c/d")
    assert yaml.safe_load(run("undo", "steered", "--dry-run").out)["spec"] == first["spec"]
    jobs, undone = cluster.jobs_created(), run("undo", "steered")
    assert "Argo CD (Application shop) owns" in undone.err
    assert outcome() == (0, "RolledOut")
    assert cluster.answers_as("steered", one)
    assert cluster.jobs_created() == jobs
    entries = run("history", "steered", "-o", "json").json["items"]
    assert [(each["revision"], each["outcome"]) for each in entries] == [
        *((old, "Succeeded"), (new, "Succeeded"), (new, "Superseded"), (new, "Aborted")),
        (old, "Succeeded"),
    ]

    # The next sync applies the manifest that Git still has.
    assert "waits to be promoted" in plan(second).json["objects"][0]["notes"][0]
    cluster.kubectl.apply(second)
    assert until_paused()["serving"] == old
    latest, *earlier = run("history", "steered", "-o", "json").json["items"]
    assert (latest["rollback"], [each["undone"] for each in earlier[:2]]) == (False, [False, True])

    cluster.kubectl("delete", "jobs", "--selector=triton-lora.dev/step=build")
    eventually(lambda: "==> s3://models/" in run("logs", "steered").err)
    assert "Building for onnxruntime" in run("logs", "steered", "--revision", new).out


def test_a_refused_source_leaves_a_log_and_can_be_retried(cluster, run):
    manifest = json.dumps(cluster.adapter("refused", "s3://adapters/nothing-here"))
    assert "SourceNotFound" in run("plan", "-f-", "-omarkdown", stdin=manifest).out
    cluster.settle("refused", "s3://adapters/nothing-here")

    assert "triton-lora logs refused" in run("status", "refused").out
    assert "nothing-here" in run("logs", "refused").out
    cluster.kubectl("delete", "jobs", "--selector=triton-lora.dev/step=inspect")
    stored = run("logs", "refused")
    assert "==> s3://models/" in stored.err
    assert "nothing-here" in stored.out
    assert run("retry", "refused").code == 0
    assert run("status", "-w", "--timeout=4m").code == 1


def test_plan_refuses_what_the_api_server_refuses(cluster, run):
    uri = cluster.base_uri
    for manifest in (
        cluster.adapter("fine", uri, scale=1, rollout={"steps": [{"replicas": "5%"}]}, alpha=None),
        cluster.adapter("a--b", uri),
        cluster.adapter("a", uri, scael=1),
        cluster.adapter("a", uri, replicas="2"),
        cluster.adapter("a", uri, source={"uri": uri, "interval": "5s"}),
        cluster.adapter("a", uri, rollout={"steps": [{"replicas": 1, "pause": {}}]}),
        cluster.base("fine", build={"podTemplate": {"spec": {"priority": 1}}}),
        cluster.base("b", engine={"optBatchSize": 9}),
        cluster.base("b", serving={"dynamicBatching": {"preferredBatchSizes": [16]}}),
    ):
        text, is_accepted = json.dumps(manifest), False
        with suppress(Outage):
            is_accepted = bool(cluster.kubectl("apply", "--dry-run=server", "-f-", text=text))
        assert is_accepted == (manifest["metadata"]["name"] == "fine")
        assert run("plan", "-f", "-", stdin=text).code == (0 if is_accepted else 1), text


@pytest.mark.parametrize(
    ("name", "store", "problem"),
    [
        ("triton", "s3://models/second", "PodTaken"),
        ("second", "s3://models/triton/x", "StoreTaken"),
    ],
)
def test_plan_sees_that_a_new_pool_would_clash(cluster, run, name, store, problem):
    pool = workloads.pool(cluster.state, name, store) | {"metadata": {"name": "second"}}

    planned = run("plan", "-f-", "-ojson", stdin=json.dumps(pool))

    assert (planned.code, [each["reason"] for each in planned.json["problems"]]) == (1, [problem])


def results(done):
    return {each["check"]: each["result"] for each in done.json["checks"]}


def test_doctor_finds_a_missing_right(cluster, run):
    healthy = run("doctor", "triton", "-o", "json")
    assert healthy.code == 0, healthy.out
    assert {check for check, each in results(healthy).items() if each != "pass"} <= {"preStop hook"}

    role = "clusterrole/triton-lora-operator"
    rules = cluster.kubectl.get(role)["rules"]
    fewer = [each for each in rules if each["resources"] != ["events"]]
    cluster.kubectl("patch", role, "--type=merge", "-p", json.dumps({"rules": fewer}))
    try:
        eventually(lambda: "may not create events" in run("doctor").out)
        assert run("doctor").code == 1
    finally:
        cluster.kubectl("patch", role, "--type=merge", "-p", json.dumps({"rules": rules}))


def test_a_user_who_may_only_read_the_resources(cluster, tmp_path):
    kinds = "--resource=loraadapters,basemodels,tritonpools"
    cluster.kubectl("create", "serviceaccount", "reader")
    cluster.kubectl("create", "role", "reader", "--verb=get,list", kinds)
    cluster.kubectl(
        "create", "rolebinding", "reader", "--role=reader", "--serviceaccount=default:reader"
    )
    config = json.loads(cluster.kubectl("config", "view", "--flatten", "-o", "json"))
    config["users"][0]["user"] = {"token": cluster.kubectl("create", "token", "reader").strip()}
    (tmp_path / "config").write_text(json.dumps(config))
    run = partial(commands.run, "--kubeconfig", tmp_path / "config")
    eventually(lambda: run("status").code == 0)

    seen = results(run("doctor", "-o", "json"))
    assert {seen[each] for each in ("running", "RBAC", "readiness probe")} == {"unknown"}
    assert {seen[each] for each in ("reachability", "store")} == {"pass"}
    assert "cannot list resource" in run("status", "-A").err
    # The store's Secret is out of reach, so the plan falls back on the user's own keys.
    uri = cluster.base_uri
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.state.environment().items():
            patch.setenv(name, value)
        planned = run("plan", "-f-", "-ojson", stdin=json.dumps(cluster.adapter("a", uri)))
    assert (planned.code, len(planned.json["memory"])) == (0, 2)
    assert "budgets of the TritonPool triton are unknown" in planned.json["notes"][0]
