"""The Job for a step. Nothing in it comes from a LoraAdapter but the request, which is data."""

import json

from triton_lora.api.addresses import parse_address
from triton_lora.api.model import GROUP, Json, SecretRef
from triton_lora.artifacts import jobs
from triton_lora.artifacts.jobs import BuildStep, InspectStep, SnapshotStep
from triton_lora.controller.pods import GPU_LABEL, JOB_LABEL
from triton_lora.controller.settings import Settings
from triton_lora.decide.actions import RunJob

_GPU = "nvidia.com/gpu"
_SCRATCH = "/scratch"
_VOLUME = "/source"
_RESULT_FILE = "/dev/termination-log"
# Kubernetes waits 10, 20, 40 and 80 s between them, so five tries outlast a short outage.
_RETRIES = 4
_LOGS_KEPT_SECONDS = 3600
# On the pod, where it counts from the start and not from the wait for a GPU.
_DEADLINE_SECONDS = 4 * 3600


def job_manifest(run: RunJob, settings: Settings) -> Json:
    labels = {JOB_LABEL: run.request.step.name, f"{GROUP}/base-model": run.base.name}
    failure_rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
        {
            "action": "FailJob",
            "onExitCodes": {"operator": "In", "values": [jobs.REFUSED_EXIT_CODE]},
        },
    ]
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": run.name, "labels": dict(labels)},
        "spec": {
            "backoffLimit": _RETRIES,
            "podFailurePolicy": {"rules": failure_rules},
            "ttlSecondsAfterFinished": _LOGS_KEPT_SECONDS,
            "template": {"metadata": {"labels": labels}, "spec": _pod(run, settings)},
        },
    }


def _pod(run: RunJob, settings: Settings) -> Json:
    step, container = run.request.step, _container(run, settings)
    pod: Json = {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": _DEADLINE_SECONDS,
        "serviceAccountName": run.base.spec.build.service_account_name or "default",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
    }
    if isinstance(step, SnapshotStep | InspectStep):
        container["envFrom"] += _secret(jobs.SOURCE_SECRET_PREFIX, step.fetch.access.secret_ref)
        address = parse_address(step.fetch.source.uri)
        if address.scheme == "pvc":
            claim = {"claimName": address.root, "readOnly": True}
            pod["volumes"].append({"name": "source", "persistentVolumeClaim": claim})
            container["volumeMounts"].append(
                {"name": "source", "mountPath": _VOLUME, "readOnly": True}
            )
            container["env"].append({"name": jobs.SOURCE_VOLUME_VARIABLE, "value": _VOLUME})
    if isinstance(step, BuildStep) and step.recipe.engine.backend == "tensorrt":
        container["image"] = settings.tensorrt_image
        container["resources"]["limits"] = {_GPU: 1}
        pod["tolerations"] = [{"key": _GPU, "operator": "Exists"}]
        if step.target.gpu:
            pod["nodeSelector"] = {GPU_LABEL: step.target.gpu}
        if step.target.runtime == "tensorrt-rtx":
            container["env"].append({"name": "TRITON_LORA_TENSORRT_RTX", "value": "1"})
    return pod


def _container(run: RunJob, settings: Settings) -> Json:
    # The kubelet expands $(NAME) in a value, which would put a Secret into a user's address.
    request = json.dumps(run.request.to_json()).replace("$", "\\u0024")
    environment = {jobs.REQUEST_VARIABLE: request, "HOME": _SCRATCH, "TMPDIR": _SCRATCH}
    # torch looks the user's name up, and the pod's uid may have none.
    environment["USER"] = "builder"
    environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
    return {
        "name": "job",
        "image": settings.builder_image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": ["triton-lora", "job", "--result-file", _RESULT_FILE],
        "terminationMessagePath": _RESULT_FILE,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "env": [{"name": name, "value": value} for name, value in environment.items()],
        "envFrom": _secret(jobs.STORE_SECRET_PREFIX, run.request.store.secret_ref),
        "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": "scratch", "mountPath": _SCRATCH}],
    }


def _secret(prefix: str, secret: SecretRef | None) -> list[Json]:
    return [{"prefix": prefix, "secretRef": {"name": secret.name}}] if secret else []
