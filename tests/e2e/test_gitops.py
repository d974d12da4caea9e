import json

import pytest
import yaml

from tests.e2e.cluster import reason
from tests.gitops import argocd
from tests.gitops.kstatus import kstatus
from triton_lora.errors import Outage

CANARY = {"steps": [{"replicas": 1}, {"pause": {}}]}


@pytest.mark.slow
def test_an_argo_cd_action_promotes_a_paused_rollout(cluster):
    old, new = cluster.train(), cluster.train()
    cluster.serve("synced", old.uri)
    in_git = json.dumps(cluster.adapter("synced", new.uri, rollout=CANARY))
    sync = ("apply", "--server-side", "--force-conflicts", "--field-manager=git", "-f", "-")
    wait = ("wait", "lora/synced", "--for=condition=Ready")

    cluster.kubectl(*sync, text=in_git)
    # The old revision's Ready must not pass for the new one's.
    with pytest.raises(Outage, match=r"timed out|deadline"):
        cluster.kubectl(*wait, "--timeout=1s")
    paused = cluster.until("lora/synced", lambda adapter: reason(adapter) == "Paused")
    assert (argocd.health(paused)["status"], kstatus(paused)) == ("Suspended", "InProgress")
    assert "promote" in argocd.enabled_actions(paused)

    patch = json.dumps(argocd.patch_for("promote", paused))
    cluster.kubectl("patch", "lora/synced", "--type=merge", f"--patch={patch}")
    cluster.kubectl(*sync, text=in_git)
    cluster.kubectl(*wait, "--timeout=240s")

    done = cluster.kubectl.get("lora/synced")
    assert (argocd.health(done)["status"], kstatus(done)) == ("Healthy", "Current")
    assert cluster.answers_as("synced", new)


def test_the_api_server_accepts_what_the_examples_sync(sandbox):
    application = yaml.safe_load((argocd.EXAMPLES / "argocd" / "application.yaml").read_text())
    _, flux = yaml.safe_load_all((argocd.EXAMPLES / "flux" / "adapters.yaml").read_text())
    paths = {"production": application["spec"]["source"]["path"], "staging": flux["spec"]["path"]}
    trial = ("apply", "--server-side", "--dry-run=server", "--validate=strict", "-o", "json")

    found = {}
    for namespace, path in paths.items():
        sandbox.kubectl("create", "namespace", namespace)
        built = sandbox.kubectl("kustomize", str(argocd.EXAMPLES / path))
        for each in json.loads(sandbox.kubectl(*trial, "-f", "-", text=built))["items"]:
            found[each["metadata"]["namespace"], each["metadata"]["name"]] = each["spec"]
        sandbox.kubectl("delete", "namespace", namespace, "--wait=false")

    assert len(found) == 8
    assert found["staging", "triton"]["store"]["uri"] == "s3://models/staging"
    assert found["staging", "support"]["source"]["uri"].endswith("/v3")
    assert found["production", "distilbert"]["rollout"]["steps"][-1] == {"pause": {}}
    assert found["production", "legal"]["replicas"] == 2


def test_the_patch_keeps_argo_cds_other_settings(sandbox):
    sandbox.kubectl("create", "configmap", "argocd-cm", "--from-literal=url=theirs")
    patch = argocd.EXAMPLES / "argocd" / "argocd-cm.yaml"
    sandbox.kubectl("patch", "configmap", "argocd-cm", f"--patch-file={patch}")
    patched = sandbox.kubectl.get("configmap/argocd-cm")["data"]
    sandbox.kubectl("delete", "configmap/argocd-cm")

    assert patched == argocd.SETTINGS | {"url": "theirs"}
