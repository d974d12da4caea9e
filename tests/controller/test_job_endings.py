"""Jobs in a mesh, on OpenShift and without their pods, against a stand-in for the API server."""

import asyncio
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest

from tests.controller.test_job_manifest import SETTINGS, manifests, pod
from tests.decide.build.test_job_reading import exited
from tests.decide.world import World
from triton_lora.controller.jobs.runner import Jobs
from triton_lora.identity.labels import BASE_LABEL, JOB_LABEL, JOB_UID_LABEL
from triton_lora.kube.client import JOBS, Conflict, NotServed


class StandInKube:
    """Holds one Job."""

    def __init__(self, groups):
        self.groups, self.job, self.pods = groups, None, []

    async def call(self, method, path):
        if path.removeprefix("/apis/") not in self.groups:
            raise NotServed(404, "404 page not found")

    async def list(self, kind, namespace, labels):
        return [self.job] * bool(self.job) if kind == JOBS else self.pods

    async def pages(self, kind, namespace, labels):
        yield []

    async def get(self, kind, namespace, name):
        return self.job

    async def create(self, kind, namespace, job):
        now = datetime.now(UTC).isoformat()
        stamps = {"uid": "1", "namespace": namespace, "resourceVersion": "1"}
        self.job = job | {"metadata": job["metadata"] | stamps | {"creationTimestamp": now}}

    async def delete(self, kind, namespace, name, options):
        self.job, self.pods = None, []


class Story:
    """An export Job that has just been created."""

    def __init__(self, groups=(), **build):
        world = World()
        world.apply("v1")
        world.edit_base(build=build)
        world.finish_jobs()
        (self.run,), self.owner = world.decision.jobs, world.base
        self.kube, self.writer = StandInKube(groups), Mock()
        self.jobs = Jobs(self.kube, SETTINGS, self.writer)
        self.reconcile(self.run)

    def look(self):
        return asyncio.run(self.jobs.observe(self.owner))

    def reconcile(self, *wanted):
        asyncio.run(self.jobs.apply(self.owner, "attempt", wanted, self.look()))

    def exits(self, code, sidecar=None, seconds_ago=0):
        one = exited(code, "StoreUnreachable", "It is down.")
        one["metadata"]["labels"] = {JOB_UID_LABEL: "1"}
        statuses = one["status"]["containerStatuses"]
        ended = datetime.now(UTC) - timedelta(seconds=seconds_ago)
        statuses[0]["state"]["terminated"]["finishedAt"] = ended.isoformat()
        statuses += [{"name": sidecar, "state": {"running": {}}}] if sidecar else []
        self.kube.pods = [one]

    def ends(self, type, reason=None):
        end = {"type": type, "status": "True", "reason": reason}
        self.kube.job["status"] = {"conditions": [end]}


def test_a_mesh_is_asked_for_a_native_sidecar_unless_the_template_says_otherwise():
    istio = "sidecar.istio.io/nativeSidecar"
    for build, value in (({}, "true"), ({"metadata": {"annotations": {istio: "false"}}}, "false")):
        templates = [job["spec"]["template"] for job in manifests(podTemplate=build)]
        assert [each["metadata"]["annotations"][istio] for each in templates] == [value] * 3


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("sidecar", ["istio-proxy", None])
def test_a_job_that_a_sidecar_keeps_alive_is_deleted_once_its_result_is_taken(code, sidecar):
    story = Story()
    story.exits(code, sidecar)
    story.reconcile(story.run)
    assert story.look()[story.run.name].result
    story.reconcile()
    assert (story.kube.job is None, story.writer.event.called) == (bool(sidecar), False)


def test_a_failed_try_that_a_sidecar_keeps_alive_stalls_and_frees_its_gpu():
    story = Story()
    story.exits(1, "istio-proxy", seconds_ago=5)
    assert story.look()[story.run.name].result is None
    story.exits(1, "istio-proxy", seconds_ago=61)
    failure = story.look()[story.run.name].result.failure
    assert failure.reason == "StoreUnreachable"
    assert "istio-proxy runs: make that a native sidecar" in failure.message
    story.reconcile()
    assert story.kube.job is None


@pytest.mark.parametrize("end", [("Complete",), ("Failed", "PodFailurePolicy")])
@pytest.mark.parametrize("has_earlier_try", [False, True])
def test_a_job_whose_answer_went_with_its_pod_runs_again(end, has_earlier_try):
    story = Story()
    story.ends(*end)
    if has_earlier_try:
        story.exits(1)
    assert story.look() == {}
    with pytest.raises(Conflict):
        story.reconcile(story.run)
    story.reconcile(story.run)
    assert "status" not in story.kube.job


def test_a_job_that_completes_without_an_answer_does_not_run_for_ever():
    story = Story()
    story.exits(0)
    story.kube.pods[0]["status"]["containerStatuses"][0]["state"]["terminated"]["message"] = ""
    story.ends("Complete")
    assert story.look()[story.run.name].result.failure.reason == "JobFailed"


def test_the_labels_of_a_job_stay_off_its_pods():
    job = Story().kube.job
    build = manifests(queueName="gpus")[2]
    for each in (job, build):
        own, pods = each["metadata"]["labels"], each["spec"]["template"]["metadata"]["labels"]
        assert set(pods) == {JOB_LABEL, BASE_LABEL} < set(own)


@pytest.mark.parametrize(("groups", "group"), [((), 65532), (("security.openshift.io",), None)])
def test_openshift_chooses_the_group_of_a_cache_volume(groups, group):
    job = Story(groups, cacheVolume={"claimName": "cache"}).kube.job
    assert pod(job)["securityContext"].get("fsGroup") == group
