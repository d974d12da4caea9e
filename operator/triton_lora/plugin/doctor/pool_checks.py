"""Checks a pool. Whatever needs the pods' network is taken from the operator's report."""

from collections.abc import Iterator, Sequence

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.conditions import READY, Condition
from triton_lora.api.memory import format_size
from triton_lora.api.pool import PoolReplica, PoolSpec, TritonPool
from triton_lora.api.recipe import Backend
from triton_lora.backends.checks import BackendPool, Finding, Result, by_kind_of_pod, check_backend
from triton_lora.backends.registry import Defaults, rules_of
from triton_lora.decide.build.targets import awaits_label, present_targets
from triton_lora.decide.capacity.gpus import SERVING_ON_CPU
from triton_lora.decide.observation import PoolView, ReplicaView
from triton_lora.decide.ownership import STORE_TAKEN, TAKEN
from triton_lora.plugin.doctor.gpu_checks import check_gpus, prebuilt_engine
from triton_lora.plugin.doctor.pod_checks import check_pod
from triton_lora.plugin.surroundings import Fleet
from triton_lora.plugin.text import counted

_POD_CHECKS = ("control mode", "strict readiness", "model repository", "readiness probe")
# The Ready condition names a pool's first problem, and a failing store would come before these.
_STORE_IS_FINE = ("Serving", "Filling", "NoReplicas")
# What the operator's report shows of a pod's control mode.
_CONTROL = {"Ready": "Ready", SERVING_ON_CPU: "Ready", "WrongControlMode": "Misconfigured"}


def check_pool(
    fleet: Fleet,
    bases: Sequence[BaseModel],
    defaults: Defaults,
    operator_is_down: bool,
    adapters: Sequence[LoraAdapter] = (),
) -> list[Finding]:
    pool = fleet.pool
    is_current = pool.status.observed_generation == pool.metadata.generation
    is_reported = is_current and not operator_is_down
    reports = {each.pod: each for each in pool.status.replicas} if is_reported else {}
    ours = [each for each in bases if each.spec.pool == pool.name]
    backends = {each.spec.engine.backend or defaults.backend for each in ours}
    findings = [_report(pool, is_current), *_pods(fleet, reports)]
    for backend in sorted(backends):
        findings += _check_backend(fleet, backend, ours, defaults, adapters)
    if is_reported:
        findings += by_kind_of_pod((pod, _reach(each, pool)) for pod, each in reports.items())
        findings.append(_store(pool))
    else:
        message = "Only the operator can tell, and its report is not up to date."
        findings += [Finding(check, "unknown", message) for check in ("reachability", "store")]
    builds_engines = any(
        rules_of(each).needs_gpu and defaults.runtime_for(each) != "stand-in" for each in backends
    )
    findings += _gpus(fleet, builds_engines)
    return findings + check_gpus(fleet, ours, defaults.backend, adapters)


def _check_backend(
    fleet: Fleet,
    backend: Backend,
    bases: Sequence[BaseModel],
    defaults: Defaults,
    adapters: Sequence[LoraAdapter],
) -> list[Finding]:
    spec, revisions = fleet.pool.spec, [e for each in adapters for e in each.status.revisions]
    images = dict.fromkeys([*(e.image for e in present_targets(fleet.view())), *spec.prebuild_for])
    ranks = max(
        (prebuilt_engine(base, revisions) or base.spec.engine).tensor_parallelism or 1
        for base in bases
        if (base.spec.engine.backend or defaults.backend) == backend
    )
    pool = BackendPool(spec, fleet.pods or (), [*images], ranks, defaults.runtime_for(backend))
    return check_backend(backend, pool)


def _report(pool: TritonPool, is_current: bool) -> Finding:
    ready = pool.status.condition(READY)
    if not (is_current and ready):
        message = "The operator has not reported on the latest spec."
        fix = "If this lasts, see that the operator runs, and read its log."
        return Finding("status", "fail", message, fix)
    if ready.status == "True":
        return Finding("status", "pass", "The pool was last reported Ready.")
    return Finding(
        "status",
        "warning" if ready.reason == "Filling" else "fail",
        f"The pool is not Ready ({ready.reason}). {ready.message}",
    )


def _pods(fleet: Fleet, reports: dict[str, PoolReplica]) -> Iterator[Finding]:
    pool = fleet.pool
    if fleet.pods is None:
        message = f"You may not list the pods in {pool.namespace}."
        for check in ("pods", *_POD_CHECKS, "preStop hook"):
            yield Finding(check, "unknown", message)
        return
    selector = pool.spec.selector.query()
    if not fleet.pods:
        message, fix = f"No pod matches '{selector}'.", "Start Triton, or correct spec.selector."
        yield Finding("pods", "fail", message, fix)
        return
    yield Finding("pods", "pass", f"'{selector}' matches {counted(len(fleet.pods), 'pod')}.")
    states = {pod: _CONTROL.get(_cause(each, pool)) for pod, each in reports.items()}
    pods = {pod["metadata"]["name"]: pod for pod in fleet.pods}
    by_check: dict[str, list[tuple[str, Finding]]] = {}
    for name, pod in pods.items():
        for finding in check_pod(pod, pool.spec, states.get(name)):
            by_check.setdefault(finding.check, []).append((name, finding))
    for one_check in by_check.values():
        yield from by_kind_of_pod(one_check)


