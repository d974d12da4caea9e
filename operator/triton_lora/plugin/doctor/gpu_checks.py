"""Whether Triton can use its GPU, and whether one is left for the builds."""

import re
from collections import Counter
from collections.abc import Sequence

from triton_lora.api.adapter import LoraAdapter, Revision
from triton_lora.api.base_model import BaseModel
from triton_lora.api.build import BuildSpec
from triton_lora.api.containers import CommandLine, gpus_of, triton_container
from triton_lora.api.memory import format_size
from triton_lora.api.model import Json
from triton_lora.api.recipe import Backend, PrebuiltEngine, Target
from triton_lora.backends.checks import Finding, Result, by_kind_of_pod, hidden
from triton_lora.backends.registry import rules_of
from triton_lora.backends.releases import llm_release_of, release_of
from triton_lora.decide.build.resources import GPU
from triton_lora.decide.build.targets import build_node, present_targets
from triton_lora.identity.labels import JOB_LABEL
from triton_lora.plugin.surroundings import Fleet, GpuSurvey

_DEFAULT_CUDA_POOL = 64 * 2**20
_DRIVER_LABELS = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")
# The first releases with CUDA 13, which needs the driver R580. CUDA 12 runs from R525 on.
_CUDA_13, _CUDA_13_FOR_LLMS = "25.08", "25.12"


def check_gpus(
    fleet: Fleet, bases: Sequence[BaseModel], default: Backend, adapters: Sequence[LoraAdapter]
) -> list[Finding]:
    if (survey := fleet.gpus) is None:
        return []
    port = fleet.pool.spec.grpc_port
    pods = {
        e["metadata"]["name"]: e for e in fleet.pods or () if gpus_of(triton_container(e, port))
    }
    ready = {each.pod for each in fleet.pool.status.replicas if each.state == "Ready"}
    # The operator reads back where Triton has put a model, so such a pod does use its GPU.
    proven = ready & {e.pod for each in adapters for e in each.status.replicas if e.revision}
    findings = [
        *by_kind_of_pod((n, _driver(e, fleet, n in proven)) for n, e in pods.items()),
        *by_kind_of_pod((n, _runtime_class(e, survey, n in proven)) for n, e in pods.items()),
    ]
    if size := _largest_factors(fleet, adapters):
        findings += by_kind_of_pod(
            (name, _cuda_pool(triton_container(pod, port), size)) for name, pod in pods.items()
        )
    waiting = [pod for pod in pods.values() if not pod["spec"].get("nodeName")]
    builds = _builds_on_gpu(fleet, bases, default, adapters)
    return findings + list(dict.fromkeys(_build_gpu(*e, fleet, survey, waiting) for e in builds))


def _largest_factors(fleet: Fleet, adapters: Sequence[LoraAdapter]) -> int:
    """Returns the most bytes of factors that one batch sends to an engine."""
    ours = (
        e for each in adapters if each.status.pool == fleet.pool.name for e in each.status.revisions
    )
    builds = (build for each in ours if each.recipe.takes_factors for build in each.builds)
    return max((e.device_memory.buffers for e in builds if e.device_memory), default=0)


def _cuda_pool(container: Json, factors: int) -> Finding:
    check, flag = "CUDA pool", "--cuda-memory-pool-byte-size"
    given = CommandLine.of(container).values(flag)
    if given is None or not all(re.fullmatch("[0-9]+:[0-9]+", each) for each in given):
        return hidden(check, flag)
    sizes = {int(gpu): int(size) for gpu, size in (each.split(":") for each in given)}
    size = min(
        sizes.get(gpu, _DEFAULT_CUDA_POOL) for gpu in range(sum(gpus_of(container).values()))
    )
    # One batch runs while the next one waits.
    needed = 2 * factors
    message = f"It has {format_size(size)}, and two batches' factors take {format_size(needed)}."
    if size >= needed:
        return Finding(check, "pass", message)
    fix = f"Raise the chart's cudaPoolMiB, or start Triton with {flag}=0:{needed} for each GPU."
    return Finding(check, "warning", f"{message} The rest goes through host memory.", fix)


def _builds_on_gpu(
    fleet: Fleet, bases: Sequence[BaseModel], default: Backend, adapters: Sequence[LoraAdapter]
) -> list[tuple[Backend, BuildSpec | None]]:
    """Returns the backend and settings of each base whose builds take a GPU.

    A pool without bases is checked for the default backend, with None for the settings.
    """
    spec, revisions = fleet.pool.spec, [e for each in adapters for e in each.status.revisions]
    images = {triton_container(pod, spec.grpc_port)["image"] for pod in fleet.pods or ()}

    def takes_gpu(backend: Backend) -> bool:
        rules = rules_of(backend)
        return any(rules.builds_on_gpu(rules.target(Target(image=e), spec)) for e in images)

    builds: list[tuple[Backend, BuildSpec | None]] = [
        (base.spec.engine.backend or default, base.spec.build)
        for base in bases
        if not prebuilt_engine(base, revisions)
    ]
    return [each for each in (builds if bases else [(default, None)]) if takes_gpu(each[0])]


def prebuilt_engine(base: BaseModel, revisions: Sequence[Revision]) -> PrebuiltEngine | None:
    """Returns the engine that the base is, if an adapter's inspection has shown it to be one."""
    digests = [each.digest for each in base.status.snapshots[:1]]
    fits = (each.recipe.fit for each in revisions if each.recipe.base in digests)
    return next((each.prebuilt for each in fits if each.prebuilt), None)


