"""A Job's requests and limits. docs/guides/jobs.md has the measurements behind the factors."""

import math

from triton_lora.api.base_model import BaseModel, Snapshot
from triton_lora.api.build import Resources
from triton_lora.api.model import Json
from triton_lora.api.recipe import Recipe
from triton_lora.backends.interface import JobSize
from triton_lora.backends.registry import rules_of
from triton_lora.decide.actions import RunJob
from triton_lora.identity.jobs import BuildStep, ExportStep, InspectStep, SnapshotStep, Step
from triton_lora.identity.parts import is_packing

GIB = 2**30
# For the interpreter, its libraries and transfer buffers; on disk, for the adapter.
_LEAST = GIB
# What a first snapshot Job may download. For more, it reports the size and a second one runs.
FIRST_ROOM = GIB
# For each parameter and rank. SDXL has a factor's value for 1,000 parameters, held in two copies.
_PACKING_BYTES = 8 / 1000
_HALVES = ("fp16", "bf16")
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz")
GPU = "nvidia.com/gpu"
_DISK = "ephemeral-storage"
_MIB = 2**20


def job_size(step: Step, base: BaseModel) -> JobSize:
    memory, disk = _beyond_least(step, base)
    return JobSize(_LEAST + int(memory), _LEAST + int(disk))


def holds_model(step: Step) -> bool:
    """Whether the Job holds the whole model in memory. The others stream what they read."""
    return isinstance(step, ExportStep | BuildStep) and not is_packing(step.recipe)


def _beyond_least(step: Step, base: BaseModel) -> tuple[float, float]:
    if isinstance(step, SnapshotStep):
        # An archive lies beside what it unpacks to.
        return 0, (step.room or 0) * (2 if _may_be_archive(step) else 1)
    if isinstance(step, InspectStep) and not step.packs:
        return 0, 0
    asked = step if isinstance(step, InspectStep) else step.recipe
    snapshot, rules = _snapshot(base, asked.base), rules_of(asked.engine.backend)
    # A prebuilt engine stays in the store.
    if snapshot is None or (isinstance(asked, Recipe) and asked.fit.prebuilt):
        return 0, 0
    parameters, files = snapshot.parameters or 0, snapshot.size or 0
    # What many Jobs download lies on the cache volume, where there is one.
    downloaded = 0 if base.spec.build.cache_volume else 1
    full, half = 4 * parameters, 2 * parameters
    # A 16-bit export keeps the fp32 graph as well, for the probes.
    served, graphs = (half, full + half) if asked.engine.precision in _HALVES else (full, full)
    # A graph holds a tied embedding twice.
    export = 1.25 * graphs
    if isinstance(step, ExportStep):
        # These have no embedding that a load would hold twice.
        is_lean = step.recipe.fit.task == "diffusion-transformer"
        return 1.25 * full if is_lean else full + graphs, downloaded * files + export
    memory, disk = rules.build_size(full, served)
    if not holds_model(step):
        factors = parameters * (asked.engine.lora.max_rank if asked.engine.lora else 0)
        memory = rules.packing_size(full) if rules.generates_text else factors * _PACKING_BYTES
        disk = 0
    return memory, disk + downloaded * (files if rules.generates_text else export)


def _may_be_archive(step: SnapshotStep) -> bool:
    uri = step.fetch.source.uri
    return uri.startswith(("https://", "oci://")) or uri.endswith(_ARCHIVES)


def _snapshot(base: BaseModel, digest: str) -> Snapshot | None:
    """Returns the snapshot of that digest. If status has dropped it, the newest is a fair guess."""
    sized = [each for each in base.status.snapshots if each.size]
    own = (each for each in sized if digest in (each.digest, each.completed_from))
    return next(own, sized[0] if sized else None)


def given_resources(run: RunJob) -> Json:
    on_gpu = run.node is not None and run.node.needs_gpu

    def applies(name: str) -> bool:
        if name.startswith("nvidia.com/"):
            return on_gpu
        # A name with a domain is a device.
        return "/" not in name or holds_model(run.request.step)

    given = run.base.spec.build.resources or Resources()
    requests, limits = (
        {name: size for name, size in part.items() if applies(name)}
        for part in (given.requests, given.limits)
    )
    if on_gpu and not any(name.startswith("nvidia.com/") for name in limits):
        limits[GPU] = 1
    return {"requests": requests, "limits": limits}


def with_needs(resources: Json, run: RunJob, *, asks_disk: bool) -> Json:
    needs = job_size(run.request.step, run.base)
    usual = {"cpu": "500m", "memory": _quantity(needs.memory)}
    if asks_disk:
        usual[_DISK] = _quantity(needs.disk)
    # Kubernetes takes a limit for the request, and refuses a request above the limit.
    usual = {name: size for name, size in usual.items() if name not in resources["limits"]}
    return resources | {"requests": usual | resources["requests"]}


def _quantity(size: float) -> str:
    return f"{math.ceil(size / _MIB)}Mi"
