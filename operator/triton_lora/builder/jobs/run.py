"""A Job's process: reads the request, runs its step, and leaves the result for the operator."""

import json
import logging
import os
import tempfile
from pathlib import Path

from triton_lora.api.conditions import Failure
from triton_lora.artifacts import jobs
from triton_lora.artifacts.jobs import JobRequest, JobResult
from triton_lora.builder.jobs import steps
from triton_lora.builder.jobs.credentials import store_connection
from triton_lora.clients.model_store import ModelStore
from triton_lora.errors import Refusal, TritonLoraError

log = logging.getLogger(__name__)


def run_job(result_file: Path) -> int:
    """Returns the exit code, by which Kubernetes knows whether to try again."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
    logging.getLogger("triton_lora").setLevel(logging.INFO)
    try:
        result, code = _run(os.environ[jobs.REQUEST_VARIABLE]), 0
        log.info("Done")
    except TritonLoraError as error:
        log.error("%s: %s", error.reason, error.message)
        result = JobResult(failure=Failure(reason=error.reason, message=error.message))
        code = jobs.REFUSED_EXIT_CODE if isinstance(error, Refusal) else 1
    result_file.write_bytes(encode_result(result))
    return code


def encode_result(result: JobResult) -> bytes:
    """Shortens the prose until it fits: cut off by the kubelet, it would no longer be JSON."""
    while len(data := json.dumps(result.to_json()).encode()) > jobs.RESULT_BYTES:
        if failure := result.failure:
            shorter = failure.message[: len(failure.message) * 3 // 4] + "..."
            result = JobResult(failure=Failure(reason=failure.reason, message=shorter))
        elif result.notes:
            result = result.model_copy(update={"notes": result.notes[:-1]})
        else:
            result = result.model_copy(update={"resolved": (result.resolved or "")[:256]})
    return data


def _run(text: str) -> JobResult:
    if (version := json.loads(text)["format"]) > jobs.JOB_FORMAT:
        raise Refusal(
            "BuilderTooOld",
            f"The builder image does not know request format {version}: use the image of the "
            "same release as the operator.",
        )
    request = JobRequest.model_validate_json(text)
    store = ModelStore(request.store.uri, store_connection(request.store))
    with tempfile.TemporaryDirectory() as scratch:
        shop = steps.Workshop(request.store, store, Path(scratch))
        match request.step:
            case jobs.SnapshotStep() as step:
                return steps.snapshot(step, shop)
            case jobs.InspectStep() as step:
                return steps.inspect(step, shop)
            case jobs.ExportStep() as step:
                return steps.export(step, shop)
            case jobs.BuildStep() as step:
                return steps.build(step, shop)
