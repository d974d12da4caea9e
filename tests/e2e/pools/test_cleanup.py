"""The store's clean-up on real MinIO and Triton. The tests share one pool, and leave it tidy."""

import asyncio
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import typer
from typer.testing import CliRunner

from tests.e2e.cluster import eventually, message
from triton_lora.api.pool import TritonPool
from triton_lora.cli.gc import gc as gc_command
from triton_lora.errors import StoreError, TritonLoraError
from triton_lora.identity import layout
from triton_lora.identity.manifests import Owner
from triton_lora.kube.client import ApiError, Kube
from triton_lora.sandbox.session import holds
from triton_lora.store.gc.collector import Collector
from triton_lora.store.gc.keep import Loaded
from triton_lora.store.model_store import ModelStore

NAME = "tidy"
TARGET = f"tritonpool/{NAME}"


class Tidy:
    def __init__(self, cluster):
        self.cluster = cluster
        self.store = ModelStore(f"s3://models/{NAME}", cluster.state.s3)
        self.pool = cluster.start_triton(NAME, replicas=1)

    def configure(self, **cleanup):
        self.cluster.kubectl.apply(self.pool | {"spec": self.pool["spec"] | {"cleanup": cleanup}})
        self.cluster.until(TARGET, lambda each: holds(each, "Ready"))

    def serve(self, name, version, **spec):
        """Returns the model."""
        rollout = {"rollbackWindow": "0s"}
        adapter = self.cluster.serve(name, version.uri, base=NAME, rollout=rollout, **spec)
        return adapter["status"]["history"][0]["builds"][0]["model"]

    def delete(self, *names):
        self.cluster.kubectl("delete", "lora", *names, "--timeout=60s")

    def listed(self, folder=""):
        return {each.key for each in self.store.objects(folder)}

    def marks(self):
        keys = self.listed(".triton-lora/unused/")
        records = [json.loads(self.store.bucket.read(f"{NAME}/{key}")) for key in keys]
        return records[0]["unusedSince"] if records else {}

    def run_gc(self, *arguments):
        app = typer.Typer()
        app.command()(gc_command)
        arguments = [f"--kubeconfig={self.cluster.state.kubeconfig}", *arguments]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    def gc(self, *arguments):
        return json.loads(self.run_gc(NAME, "-o", "json", *arguments).stdout)

    def states(self, *arguments):
        return {item["path"]: item["state"] for item in self.gc(*arguments)["items"]}

    def collect(self, work):
        """Gives `work` a collector of its own, as a second process would have."""

        async def run():
            kube = await Kube.connect(str(self.cluster.state.kubeconfig))
            (key,) = self.listed(layout.OWNERS)
            collector = Collector(kube, self.store, self.store.read(key, Owner), nothing_loaded)
            try:
                pool = TritonPool.model_validate(self.cluster.kubectl.get(TARGET))
                return await work(collector, await collector.survey(pool))
            finally:
                await kube.close()

        return asyncio.run(run())


async def nothing_loaded():
    return Loaded()


async def sweep(collector, survey):
    return await collector.sweep(survey, timedelta(0), datetime.now(UTC))


@pytest.fixture(scope="module")
def shared(sandbox):
    sandbox.warm_up()
    tidy = Tidy(sandbox)
    sandbox.kubectl.apply(tidy.pool, sandbox.base(NAME, pool=NAME))
    # Its history keeps the export, which would take long to make again.
    tidy.version, tidy.spare = sandbox.shared(), sandbox.shared(1)
    tidy.serve("anchor", tidy.version)
    yield tidy
    tidy.delete("anchor")
    sandbox.kubectl("delete", f"basemodel/{NAME}", TARGET, f"deployment/{NAME}")


@pytest.fixture
def tidy(shared, cluster):
    shared.configure()
    return shared


