"""Times one change to an adapter on the sandbox, and says where the time went."""

import asyncio
import re
import shutil
import time
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import safetensors.numpy

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.commands import annotation_of
from triton_lora.api.model import Json
from triton_lora.kube.client import JOBS, PODS, Kind, Kube
from triton_lora.sandbox.session import Session, condition, has_settled, holds, manifest

Span = tuple[float, float]
_ADAPTERS = Kind.of(LoraAdapter)
_LOAD = re.compile(
    r"^I(\d{4} [\d:.]+) .*\"(loading: |successfully loaded ')([-\w]+(?:--|-factors-|-head-)\w+)",
    re.M,
)


@dataclass(frozen=True)
class Timeline:
    total: float
    """From before the write to the API server until a watch shows Ready for that spec."""
    jobs: float
    """From each Job's creation until its pod has ended."""
    loads: float
    """While any Triton is loading a revision, by its own log. Aliases count as the operator's."""

    @property
    def operator(self) -> float:
        return self.total - self.jobs - self.loads


def variant(adapter: Path, number: int) -> Path:
    """Other bytes, so that nothing is found in the store."""
    folder = shutil.copytree(adapter, adapter.with_name(f"variant-{number}"))
    (weights,) = folder.glob("*.safetensors")
    tensors = safetensors.numpy.load_file(weights)
    factor = 1 + number / 50
    changed = {k: v * factor if "lora_B" in k else v.copy() for k, v in tensors.items()}
    safetensors.numpy.save_file(changed, weights)
    return folder


def serve_first(session: Session, base: Json, name: str, uri: str, **more: str) -> None:
    """Pays for the base's snapshot and export, which further adapters share."""
    spec = {"baseModel": base["metadata"]["name"], "source": {"uri": uri}, **more}
    session.kubectl.apply(base, manifest("LoraAdapter", name, **spec))
    _require_ready(next(filter(has_settled, session.watch(f"lora/{name}", 900))))


def _require_ready(adapter: Json) -> None:
    if not holds(adapter, "Ready"):
        raise SystemExit(condition(adapter, "Ready")["message"])


def time_change(session: Session, name: str, uri: str) -> Timeline:
    (start, end), jobs = asyncio.run(_change(session, name, uri))
    loads = [span for span in _loads(session) if start < span[0] < end]
    return Timeline(end - start, _covered(jobs), _covered(loads))


async def _change(session: Session, name: str, uri: str) -> tuple[Span, list[Span]]:
    kube = await Kube.connect(str(session.state.kubeconfig))
    earlier = {job["metadata"]["name"] for job in await kube.list(JOBS, "default")}
    created: dict[str, float] = {}
    ended: dict[str, float] = {}

    async def watch_jobs() -> None:
        async for event in kube.watch(JOBS):
            created.setdefault(event["object"]["metadata"]["name"], time.time())

    async def watch_pods() -> None:
        async for event in kube.watch(PODS):
            pod = event["object"]
            if pod["status"]["phase"] == "Succeeded":
                ended.setdefault(pod["metadata"]["labels"].get("job-name"), time.time())

    watches = [asyncio.create_task(watch()) for watch in (watch_jobs, watch_pods)]
    async with aclosing(kube.watch(_ADAPTERS)) as events:
        await anext(events)
        start = time.time()
        patched = await kube.patch(_ADAPTERS, "default", name, {"spec": {"source": {"uri": uri}}})
        async for event in events:
            adapter = event["object"]
            same = (
                adapter["metadata"][key] == patched["metadata"][key]
                for key in ("uid", "generation")
            )
            if all(same) and has_settled(adapter):
                break
    end = time.time()
    for watch in watches:
        watch.cancel()
    await kube.close()
    _require_ready(adapter)
    return (start, end), [(created[job], ended[job]) for job in created.keys() - earlier]


def time_abort(session: Session, name: str, uri: str) -> float:
    """Takes `uri` to all replicas, aborts it, and waits until status has read the old one back."""
    return asyncio.run(_abort(session, name, uri))


async def _abort(session: Session, name: str, uri: str) -> float:
    kube = await Kube.connect(str(session.state.kubeconfig))
    steps = [{"replicas": "100%"}, {"pause": {}}]
    async with aclosing(kube.watch(_ADAPTERS)) as events:
        change = {"spec": {"source": {"uri": uri}, "rollout": {"steps": steps}}}
        await kube.patch(_ADAPTERS, "default", name, change)
        async for event in events:
            if condition(event["object"], "Ready").get("reason") == "Paused":
                break
        status, start = event["object"]["status"], time.time()
        abort = {"annotations": {annotation_of("abort"): status["target"]}}
        await kube.patch(_ADAPTERS, "default", name, {"metadata": abort})
        async for event in events:
            replicas = event["object"]["status"]["replicas"]
            if {each.get("revision") for each in replicas} == {status["serving"]}:
                break
    seconds = time.time() - start
    await kube.patch(_ADAPTERS, "default", name, {"spec": {"rollout": {"steps": None}}})
    await kube.close()
    return seconds


def _loads(session: Session) -> list[Span]:
    spans, year = [], datetime.now(UTC).year
    for pod in session.ready_replicas():
        began = {}
        for stamp, step, model in _LOAD.findall(session.kubectl("logs", pod)):
            moment = datetime.strptime(f"{year}{stamp}+0000", "%Y%m%d %H:%M:%S.%f%z").timestamp()
            if step.startswith("loading"):
                began[model] = moment
            else:
                spans.append((began[model], moment))
    return spans


def _covered(spans: list[Span]) -> float:
    """Time that two spans share counts once."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
