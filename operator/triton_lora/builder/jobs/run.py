"""A Job's process: reads the request, runs its step, and leaves the result for the operator."""

import json
import logging
import os
import secrets
import signal
import tempfile
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from triton_lora.api.conditions import Failure
from triton_lora.builder.jobs import steps
from triton_lora.builder.jobs.context import JobContext
from triton_lora.builder.jobs.credentials import store_connection
from triton_lora.builder.jobs.logs import FORMAT, StoredLog
from triton_lora.errors import Outage, Refusal, TritonLoraError
from triton_lora.identity import jobs
from triton_lora.identity.jobs import JobRequest, JobResult
from triton_lora.identity.layout import FORMAT_KEY
from triton_lora.store.model_store import ModelStore

log = logging.getLogger(__name__)

# Tries of each request, over about a minute. One failed upload would repeat a whole build.
_STORE_ATTEMPTS = 10


def run_job(result_file: Path) -> int:
    """Returns the exit code, by which Kubernetes knows whether to try again."""
    logging.basicConfig(level=logging.WARNING, format=FORMAT)
    logging.getLogger("triton_lora").setLevel(logging.INFO)
    # Process 1 of a container ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, _interrupt)
    stored_log, code, keep_log = None, 1, True
    try:
        request = _request(os.environ[jobs.REQUEST_VARIABLE])
        connection = store_connection(request.store)
        store = ModelStore(request.store.uri, connection)
        stored_log = _store_log(store)
        # A store that is down from the start is reported at once, since no work is lost yet.
        store.bucket.read(store.prefix + FORMAT_KEY)
        retrying = ModelStore(request.store.uri, connection, attempts=_STORE_ATTEMPTS)
        result, code = _run(request, retrying), 0
        log.info("Done")
        # A followed source would otherwise leave a log at every interval.
        keep_log = not isinstance(request.step, jobs.InspectStep)
    except TritonLoraError as error:
        log.error("%s: %s", error.reason, error.message)
        result = JobResult(failure=Failure(reason=error.reason, message=error.message))
        code = jobs.REFUSED_EXIT_CODE if isinstance(error, Refusal) else 1
    except Exception as error:
        log.exception("The Job crashed")
        result = JobResult(failure=Failure(reason="JobFailed", message=f"It crashed: {error!r}"))
    result_file.write_bytes(encode_result(result))
    if stored_log:
        stored_log.finish(keep_log)
    return code


def _interrupt(*_: object) -> None:
    raise Outage("Interrupted", "Its pod was told to stop.")


def _store_log(store: ModelStore) -> StoredLog:
    job = os.environ[jobs.NAME_VARIABLE]
    attempt = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(2)}"
    handler = StoredLog(partial(store.write_log, job, attempt))
    logging.getLogger().addHandler(handler)
    return handler


def encode_result(result: JobResult) -> bytes:
    """Returns JSON that fits a termination message, by shortening the message or the notes."""
    while len(data := json.dumps(result.to_json()).encode()) > jobs.RESULT_BYTES:
        if failure := result.failure:
            shorter = failure.message[: len(failure.message) * 3 // 4] + "..."
            result = JobResult(failure=Failure(reason=failure.reason, message=shorter))
        elif result.notes:
            result = result.replace(notes=result.notes[:-1])
        else:
            result = result.replace(resolved=(result.resolved or "")[:256])
    return data


def _request(text: str) -> JobRequest:
    if (version := json.loads(text)["format"]) > jobs.JOB_FORMAT:
        raise Refusal(
            "BuilderTooOld",
            f"The builder image does not know request format {version}: use the image of the "
            "same release as the operator.",
        )
    return JobRequest.model_validate_json(text)


def _run(request: JobRequest, store: ModelStore) -> JobResult:
    job, cache = os.environ[jobs.NAME_VARIABLE], os.environ.get(jobs.CACHE_VARIABLE)
    with tempfile.TemporaryDirectory() as scratch:
        context = JobContext(
            request.store, store, Path(scratch), job, Path(cache) if cache else None
        )
        match request.step:
            case jobs.SnapshotStep() as step:
                return steps.snapshot(step, context)
            case jobs.InspectStep() as step:
                return steps.inspect(step, context)
            case jobs.ExportStep() as step:
                return steps.export(step, context)
            case jobs.BuildStep() as step:
                return steps.build(step, context)