def test_garbage_goes_and_a_rollback_and_a_new_replica_still_work(cluster, tidy):
    tidy.configure(gracePeriod="0s")
    store, bucket = tidy.store, tidy.store.bucket
    foreign = {"theirs--0123456789ab/1/model.onnx", ".triton-lora/notes.txt"}
    later = layout.upload_folder("adapters", "f" * 64, "0" * 12)
    foreign |= {f"{later}/files/x", layout.manifest_key("adapters", "f" * 64)}
    for key in foreign:
        bucket.write(f"{NAME}/{key}", b'{"format": 2}')
    abandoned = layout.upload_folder("artifacts", "e" * 64, "0" * 12)
    bucket.write(f"{NAME}/{abandoned}/files/small", b"x")
    for key in (f"{abandoned}/files/big", "theirs/1/big"):
        bucket._s3.create_multipart_upload(Bucket="models", Key=f"{NAME}/{key}")

    old = tidy.serve("kept", tidy.spare)
    tidy.serve("kept", tidy.version)
    gone = tidy.serve("gone", cluster.train())
    _, artifact = artifact_of(tidy, gone)
    tidy.delete("gone")

    leftovers = (gone, artifact["upload"], artifact["recipe"]["adapter"][7:], abandoned)
    eventually(lambda: not any(part in key for key in tidy.listed() for part in leftovers))
    # A sweep aborts open uploads last, after the files are gone.
    eventually(lambda: not any(abandoned in each.key for each in bucket.open_uploads(store.prefix)))
    cluster.until(TARGET, lambda each: each["status"].get("cleanup", {}).get("last"))
    assert [each.key for each in bucket.open_uploads(store.prefix)] == [f"{NAME}/theirs/1/big"]
    assert foreign <= tidy.listed()

    jobs = cluster.jobs_created()
    cluster.kubectl("delete", "pod", f"--selector=app={NAME}")
    hosts = cluster.hosts(NAME, count=1)
    assert cluster.answers_as("kept", tidy.version, hosts)
    assert tidy.serve("kept", tidy.spare) == old
    assert cluster.answers_as("kept", tidy.spare, hosts)
    assert cluster.jobs_created() == jobs


def artifact_of(tidy, model):
    record = json.loads(tidy.store.bucket.read(f"{NAME}/{layout.publication_key(model)}"))
    key = layout.manifest_key("artifacts", record["artifact"])
    return key, json.loads(tidy.store.bucket.read(f"{NAME}/{key}"))


@pytest.mark.release
def test_the_grace_period_outlasts_the_operator_and_ends_by_itself(cluster, tidy):
    folder = f"{tidy.serve('brief', tidy.version)}/"
    tidy.delete("brief")
    since = eventually(lambda: tidy.marks().get(folder))
    cluster.restart_operator()

    before = tidy.listed()
    assert tidy.states("--dry-run")[folder] == "Waiting"
    assert tidy.states("--dry-run", "--grace=0s")[folder] == "Due"
    assert folder in tidy.run_gc(NAME, "--dry-run").stdout
    assert tidy.states()[folder] == "Waiting"
    assert (tidy.listed(), tidy.marks()[folder]) == (before, since)

    waited = datetime.now(UTC) - datetime.fromisoformat(since)
    tidy.configure(gracePeriod=f"{waited.seconds + 5}s")
    eventually(lambda: not tidy.listed(folder))


def test_retain_keeps_the_files_and_orphan_the_model_too_until_they_are_released(cluster, tidy):
    version, hosts = tidy.spare, cluster.hosts(NAME, count=1)
    retained = tidy.serve("retained", version, deletionPolicy="Retain")
    orphan = tidy.serve("orphan", tidy.version, deletionPolicy="Orphan")
    tidy.delete("retained", "orphan")
    assert not cluster.loaded(hosts[0], "retained")
    assert tidy.gc("--grace=0s")["retained"] == ["orphan", "retained"]
    assert tidy.listed(retained)

    assert tidy.gc("--grace=0s", "--release=orphan")["retained"] == ["retained"]
    assert tidy.listed(orphan), "it is still loaded"
    assert cluster.answers_as("orphan", tidy.version, hosts)

    builds = cluster.builds_started()
    assert tidy.serve("retained", version) == retained
    assert cluster.builds_started() == builds
    tidy.delete("retained")
    assert tidy.states("--grace=0s")[f"{retained}/"] == "Removed"
    assert not tidy.listed(retained)


