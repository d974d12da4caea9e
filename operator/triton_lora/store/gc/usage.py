"""Reads from the API server who uses a store."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TypeVar

from pydantic import ValidationError

from triton_lora.api.adapter import LoraAdapter
from triton_lora.api.base_model import BaseModel
from triton_lora.api.model import GROUP, Json
from triton_lora.api.pool import TritonPool
from triton_lora.api.resource import Resource
from triton_lora.decide.build.job_status import job_end
from triton_lora.errors import Refusal
from triton_lora.identity.jobs import REQUEST_VARIABLE, JobRequest
from triton_lora.identity.labels import JOB_LABEL
from triton_lora.kube.client import JOBS, Kind, Kube
from triton_lora.store.gc.keep import JobUse, Loaded, Usage

R = TypeVar("R", bound=Resource)

_CLAIM = f"claims.{GROUP}/"


async def read_usage(
    kube: Kube, pool: TritonPool, namespaces: Iterable[str], loaded: Loaded
) -> Usage:
    """Reads all users or raises, since the files of one that is left out would be removed."""

    async def listed(kind: type[R]) -> list[R]:
        return [
            kind.model_validate(each)
            for name in namespaces
            async for page in kube.pages(Kind.of(kind), name)
            for each in page
        ]

    try:
        # Jobs first: when one ends, the files that it used move to its owner's status.
        jobs = _uses([job for name in namespaces for job in await kube.list(JOBS, name, JOB_LABEL)])
        pools, bases = await listed(TritonPool), await listed(BaseModel)
        return Usage(pool, pools, bases, await listed(LoraAdapter), jobs, loaded)
    except ValidationError as error:
        message = (
            f"A {error.title} cannot be read, so the files that it uses are unknown: use the "
            "release that wrote it."
        )
        raise Refusal("UsageUnknown", message) from error


def _uses(jobs: Sequence[Json]) -> list[JobUse]:
    uses = []
    for job in jobs:
        metadata = job["metadata"]
        requests = (
            variable.get("value", "")
            for container in job["spec"]["template"]["spec"]["containers"]
            for variable in container.get("env", [])
            if variable["name"] == REQUEST_VARIABLE
        )
        if request := next(requests, None):
            labels = metadata["labels"].items()
            uses.append(
                JobUse(
                    metadata["name"],
                    JobRequest.model_validate_json(request),
                    datetime.fromisoformat(metadata["creationTimestamp"]),
                    ended=job_end(job) is not None,
                    claims={k.removeprefix(_CLAIM): v for k, v in labels if k.startswith(_CLAIM)},
                )
            )
    return uses