def _cause(report: PoolReplica, pool: TritonPool) -> str:
    """Returns the pod's state, or for a misconfigured pod the reason that the pool gives."""
    ready = pool.status.condition(READY)
    return ready.reason if ready and report.state == "Misconfigured" else report.state


def _reach(report: PoolReplica, pool: TritonPool) -> Finding:
    check, port = "reachability", pool.spec.grpc_port
    if report.state == "Starting":
        message = "Triton's container does not run: `kubectl describe pod` says why."
        return Finding(check, "unknown", message)
    if report.state == TAKEN:
        fix = "Change spec.selector, or delete one of the pools."
        return Finding(check, "fail", report.message or TAKEN, fix)
    if _cause(report, pool) in ("AccessRefused", "TlsFailed"):
        fix = "Make the pool's spec.tls and spec.restrictedApi fit Triton's flags."
        return Finding(check, "fail", report.message or "", fix)
    if report.state == "Misconfigured" and _cause(report, pool) not in _CONTROL:
        # The pool gives another problem's reason, so this pod may well refuse the operator.
        return Finding(
            check, "unknown", f"The pod is misconfigured. {report.message or ''}".strip()
        )
    if report.state == "Unreachable":
        return Finding(
            check,
            "fail",
            report.message or "The operator gets no answer.",
            f"Let the operator reach port {port}: check spec.grpcPort, spec.tls, network "
            "policies and the pod's log.",
        )
    if report.state == "Filling":
        message = f"The operator reaches Triton, which is not ready yet. {report.message or ''}"
        fix = "If this lasts, read the pool's Events and the status of those adapters."
        return Finding(check, "warning", message.strip(), fix)
    return Finding(check, "pass", f"The operator reaches port {port}.")


def _store(pool: TritonPool) -> Finding:
    ready, store = pool.status.condition(READY), pool.spec.store
    if ready and ready.reason == STORE_TAKEN:
        fix = "Give each pool a prefix of its own."
        return Finding("store", "fail", ready.message, fix)
    if ready and ready.reason in _STORE_IS_FINE:
        if blocked := pool.status.cleanup and pool.status.cleanup.blocked:
            message = f"The operator reads it, but collects nothing. {blocked.message}"
            fix = "`gc --dry-run` shows what is piling up."
            return Finding("store", "warning", message, fix)
        return Finding("store", "pass", f"The operator reads {store.uri}.")
    if ready is None or not _is_about_the_store(ready, pool.spec):
        message = "The operator reports another problem first: see the status above."
        return Finding("store", "unknown", message)
    keys = f"the Secret {store.secret_ref.name}" if store.secret_ref else "the operator's identity"
    fix = f"Check spec.store, and that {keys} may list the bucket and write below the prefix."
    return Finding("store", "fail", ready.message, fix)


def _is_about_the_store(ready: Condition, pool: PoolSpec) -> bool:
    # A missing Secret has the same reason whichever of the pool's Secrets it is.
    has_other_secrets = pool.sidecar or pool.restricted_api or pool.tls
    return ready.reason.startswith("Store" if has_other_secrets else ("Store", "Credentials"))


def _gpus(fleet: Fleet, builds_engines: bool) -> list[Finding]:
    view = fleet.view()
    replicas = [each for each in view.replicas if each.target]
    needs_gpu = builds_engines or fleet.asks_for_gpus
    if not replicas:
        return [Finding("GPU labels", "unknown", "No pod is on a node.")]
    if not needs_gpu and not any(each.target and each.target.gpu for each in replicas):
        message = "None is needed: no pod is seen to ask for a GPU, and no base for TensorRT."
        return [Finding("GPU labels", "pass", message)]
    return [
        *by_kind_of_pod((e.pod, _gpu_label(e, view, fleet, builds_engines)) for e in replicas),
        *by_kind_of_pod((e.pod, _budget(e, fleet)) for e in replicas),
    ]


def _gpu_label(replica: ReplicaView, pool: PoolView, fleet: Fleet, builds_engines: bool) -> Finding:
    check, label = "GPU labels", pool.resource.spec.targets.gpu_label
    assert replica.target
    if replica.target.gpu:
        return Finding(check, "pass", f"The GPU is {replica.target.gpu}.")
    waits = builds_engines and awaits_label(replica.target, pool)
    effect = "its builds wait" if waits else "an engine may be built on another type of GPU"
    cause = f"The node lacks the label {label}"
    fix = (
        "Install NVIDIA's GPU Feature Discovery, or set spec.targets.gpuLabel or spec.targets.gpu."
    )
    if not fleet.operator_reads_nodes:
        cause, fix = "The operator may not read nodes", "Set spec.targets.gpu."
    result: Result = "fail" if builds_engines else "warning"
    return Finding(check, result, f"{cause}, so {effect}.", fix)


def _budget(replica: ReplicaView, fleet: Fleet) -> Finding:
    check = "memory budget"
    if replica.budget is not None:
        return Finding(check, "pass", f"Adapters may take {format_size(replica.budget)} of a pod.")
    if not fleet.operator_reads_nodes:
        message = "The pool sets none, and the operator may not read nodes."
        fix = "Set spec.memoryBudgets."
        return Finding(check, "warning", message, fix)
    if fleet.node_labels is None:
        message = "The pool sets none, and you may not read the nodes' labels."
        return Finding(check, "unknown", message)
    message = "There is none, so one adapter too many can run the GPU out of memory."
    fix = "Set spec.memoryBudgets, or give the node the label nvidia.com/gpu.memory."
    return Finding(check, "warning", message, fix)
