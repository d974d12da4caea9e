"""A Job's process: reads the request, runs its step, and leaves the result for the operator."""

import json
import logging
import os
import secrets
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from triton_lora.api.conditions import Failure
from triton_lora.builder.jobs import steps
from triton_lora.builder.jobs.context import JobContext
from triton_lora.builder.jobs.credentials import store_connection
from triton_lora.errors import Outage, Refusal, TritonLoraError
from triton_lora.identity import jobs
from triton_lora.identity.jobs import JobRequest, JobResult
from triton_lora.identity.layout import FORMAT_KEY
from triton_lora.store.model_store import ModelStore

log = logging.getLogger(__name__)

# Tries of each request, over about a minute. One failed upload would repeat a whole build.
_STORE_ATTEMPTS = 10
_LOG_FORMAT = "%(asctime)s %(message)s"
# A pod that is killed for memory cannot save its log, so this much of its log can be lost.
_SAVE_SECONDS = 2.0
_LINES_KEPT = 5000
_LONGEST_LINE = 8000


class StoredLog(logging.Handler):
    """Keeps a Job's log in the store, where it outlives the pod."""

    def __init__(self, save: Callable[[bytes], None]) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(_LOG_FORMAT))
        self._save = save
        self._lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._saved = b""
        self._ending = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, daemon=True)
        self._saver.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record)[-_LONGEST_LINE:])

    def finish(self, keep: bool) -> None:
        self._ending.set()
        self._saver.join()
        if keep or self._saved:
            self._save_if_changed()

    def _keep_saving(self) -> None:
        while not self._ending.wait(_SAVE_SECONDS):
            self._save_if_changed()

    def _save_if_changed(self) -> None:
        text = "".join(f"{line}\n" for line in list(self._lines)).encode(errors="replace")
        if text != self._saved:
            with suppress(Outage):  # the pod's own log still has it
                self._save(text)
                self._saved = text


def run_job(result_file: Path) -> int:
    """Returns the exit code, by which Kubernetes knows whether to try again."""
    logging.basicConfig(level=logging.WARNING, format=_LOG_FORMAT)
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
        store.read_bytes(FORMAT_KEY)
        retrying = ModelStore(request.store.uri, connection, attempts=_STORE_ATTEMPTS)
        result, code = _run(request, retrying), 0
        log.info("Done")
        # A followed source would otherwise leave a log at every interval.
        keep_log = bool(result.packed) or not isinstance(request.step, jobs.InspectStep)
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
        elif result.pins:
            result = result.replace(pins=dict(list(result.pins.items())[:-1]) or None)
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
