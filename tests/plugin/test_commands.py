"""Whole commands, against a stand-in for the API server that shows what a world holds."""

import json
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.decide.build.test_engines import LLM
from tests.decide.world import BROKEN, POOL, START, World
from tests.plugin.commands import run
from tests.plugin.test_connection import listing, server  # noqa: F401
from tests.plugin.test_doctor import LABELS, pod
from tests.plugin.test_plan import applied, base
from tests.plugin.test_runtime_adapters import on_an_engine
from tests.plugin.test_status import edit_base_unseen, reach
from triton_lora.api.addresses import parse_address
from triton_lora.api.base_model import BaseModel
from triton_lora.api.commands import annotation_of
from triton_lora.decide.base import decide_base
from triton_lora.decide.observation import BaseObservation, JobView, PoolView
from triton_lora.decide.revision.commands import VALUE_KEPT
from triton_lora.decide.state import State, conditions_for
from triton_lora.identity.jobs import JobResult
from triton_lora.identity.layout import log_uri
from triton_lora.plugin import logs, steering
from triton_lora.plugin.cluster import Cluster
from triton_lora.plugin.plan import survey
from triton_lora.store import model_store
from triton_lora.store.objects import StoredObject


@pytest.fixture
def show(server):  # noqa: F811
    def show(world, **objects):
        """By plural. The user may not read a kind that is absent or None."""
        ours = {"tritonpools": world.pool, "basemodels": world.base, "loraadapters": world.adapter}
        objects = {plural: applied(each) for plural, each in ours.items()} | objects
        objects = {plural: each for plural, each in objects.items() if each is not None}

        def answer(path):
            *_, parent, last = urlsplit(path).path.split("/")
            if last in objects:
                return listing(*objects[last])
            return (200, objects[parent][0]) if parent in objects else (403, {"message": "no"})

        server.answer = answer

    return show


def operator(**settings):
    env = [{"name": f"TRITON_LORA_{name}", "value": value} for name, value in settings.items()]
    return {
        "metadata": {"namespace": "default", "name": "operator"},
        "spec": {"template": {"spec": {"containers": [{"env": env}]}}},
        "status": {"availableReplicas": 2},
    }


def use_store(monkeypatch, module, store):
    async def open_store(*_):
        return store, None

    monkeypatch.setattr(module, "open_store", open_store)


def doctor():
    return {each["check"]: each for each in run("doctor", "-ojson").json["checks"]}


def test_a_watch_says_that_there_is_no_adapter(server):  # noqa: F811
    done = run("status", "--watch", "-n", "typo")

    assert (done.code, done.err) == (0, "There is no LoraAdapter in the namespace typo.\n")


@pytest.mark.parametrize("name", [["support"], []])
@pytest.mark.parametrize(
    ("default", "state"), [("tensorrt", "Pending"), ("tensorrt-llm", "Stalled")]
)
def test_the_default_backend_decides_whether_a_stall_is_over(world, show, name, default, state):
    world.serve("v1")
    assert world.edit_base(engine=LLM).reason == "SidecarNeeded"
    edit_base_unseen(world)
    show(world, deployments=[operator(DEFAULT_BACKEND=default)])

    assert state in run("status", *name).out


@pytest.mark.parametrize("has_failed_since", [False, True])
def test_undo_names_a_backend_that_the_base_has_left_to_the_default(world, show, has_failed_since):
    world.apply("v1")
    world.edit_base(engine={"backend": "onnxruntime"})
    world.finish()
    first = world.status.serving
    world.edit_base()
    world.finish()
    show(world)
    if has_failed_since:
        # With no target, only the operator's Deployment can tell.
        world.apply("v2")
        world.finish_jobs(BROKEN)
        show(world, deployments=[operator()])

    done = run("undo", "support", "--to", first, "--dry-run")

    assert done.code == 1
    assert "engine.backend was onnxruntime and is tensorrt" in done.err


def test_undo_does_not_claim_that_the_spec_asks_for_another_than_the_target(world, show):
    world.apply("v1")
    world.edit_base(serving={"instances": 2})
    world.finish()
    world.edit_base()
    world.finish()
    show(world, basemodels=None)

    done = run("undo", "support")

    assert done.code == 1
    assert f"leads to revision {world.status.target}" in done.err


def test_undo_may_be_repeated_while_the_adapter_is_suspended(world, show):
    world.serve("v1")
    first = world.status.serving
    world.serve("v2")
    world.apply("v1", suspend=True)
    show(world)

    assert "already asks for" in run("undo", "support", "--to", first).out


@pytest.mark.parametrize("in_git", [{}, {"suspend": False}, {"suspend": True}])
def test_the_manifest_for_git_is_suspended_only_if_git_says_so(world, show, in_git):
    world.serve("v1")
    world.serve("v2")
    world.edit(suspend=True)
    found, key = world.adapter.to_json(), "kubectl.kubernetes.io/last-applied-configuration"
    found["metadata"]["annotations"][key] = json.dumps({"spec": in_git})
    show(world, loraadapters=[found])

    spec = run("undo", "support", "--dry-run", "-ojson").json["spec"]

    assert spec.get("suspend", False) == in_git.get("suspend", False)


