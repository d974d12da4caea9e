from pathlib import Path

import pytest
import yaml

from tests.decide.world import BROKEN, replica, stored_base
from tests.gitops import argocd
from tests.gitops import situations as s
from tests.gitops.kstatus import kstatus
from triton_lora.sandbox.session import condition, holds

KSTATUS = {
    "Healthy": "Current",
    "Progressing": "InProgress",
    "Suspended": "InProgress",
    "Degraded": "Failed",
}
# By Ready's reason: (how it comes about, Available, Argo CD's health).
ADAPTERS = [
    ("Inspecting", s.first_rollout, False, "Progressing"),
    ("Inspecting", s.inspecting_an_update, True, "Progressing"),
    ("Verifying", s.loading_an_update, True, "Progressing"),
    ("LoadFailed", s.passing_fault, True, "Progressing"),
    ("Pausing", lambda: s.at_step({"pause": {"duration": "1m"}}), True, "Progressing"),
    ("Analyzing", lambda: s.at_step({"analysis": {}}), True, "Progressing"),
    ("Inconclusive", s.inconclusive, True, "Progressing"),
    ("Draining", s.draining, True, "Progressing"),
    ("Paused", s.paused, True, "Suspended"),
    ("Suspended", lambda: s.suspended(s.paused()), True, "Suspended"),
    ("Serving", s.serving, True, "Healthy"),
    ("Serving", lambda: s.suspended(s.serving()), True, "Healthy"),
    ("LoadFailed", s.refused, False, "Degraded"),
    ("LoadFailed", s.refused_update, True, "Degraded"),
    ("NoRoom", s.no_room, False, "Degraded"),
    ("Aborted", s.aborted, True, "Degraded"),
    ("AnalysisFailed", s.failed_analysis, True, "Degraded"),
]
OTHERS = [
    ("Serving", lambda: s.pool(replica("a")), "Healthy"),
    ("NoReplicas", s.pool, "Progressing"),
    ("LoadFailed", lambda: s.pool(replica("a"), store_problem=BROKEN), "Progressing"),
    ("WrongControlMode", s.misconfigured_pool, "Degraded"),
    ("Stored", stored_base, "Healthy"),
    ("Fetching", s.new_base, "Progressing"),
    ("PoolNotFound", lambda: s.new_base(pool=None), "Progressing"),
    ("InvalidSource", lambda: s.new_base("ftp://acme/bert"), "Degraded"),
]
HEALTHY = [lambda: s.serving().adapter, stored_base, lambda: s.pool(replica("a"))]


def check(resource, reason, health):
    ready = condition(resource, "Ready")
    assert ready["reason"] == reason
    assert argocd.health(resource) == {"status": health, "message": ready["message"]}
    assert kstatus(resource) == KSTATUS[health]
    # kstatus takes the first of these that it finds, so there must never be two.
    assert sum(holds(resource, each) for each in ("Ready", "Reconciling", "Stalled")) == 1


@pytest.mark.parametrize(("reason", "situation", "available", "health"), ADAPTERS)
def test_an_adapters_health(reason, situation, available, health):
    adapter = s.stored(situation().adapter)
    check(adapter, reason, health)
    assert holds(adapter, "Available") == available


@pytest.mark.parametrize(("reason", "situation", "health"), OTHERS)
def test_the_health_of_pools_and_bases(reason, situation, health):
    check(s.stored(situation()), reason, health)


@pytest.mark.parametrize("situation", [*HEALTHY, lambda: s.aborted().adapter])
def test_the_verdict_on_an_earlier_spec_does_not_count(situation):
    resource = s.stored(situation())
    resource["metadata"]["generation"] += 1
    assert (argocd.health(resource)["status"], kstatus(resource)) == ("Progressing", "InProgress")


@pytest.mark.parametrize("situation", HEALTHY)
def test_an_object_that_the_operator_has_not_seen_is_not_healthy(situation):
    model = situation()
    crd = yaml.safe_load((Path(__file__).parents[2] / "crds" / f"{model.plural}.yaml").read_text())
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]
    default = {"observedGeneration": schema["properties"]["observedGeneration"]["default"]}
    resource = s.stored(model) | {"status": default | schema["default"]}

    assert (argocd.health(resource)["status"], kstatus(resource)) == ("Progressing", "InProgress")
    del resource["status"]
    assert argocd.health(resource)["status"] == "Progressing"


def test_health_waits_for_a_command_to_be_acknowledged():
    world = s.aborted()
    adapter = s.stored(world.adapter)
    adapter["metadata"]["annotations"]["triton-lora.dev/retry"] = "now"
    assert argocd.health(adapter)["status"] == "Progressing"


@pytest.mark.parametrize("value", ["", "nonsense", "x" * 200, "x" * 201, "é" * 150])
def test_a_command_that_did_nothing_does_not_hold_health_back(value):
    world = s.serving()
    world.command("promote", value)
    assert argocd.health(s.stored(world.adapter))["status"] == "Healthy"


@pytest.mark.parametrize("script", ["string.len('a')", "('a'):len()", "math.floor(1)"])
def test_the_stand_in_lacks_what_argo_cd_lacks(monkeypatch, script):
    key = "resource.customizations.health.triton-lora.dev_BaseModel"
    monkeypatch.setitem(argocd.SETTINGS, key, f"return {script}")
    with pytest.raises(argocd.lua51.LuaError, match="attempt to index"):
        argocd.health(s.stored(stored_base()))