def _driver(pod: Json, fleet: Fleet, is_proven: bool) -> Finding:
    check, container = "driver", triton_container(pod, fleet.pool.spec.grpc_port)
    if is_proven:
        return Finding(check, "pass", "Triton has loaded a model with it.")
    image, labels = container["image"], fleet.labels_at(pod)
    if (release := llm_release_of(image)) is None:
        message = f"The tag of {image} names no release, so the driver that it needs is not known."
        return Finding(check, "unknown", message)
    floor = 580 if release >= (_CUDA_13 if release_of(image) else _CUDA_13_FOR_LLMS) else 525
    needs = f"Release {release} needs R{floor} or later"
    found = next((labels[e] for e in _DRIVER_LABELS if labels.get(e, "").isdecimal()), None)
    if found is None:
        message = f"{needs}. No node label tells the version: run nvidia-smi in the pod."
        return Finding(check, "unknown", message)
    message = f"{needs}, and the node has R{found}."
    if int(found) >= floor:
        return Finding(check, "pass", message)
    paths = (e.get("value", "") for e in container.get("env", []) if e["name"] == "LD_LIBRARY_PATH")
    settings = (*paths, *container.get("command", []))
    result: Result = "warning" if any("compat" in each for each in settings) else "fail"
    fix = "Upgrade the driver, or take an older Triton image."
    return Finding(check, result, message, fix)


def _runtime_class(pod: Json, survey: GpuSurvey, is_proven: bool) -> Finding:
    check, name = "runtime class", pod["spec"].get("runtimeClassName")
    if name and survey.runtime_classes is not None and name not in survey.runtime_classes:
        message = f"The RuntimeClass {name} does not exist, so no new pod or build can start."
        fix = "Create it, or correct the pods' runtimeClassName."
        return Finding(check, "fail", message, fix)
    if name:
        return Finding(check, "pass", f"Triton and its builds use {name}.")
    if not is_proven and survey.runtime_classes is None:
        message = "The pod names none, and you may not list the RuntimeClasses."
        return Finding(check, "unknown", message)
    if is_proven or "nvidia" not in (survey.runtime_classes or ()):
        return Finding(check, "pass", "The node's default runtime is used.")
    return Finding(
        check,
        "warning",
        "The cluster has the RuntimeClass nvidia, and the pod does not name it. Unless "
        "that is the node's default, neither Triton nor a build sees a GPU.",
        "Set the pods' runtimeClassName to nvidia.",
    )


def _build_gpu(
    backend: Backend, given: BuildSpec | None, fleet: Fleet, survey: GpuSurvey, waiting: list[Json]
) -> Finding:
    check, build = "GPU for builds", given or BuildSpec()
    if survey.nodes is None or survey.pods is None:
        message = "You may not list the cluster's nodes and pods, so free GPUs cannot be counted."
        return Finding(check, "unknown", message)
    wanted = gpus_of({"resources": build.resources and build.resources.to_json()}) or {GPU: 1}
    resource, count = next(iter(wanted.items()))
    template = (build.pod_template or {}).get("spec", {})
    tolerations = [{"key": GPU}, *(build.tolerations or ()), *template.get("tolerations", ())]
    taken = Counter[str]()
    for pod in survey.pods:
        # A build gives its GPU back.
        if JOB_LABEL not in pod["metadata"].get("labels", {}):
            taken[pod["spec"].get("nodeName", "")] += _takes(pod, resource)
    view = fleet.view()
    selectors = [build_node(each, view, backend).node_selector for each in present_targets(view)]
    for selector in selectors or [{}]:
        labels = {**selector, **template.get("nodeSelector", {})}
        free = [
            _offers(node, resource) - taken[node["metadata"]["name"]]
            for node in survey.nodes
            if _admits(node, labels, tolerations)
        ]
        # Triton's own waiting pods take the next free ones.
        spare = sum(max(each, 0) for each in free) - sum(_takes(e, resource) for e in waiting)
        if min(max(free, default=0), spare) < count:
            where = "".join(f" with {key}={value}" for key, value in labels.items())
            return Finding(
                check,
                "fail" if given else "warning",
                f"No node{where} has {count} {resource} free, so TensorRT builds stay "
                "Queued unless an autoscaler adds a node.",
                "Run one Triton replica fewer, add or time-slice a GPU, or use the onnxruntime "
                "backend. For a MIG slice or a tainted node, set the BaseModel's build.resources "
                "or build.tolerations.",
            )
    return Finding(check, "pass", f"A node has {count} {resource} free.")


def _takes(pod: Json, resource: str) -> int:
    return sum(gpus_of(each).get(resource, 0) for each in pod["spec"]["containers"])


def _offers(node: Json, resource: str) -> int:
    allocatable = node.get("status", {}).get("allocatable")
    return gpus_of({"resources": {"limits": allocatable}}).get(resource, 0)


def _admits(node: Json, labels: Json, tolerations: Sequence[Json]) -> bool:
    spec = node.get("spec", {})

    def is_tolerated(taint: Json) -> bool:
        keys = (each.get("key") or taint["key"] for each in tolerations)
        return taint["effect"] == "PreferNoSchedule" or taint["key"] in keys

    has_labels = labels.items() <= node["metadata"].get("labels", {}).items()
    is_open = not spec.get("unschedulable") and all(map(is_tolerated, spec.get("taints", ())))
    return has_labels and is_open