@pytest.mark.parametrize("reads_nodes", [True, False])
def test_nodes_count_only_where_the_operator_reads_them(world, show, monkeypatch, reads_nodes):
    del world.replicas["b"]
    world.serve("v1")
    show(
        world,
        pods=[pod(image="t:1")],
        nodes=[{"metadata": {"name": "n", "labels": LABELS}}],
        deployments=[operator(CLUSTER_READS=json.dumps(reads_nodes))],
    )
    use_store(monkeypatch, survey, SimpleNamespace(find=lambda *_: None))

    planned = run("plan", "-f-", "-ojson", stdin=json.dumps(base(serving={"instances": 2}))).json
    status, found = run("status", "support", "-ojson").out, doctor()

    assert planned["totals"]["builds"] == reads_nodes
    assert bool(planned["memory"][0].get("budget")) == ('"budget"' in status) == reads_nodes
    for check in ("GPU labels", "memory budget"):
        assert (found[check]["result"] == "pass") == reads_nodes
        assert reads_nodes or "operator may not read nodes" in found[check]["message"]


def test_doctor_counts_the_gpus_of_a_base_that_is_an_engine(show, monkeypatch):
    show(on_an_engine(monkeypatch), pods=[pod()])

    assert doctor()["LLM ranks"]["result"] == "fail"


def test_doctor_names_what_is_stalled_and_only_warns(world, show):
    world.apply("v1")
    world.finish_jobs(BROKEN)
    stall = conditions_for(world.base, State("stalled", "SourceDenied", "It is gated."), START)
    world.base = world.base.replace(status=world.base.status.replace(conditions=stall))
    show(world)

    found = doctor()

    assert found["adapters"]["message"] == "Stalled (LoadFailed): support."
    assert found["bases"]["fix"] == "bert: It is gated."
    assert found["adapters"]["result"] == found["bases"]["result"] == "warning"


def test_promote_prints_the_figures_that_it_passes(world, show, monkeypatch):
    reach(world, {"analysis": {}})
    world.call("a", succeeded=7)
    world.wait(3)
    show(world)

    async def patch(_, adapter, change):
        return adapter

    async def acknowledged(*_):
        return world.adapter

    monkeypatch.setattr(Cluster, "patch", patch)
    monkeypatch.setattr(steering, "until", acknowledged)

    assert "new 7 0.00% 1.0ms" in " ".join(run("promote", "support").out.split())
    assert run("promote", "support", "-ojson").json["analysis"]["new"]["requests"] == 7


def test_a_request_is_dealt_with_once_a_long_value_in_its_place_is(world, show, monkeypatch):
    reach(world, {"pause": {}})
    show(world)
    value, status = "x" * (VALUE_KEPT + 1), world.adapter.status
    overwritten = world.adapter.replace(
        metadata=world.adapter.metadata.replace(annotations={annotation_of("promote"): value}),
        status=status.replace(acknowledged=status.acknowledged.replace(promote=value[:-1])),
    )

    async def patch(_, adapter, change):
        return adapter

    async def until(cluster, name, check):
        if not check(overwritten):
            raise TimeoutError
        return overwritten

    monkeypatch.setattr(Cluster, "patch", patch)
    monkeypatch.setattr(steering, "until", until)

    assert run("promote", "support").code == 0


def test_a_plan_that_cannot_be_made_says_so_in_markdown():
    done = run("plan", "-f-", "-omarkdown", stdin="*hello")

    assert (done.code, done.out.splitlines()[0]) == (1, "### Failed")


def test_the_log_of_a_failed_snapshot_outlasts_its_job(show, monkeypatch):
    world = World()
    seen = BaseObservation(BaseModel.model_validate(base()), PoolView(POOL))
    (job,) = decide_base(seen, START).jobs
    failed = {job.name: JobView(job.name, "", JobResult(failure=BROKEN))}
    status = decide_base(BaseObservation(seen.base, seen.pool, failed), START).status
    world.base = seen.base.replace(status=status)
    world.apply("v1")
    show(world, jobs=[], pods=[])
    folder = parse_address(log_uri(POOL.spec.store.uri, job.name))
    log = StoredObject(f"{folder.path}/1", 10, "", START)
    read = {log.key: b"No access."}.get
    bucket = SimpleNamespace(name=folder.root, endpoint="", objects=lambda _: [log], read=read)
    monkeypatch.setattr(model_store, "Bucket", lambda *_: bucket)
    use_store(monkeypatch, logs, model_store.ModelStore(POOL.spec.store.uri, None))

    done = run("logs", "support")

    assert (done.code, done.out) == (0, "No access.")
    assert done.err == f"==> s3://{folder.root}/{log.key}\n"
