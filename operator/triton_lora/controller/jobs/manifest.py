"""Builds a Job's manifest. A LoraAdapter contributes only the request, which is data."""

import json
from contextlib import suppress
from typing import Any

from triton_lora import NO_REPORTS
from triton_lora.api.addresses import parse_address
from triton_lora.api.model import Json, SecretRef, parse_duration
from triton_lora.controller.settings import Settings
from triton_lora.decide.actions import BuildNode, RunJob
from triton_lora.decide.build.job_status import QUEUE_LABEL
from triton_lora.decide.build.resources import GPU, given_resources, with_needs
from triton_lora.identity import jobs
from triton_lora.identity.jobs import BuildStep, ExportStep, Fetch, InspectStep, SnapshotStep
from triton_lora.identity.keys import short_fingerprint
from triton_lora.identity.labels import BASE_LABEL, JOB_LABEL, TEMPLATE_ANNOTATION

_SCRATCH = "/scratch"
_RESULT_FILE = "/dev/termination-log"
# Kubernetes waits 10, 20, 40 and 80 s between them, so five tries outlast a short outage.
_RETRIES = 4
_PODS_KEPT_SECONDS = 3600
_IMAGES_GROUP = 65532
# A mesh's plain sidecar never exits. Kubernetes stops a native one when our container has ended.
_NATIVE_SIDECARS = {
    "sidecar.istio.io/nativeSidecar": "true",
    "config.alpha.linkerd.io/proxy-enable-native-sidecar": "true",
}
# Without a memory limit, hf_xet would size these from the node's memory: 6 GB on one of 24.
_DOWNLOAD_BUFFERS = {
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_SIZE": "256mb",
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_PERFILE_SIZE": "256mb",
    "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_LIMIT": "512mb",
}


def job_manifest(run: RunJob, settings: Settings, *, on_openshift: bool = False) -> Json:
    step, build = run.request.step, run.base.spec.build
    labels = {JOB_LABEL: step.name, BASE_LABEL: run.base.name}
    ours = {
        "metadata": {"annotations": _NATIVE_SIDECARS},
        "spec": _pod(run, settings, on_openshift),
    }
    template = _merged(ours, build.pod_template or {})
    template = _merged(template, {"metadata": {"labels": dict(labels)}})
    if build.queue_name and isinstance(step, BuildStep):
        labels[QUEUE_LABEL] = build.queue_name
    _add_requests(template["spec"], run, is_queued=QUEUE_LABEL in labels)
    digest = short_fingerprint(json.dumps([labels, template], sort_keys=True))
    # The request is left out of the digest, since adapters that share an export send different
    # ones. The kubelet expands $(NAME) in a value, which would put a Secret into a user's address.
    request = json.dumps(run.request.to_json()).replace("$", "\\u0024")
    asking = {"name": "job", "env": _env({jobs.REQUEST_VARIABLE: request})}
    template = _merged(template, {"spec": {"containers": [asking]}})
    failure_rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {
            "action": "FailJob",
            "onExitCodes": {
                "containerName": "job",
                "operator": "In",
                "values": [jobs.REFUSED_EXIT_CODE],
            },
        },
    ]
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": run.name,
            "labels": labels,
            "annotations": {TEMPLATE_ANNOTATION: digest},
        },
        "spec": {
            "backoffLimit": _RETRIES,
            "podFailurePolicy": {"rules": failure_rules},
            "ttlSecondsAfterFinished": _PODS_KEPT_SECONDS,
            "template": template,
        },
    }


def _add_requests(pod: Json, run: RunJob, is_queued: bool) -> None:
    """Adds resource requests. Runs after the podTemplate, which may set limits or volumes."""
    # A podTemplate of the wrong shape goes on to the API server, which says what is wrong with it.
    with suppress(KeyError, TypeError, IndexError):
        container = pod["containers"][0]
        mounts = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}
        volumes = {each["name"]: each for each in pod["volumes"]}
        # Kueue never admits a Job that asks for a resource for which its queue has no quota.
        asks_disk = "emptyDir" in volumes[mounts[_SCRATCH]] and not is_queued
        container["resources"] = with_needs(container["resources"], run, asks_disk=asks_disk)