@pytest.mark.release
def test_retain_holds_when_the_pool_went_first_and_a_new_pool_needs_no_build(cluster, tidy):
    model = tidy.serve("late", tidy.version, deletionPolicy="Retain")
    tidy.serve("later", tidy.version)
    builds = cluster.builds_started()
    cluster.kubectl("delete", TARGET)
    cluster.kubectl(
        "patch", "lora/later", "--type=merge", '-p={"spec":{"deletionPolicy":"Retain"}}'
    )
    tidy.delete("late", "later")
    tidy.configure()
    cluster.until("lora/anchor", lambda each: holds(each, "Ready"))
    assert tidy.gc("--grace=0s")["retained"] == ["late", "later"]
    assert tidy.listed(model)
    assert cluster.builds_started() == builds
    assert tidy.states("--release=late", "--release=later")[f"{model}/"] == "Waiting"
    eventually(lambda: f"{model}/" in tidy.marks())


@pytest.mark.release
def test_nothing_is_collected_while_another_cluster_has_a_record(cluster, tidy):
    key, cache = layout.owner_key("another", "prod"), layout.timing_cache_key("a" * 64)
    tidy.store.write(key, Owner(installation="another", namespace="prod", pool="main", uid="1"))
    tidy.store.write_timings("a" * 64, b"theirs")
    tidy.configure(gracePeriod="0s")

    pool = cluster.until(TARGET, lambda each: "blocked" in each["status"].get("cleanup", {}))
    assert holds(pool, "Ready")
    assert f"delete s3://models/{NAME}/{key}" in message(pool)
    assert tidy.gc("--dry-run")["blocked"]["reason"] == "StoreShared"
    with pytest.raises(TritonLoraError, match="prod/main of another cluster"):
        tidy.gc()
    builds = cluster.builds_started()
    tidy.serve("newcomer", tidy.version)
    assert cluster.builds_started() == builds
    assert tidy.listed(cache)

    tidy.store.delete([key])
    cluster.retry(TARGET)
    eventually(lambda: not tidy.listed(cache))


def test_a_sweep_spares_what_came_into_use_and_survives_a_failure(cluster, tidy, monkeypatch):
    folder = f"{tidy.serve('raced', tidy.version)}/"
    before = tidy.listed(folder) | tidy.listed(".triton-lora/models/raced")

    async def with_a_survey_from_before_the_adapter(collector, survey):
        earlier = [each for each in survey.usage.adapters if each.name != "raced"]
        survey = replace(survey, usage=replace(survey.usage, adapters=earlier))
        assert folder in {each.item.id for each in survey.garbage(timedelta(0), datetime.now(UTC))}
        return await sweep(collector, survey)

    tidy.collect(with_a_survey_from_before_the_adapter)
    assert before <= tidy.listed()

    tidy.delete("raced")

    async def without_the_api_server(collector, survey):
        async def no_answer(_):
            raise ApiError(0, "A stand-in for an API server that is down.")

        collector.usage = no_answer
        return await sweep(collector, survey)

    with pytest.raises(ApiError):
        tidy.collect(without_the_api_server)
    assert before <= tidy.listed()

    delete = tidy.store.bucket.delete

    def failing_half_way(key):
        if key == f"{NAME}/{folder}config.pbtxt":
            raise StoreError("StoreUnreachable", "A stand-in for a crash.")
        delete(key)

    with monkeypatch.context() as patch:
        patch.setattr(tidy.store.bucket, "delete", failing_half_way)
        with pytest.raises(StoreError):
            tidy.collect(sweep)
    assert before & tidy.listed() == {f"{folder}config.pbtxt"}
    tidy.serve("raced", tidy.version)
    assert cluster.answers_as("raced", tidy.version, cluster.hosts(NAME, count=1))


def test_the_command_names_what_is_wrong_with_its_arguments(tidy):
    assert "write a duration" in tidy.run_gc(NAME, "--grace=1d").output
    assert "write an address" in tidy.run_gc(NAME, "--endpoint=minio:9000").output
    with pytest.raises(TritonLoraError, match="tidy, triton: name one"):
        tidy.run_gc()
    with pytest.raises(TritonLoraError, match="No deleted adapter 'anchor'"):
        tidy.gc("--release=anchor")
    assert tidy.gc("--dry-run", f"--endpoint={tidy.cluster.state.url('s3')}")["pool"] == NAME
