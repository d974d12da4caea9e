"""A base's branch is resolved once. Only an edit of its source resolves it again."""

from dataclasses import replace

import pytest

from tests.decide.world import POOL, START
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import Failure
from triton_lora.api.pool import TritonPool
from triton_lora.decide.base import decide_base, snapshot_of
from triton_lora.decide.observation import BaseObservation, JobView, PoolView
from triton_lora.identity.jobs import JobResult

OLD, NEW = "sha256:" + "1" * 64, "sha256:" + "2" * 64
RETRY = "triton-lora.dev/retry"


class Base:
    """A BaseModel whose source gave OLD when it was applied, and gives NEW now."""

    def __init__(self, uri):
        self.found = {"metadata": {"name": "bert", "generation": 0}, "spec": {"pool": "triton"}}
        self.pool, self.store, self.fetched, self.newest = POOL, set(), [], OLD
        self.edit(uri=uri)
        self.newest, self.fetched = NEW, []

    @property
    def digest(self):
        snapshot = snapshot_of(BaseModel.model_validate(self.found), self.pool.spec.store)
        return snapshot and snapshot.digest

    def edit(self, **source):
        self.found["metadata"]["generation"] += 1
        self.found["spec"]["source"] = self.found["spec"].get("source", {}) | source
        return self.settle()

    def retry(self, value):
        self.found["metadata"]["annotations"] = {RETRY: value} if value else {}
        return self.settle()

    def move_store(self):
        spec = POOL.spec.to_json() | {"store": {"uri": "s3://models/other"}}
        self.pool, self.store = TritonPool.model_validate(POOL.to_json() | {"spec": spec}), set()
        return self.settle()

    def settle(self):
        base = BaseModel.model_validate(self.found)
        seen = BaseObservation(base, PoolView(self.pool), stored=frozenset(self.store))
        decision = decide_base(seen, START)
        for run in decision.jobs:
            result = self._fetch(run.request.step.fetch.source)
            done = {run.name: JobView(run.name, "", result)}
            decision = decide_base(replace(seen, jobs=done), START)
        self.found["status"] = decision.status.to_json()
        return decision.state

    def _fetch(self, source):
        self.fetched.append(source.uri)
        start, _, commit = source.uri.partition("@")
        digest = {"1": OLD, "2": NEW}.get(commit, self.newest)
        if source.digest not in (None, digest):
            return JobResult(failure=Failure(reason="DigestMismatch", message="Other bytes."))
        self.store.add(digest)
        has_commits = start.startswith("hf://")
        return JobResult(digest=digest, resolved=f"{start}@{digest[-1]}" if has_commits else start)


@pytest.mark.parametrize("is_from_format_1", [False, True])
@pytest.mark.parametrize("uri", ["hf://acme/bert", "s3://bases/bert"])
def test_a_retry_keeps_the_weights_and_needs_no_source(uri, is_from_format_1):
    base = Base(uri)
    if is_from_format_1:
        del base.found["status"]["snapshots"][0]["source"]
    for value in (*"1234567", None):
        assert (base.retry(value).kind, base.digest, base.fetched) == ("ready", OLD, [])


def test_adding_and_removing_a_digest_keeps_the_weights():
    base = Base("hf://acme/bert")
    assert (base.edit(digest=OLD).kind, base.digest) == ("ready", OLD)
    del base.found["status"]["snapshots"][1:]
    assert (base.edit(digest=None).kind, base.digest, base.fetched) == ("ready", OLD, [])


def test_a_lost_copy_and_another_store_are_filled_from_the_same_commit():
    base = Base("hf://acme/bert")
    base.store.clear()
    assert (base.retry("1").kind, base.move_store().kind, base.digest) == ("ready", "ready", OLD)
    assert base.fetched == ["hf://acme/bert@1"] * 2


def test_a_lost_copy_of_overwritten_files_stalls_until_their_digest_is_named():
    base = Base("s3://bases/bert")
    base.store.clear()
    state = base.retry("1")
    assert (state.kind, state.reason, base.digest) == ("stalled", "DigestMismatch", None)
    assert "set source.digest" in state.message
    assert (base.edit(digest=NEW).kind, base.digest) == ("ready", NEW)


@pytest.mark.parametrize("edit", [{"uri": "hf://acme/bert@2"}, {"digest": NEW}])
def test_an_edit_of_the_source_moves_the_weights_and_its_revert_moves_them_back(edit):
    base = Base("hf://acme/bert")
    base.edit(**edit)
    base.retry("1")
    assert base.digest == NEW
    base.edit(uri="hf://acme/bert", digest=None)
    assert base.digest == OLD


def test_weights_that_a_retry_moved_under_format_1_stay_when_its_annotation_goes():
    first, base = Base("hf://acme/bert"), Base("hf://acme/bert")
    del base.found["status"]
    base.retry("1")
    base.found["status"]["snapshots"] += first.found["status"]["snapshots"]
    for snapshot in base.found["status"]["snapshots"]:
        del snapshot["source"]
    assert (base.retry(None).kind, base.digest) == ("ready", NEW)
