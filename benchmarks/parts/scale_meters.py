"""What the sandbox's operator has used so far, as the kernel and each server count it."""

import asyncio
import base64
import hmac
import json
import time
from dataclasses import astuple, dataclass

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.parts.scale_fleet import NAMESPACE, Fleet
from tests.e2e.processes import process_of
from triton_lora.kube.client import PODS, Kube
from triton_lora.sandbox.state import SandboxState

_NAME = "triton-lora-operator"


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    reconciles: int
    api_writes: int
    """All but the Lease's renewals."""
    store_requests: int
    triton_calls: int

    def __sub__(self, earlier: "Usage") -> "Usage":
        return Usage(*(a - b for a, b in zip(astuple(self), astuple(earlier), strict=True)))


class Operator:
    def __init__(self, state: SandboxState, kube: Kube, fleet: Fleet) -> None:
        self._state, self._kube, self._fleet = state, kube, fleet
        self._process: psutil.Process | None = None
        self._host = ""

    async def stop(self) -> None:
        await self._fleet.kubectl("scale", f"deployment/{_NAME}", "--replicas=0")
        await self._fleet.kubectl("delete", "pod", f"--selector=app.kubernetes.io/name={_NAME}")
        self._process = None

    async def start(self) -> float:
        """Returns when its process began."""
        await self._fleet.kubectl("scale", f"deployment/{_NAME}", "--replicas=1")
        async with asyncio.timeout(60):
            while self._process is None:
                await asyncio.sleep(0.2)
                for pod in await self._kube.list(
                    PODS, NAMESPACE, f"app.kubernetes.io/name={_NAME}"
                ):
                    if host := pod["status"].get("podIP"):
                        self._process, self._host = process_of(self._state, pod), host
        return self._process.create_time()

    def mebibytes(self) -> tuple[float, float]:
        """Resident now, and at most."""
        with open(f"/proc/{self._process.pid}/status") as lines:
            fields = dict(line.split(":", 1) for line in lines)
        return tuple(int(fields[name].split()[0]) / 1024 for name in ("VmRSS", "VmHWM"))

    async def metrics(self) -> dict[str, float]:
        return await _totals(f"http://{self._host}:8479/metrics", {})

    async def usage(self) -> Usage:
        store = await _totals(
            f"{self._state.url('s3')}/minio/metrics/v3/api/requests",
            {"Authorization": f"Bearer {_metrics_token(self._state)}"},
        )
        audit = self._state.logs.glob("audit*.log")
        reconciles = (await self.metrics())["triton_lora_passes_total"] if self._process else 0
        return Usage(
            cpu_seconds=sum(self._process.cpu_times()[:2]) if self._process else 0,
            reconciles=int(reconciles),
            api_writes=sum(path.read_bytes().count(b"\n") for path in audit),
            store_requests=int(store["minio_api_requests_total"]),
            triton_calls=sum(service.calls for service in self._fleet.services.values()),
        )


async def _totals(url: str, headers: dict[str, str]) -> dict[str, float]:
    """Each Prometheus metric, summed over its labels."""
    async with aiohttp.request("GET", url, headers=headers, raise_for_status=True) as answer:
        families = text_string_to_metric_families(await answer.text())
    totals: dict[str, float] = {}
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def _metrics_token(state: SandboxState) -> str:
    """The JWT that `mc admin prometheus generate` makes of MinIO's keys."""

    def encoded(data: bytes) -> bytes:
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    claims = {"iss": "prometheus", "sub": state.s3.access_key_id, "exp": int(time.time()) + 60}
    parts = ({"alg": "HS512", "typ": "JWT"}, claims)
    body = b".".join(encoded(json.dumps(part).encode()) for part in parts)
    return (body + b"." + encoded(hmac.digest(state.s3_secret.encode(), body, "sha512"))).decode()
