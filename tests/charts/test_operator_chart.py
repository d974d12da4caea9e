import re
import subprocess
import tomllib

import pytest
import yaml

from tests.charts.render import (
    NAME,
    PLAIN,
    ROOT,
    VERSION,
    Refused,
    of_kind,
    plain_manifests,
    render,
)
from tests.docs.pages import PAGES
from triton_lora.controller.settings import Settings
from triton_lora.sandbox.install import install_toolchain

DIGEST = "sha256:" + "a" * 64
LISTED = {"watchNamespaces": ["a", "123"]}
ROLES_ONLY = LISTED | {"rbac": {"clusterScoped": False}}
VALUES = {
    "images": {
        "operator": {"repository": "registry.example/ml/operator", "tag": 7},
        "builder": {"repository": "localhost:5000/builder", "tag": ""},
        "tensorrtBuilder": {"repository": "ml/tensorrt", "tag": "v2"},
        "pullPolicy": "Always",
        "pullSecrets": ["pull"],
    },
    "defaultBackend": "onnxruntime",
    "crds": {"install": True},
    "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "arn"}},
    "resources": {"limits": {"memory": "2Gi"}},
    "extraEnv": [{"name": "A", "value": "b"}],
    "nodeSelector": {"pool": "system"},
    "tolerations": [{"operator": "Exists"}],
}


def pod_of(objects, kind="Deployment"):
    (workload,) = of_kind(objects, kind)
    return workload["spec"]["template"]["spec"]


def settings_of(objects, monkeypatch):
    for each in pod_of(objects)["containers"][0]["env"]:
        monkeypatch.setenv(each["name"], each.get("value", "from-the-pod"))
    return Settings()


def test_values_reach_the_pods_and_the_operators_settings(monkeypatch):
    objects = render(VALUES)

    for pod in (pod_of(objects), pod_of(objects, "Job")):
        (container,) = pod["containers"]
        assert container["image"] == "registry.example/ml/operator:7"
        assert container["resources"]["limits"] == {"memory": "2Gi"}
        assert pod["imagePullSecrets"] == [{"name": "pull"}]
        assert (pod["nodeSelector"], pod["tolerations"]) == tuple(VALUES.values())[-2:]
    settings = settings_of(objects, monkeypatch)
    assert settings.builder_image == f"localhost:5000/builder:{VERSION}"
    assert (settings.tensorrt_image, settings.image_pull_secrets) == ("ml/tensorrt:v2", ["pull"])
    assert (settings.namespaces, settings.cluster_reads, settings.lease_name) == ([], True, NAME)
    crds = of_kind(objects, "CustomResourceDefinition")
    assert len(crds) == 3
    for kept in (each["metadata"]["annotations"] for each in crds):
        assert kept["helm.sh/resource-policy"] == "keep"
        assert "Prune=false" in kept["argocd.argoproj.io/sync-options"].split(",")
        assert kept["kustomize.toolkit.fluxcd.io/prune"] == "disabled"


def test_a_mirror_replaces_the_registry_of_every_image(monkeypatch):
    images = VALUES["images"] | {"registry": "mirror:5000/x/"}
    images["builder"] = images["builder"] | {"digest": DIGEST}
    objects = render({"images": images, "defaultBackend": "tensorrt-llm"})

    settings = settings_of(objects, monkeypatch)
    assert [
        *(pod_of(objects, kind)["containers"][0]["image"] for kind in ("Deployment", "Job")),
        *(settings.builder_image, settings.tensorrt_image, settings.tensorrt_llm_image),
    ] == [
        *["mirror:5000/x/ml/operator:7"] * 2,
        f"mirror:5000/x/builder:{VERSION}@{DIGEST}",
        "mirror:5000/x/ml/tensorrt:v2",
        f"mirror:5000/x/triton-lora-tensorrt-llm-builder:{VERSION}",
    ]


@pytest.mark.parametrize("values", [{}, LISTED, ROLES_ONLY], ids=["cluster", "listed", "roles"])
def test_no_role_has_a_wildcard_or_runs_commands_or_lists_secrets(values):
    rights = {
        (resource, verb, group)
        for role in of_kind(render(values), "Role", "ClusterRole")
        for rule in role["rules"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
        for group in rule["apiGroups"]
    }

    assert not [each for each in rights if "*" in "".join(each) or each[0].startswith("pods/")]
    assert {verb for resource, verb, _ in rights if resource == "secrets"} == {"get"}


def test_listed_namespaces_leave_only_two_reads_in_the_cluster(monkeypatch):
    objects = render(LISTED)

    (binding,) = of_kind(objects, "ClusterRoleBinding")
    (role,) = [e for e in of_kind(objects, "ClusterRole") if e["metadata"] == binding["metadata"]]
    assert [(*e["resources"], *e["verbs"]) for e in role["rules"]] == [
        ("nodes", "get"),
        ("namespaces", "get"),
    ]
    assert settings_of(objects, monkeypatch).namespaces == ["a", "123"]
    assert all("namespace" in each["metadata"] for each in render(ROLES_ONLY))


def test_the_built_in_roles_gain_no_right_to_write_pools_or_bases():
    written = {
        resource
        for role in of_kind(render(), "ClusterRole")
        if "aggregate-to" in str(role["metadata"]["labels"])
        for rule in role["rules"]
        if "update" in rule["verbs"]
        for resource in rule["resources"]
    }

    assert written == {"loraadapters", "loraadapters/scale"}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"replicaCount": 2}, "replicaCount"),
        ({"defaultBackend": "pytorch"}, "defaultBackend"),
        ({"watchNamespaces": ["team-*"]}, "watchNamespaces"),
        ({"images": {"tensorrtBuilder": {"digest": DIGEST}}}, "digest"),
        ({"images": {"registry": "https://mirror.example"}}, "registry"),
        ({"rbac": {"clusterScoped": False}}, "needs watchNamespaces"),
        (
            {"networkPolicy": {"enabled": True}, "metrics": {"serviceMonitor": {"enabled": True}}},
            "metricsFrom",
        ),
    ],
)
def test_a_wrong_value_is_named(values, cause):
    with pytest.raises(Refused, match=cause):
        render(values)


def test_the_plain_manifests_are_current_and_kustomize_builds_them():
    assert PLAIN.read_text() == plain_manifests(), "run `make generate`"

    command = [install_toolchain().bin / "kubectl", "kustomize", PLAIN.parent]
    built = list(yaml.safe_load_all(subprocess.check_output(command)))
    (deployment,) = of_kind(built, "Deployment")
    assert (deployment["spec"]["replicas"], len(of_kind(built, "PodDisruptionBudget"))) == (2, 1)
    assert of_kind(built, "Job", "Namespace", "CustomResourceDefinition") == []


def test_the_package_the_charts_and_the_manual_name_one_version():
    """It is the images' tag: a node that has the last release's would not pull the same one."""
    charts = [yaml.safe_load(each.read_text()) for each in ROOT.glob("charts/*/Chart.yaml")]
    texts = [each.read_text() for each in (*PAGES, *ROOT.glob("examples/**/*.yaml"))]
    tags = re.findall(r"triton-lora-[-a-z]+:(\d+\.\d+\.\d+)", "".join(texts))
    package = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

    assert {package, *tags, *(each["appVersion"] for each in charts)} == {VERSION}