def _merged(ours: Any, theirs: Any, field: str = "") -> Any:
    """Maps merge by key and containers by name. In other lists, an item replaces its namesake."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _merged(ours.get(key), value, key) for key, value in theirs.items()}
    if isinstance(ours, list) and isinstance(theirs, list):
        if not all(isinstance(each, dict) for each in ours + theirs):
            return theirs
        items: dict[str, Any] = {}
        for each in ours + theirs:
            key = str(each.get("mountPath") or each.get("name") or each)
            items[key] = _merged(items.get(key), each) if field == "containers" else each
        return list(items.values())
    return theirs


def _pod(run: RunJob, settings: Settings, on_openshift: bool) -> Json:
    step, build = run.request.step, run.base.spec.build
    pod: Json = {
        "restartPolicy": "Never",
        # On the pod, so that the wait for a GPU does not count.
        "activeDeadlineSeconds": int(parse_duration(build.timeout).total_seconds()),
        "serviceAccountName": build.service_account_name or "default",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "tolerations": build.tolerations or [],
        "containers": [_container(run, settings)],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
    }
    if not isinstance(step, ExportStep | BuildStep):
        pod = _merged(pod, _source("source", step.fetch))
    if isinstance(step, InspectStep):
        if step.samples:
            pod = _merged(pod, _source("samples", step.samples))
        for number, each in enumerate(step.stack or ()):
            pod = _merged(pod, _source(jobs.stack_role(number), each.fetch))
    builds = step.packs if isinstance(step, InspectStep) else not isinstance(step, SnapshotStep)
    if build.cache_volume and builds:
        pod = _merged(pod, _volume(build.cache_volume.claim_name, jobs.CACHE_VARIABLE))
        pod["securityContext"]["fsGroupChangePolicy"] = "OnRootMismatch"
        # OpenShift gives each namespace a group, and refuses a pod that names another.
        if not on_openshift:
            pod["securityContext"]["fsGroup"] = _IMAGES_GROUP
    return dict(_merged(pod, _on_node(run.node, settings) if run.node else {}))


def _on_node(node: BuildNode, settings: Settings) -> Json:
    release = f"-{node.release}" if node.release else ""
    variables = {"TRITON_LORA_TENSORRT_RTX": "1"} if settings.tensorrt_rtx else {}
    image = node.image or settings.builder_image_of(node.backend) + release
    return {
        **({"runtimeClassName": node.runtime_class} if node.runtime_class else {}),
        "nodeSelector": node.node_selector,
        "tolerations": [{"key": GPU, "operator": "Exists"}],
        "containers": [{"name": "job", "image": image, "env": _env(variables)}],
    }


def _source(role: jobs.Role, fetch: Fetch) -> Json:
    secret = _secret(jobs.secret_prefix(role), fetch.access.secret_ref)
    pod = {"containers": [{"name": "job", "envFrom": secret}]}
    address = parse_address(fetch.source.uri)
    if address.scheme == "pvc":
        mount = _volume(address.root, jobs.volume_variable(role), readOnly=True)
        return dict(_merged(pod, mount))
    return pod


def _volume(claim: str, variable: str, **mode: bool) -> Json:
    # Named after the claim: a pod that lists one claim twice never starts.
    volume = f"claim-{short_fingerprint(claim)}"
    mount = {"name": volume, "mountPath": f"/{volume}", **mode}
    container = {"name": "job", "volumeMounts": [mount], "env": _env({variable: f"/{volume}"})}
    return {
        "volumes": [{"name": volume, "persistentVolumeClaim": {"claimName": claim, **mode}}],
        "containers": [container],
    }


def _container(run: RunJob, settings: Settings) -> Json:
    variables = {
        jobs.NAME_VARIABLE: run.name,
        "HOME": _SCRATCH,
        "TMPDIR": _SCRATCH,
        # torch looks the user's name up, and the pod's uid may have none.
        "USER": "builder",
        # A builder image of 0.2 does not set these itself.
        **NO_REPORTS,
        **_DOWNLOAD_BUFFERS,
    }
    return {
        "name": "job",
        "image": settings.builder_image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": ["triton-lora", "job", "--result-file", _RESULT_FILE],
        "terminationMessagePath": _RESULT_FILE,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "env": _env(variables),
        "envFrom": _secret(jobs.secret_prefix("store"), run.request.store.secret_ref),
        "resources": given_resources(run),
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": "scratch", "mountPath": _SCRATCH}],
    }


def _env(variables: dict[str, str]) -> list[Json]:
    return [{"name": name, "value": value} for name, value in variables.items()]


def _secret(prefix: str, secret: SecretRef | None) -> list[Json]:
    return [{"prefix": prefix, "secretRef": {"name": secret.name}}] if secret else []
