"""The four steps. Each looks in the store first, so running one twice costs nothing."""

import hashlib
import logging
import math
import shutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from triton_lora.api.recipe import ANY_TARGET
from triton_lora.builder import pipeline
from triton_lora.builder.bases import open_base
from triton_lora.builder.interface import BuildInputs, Candidate
from triton_lora.builder.jobs.context import JobContext
from triton_lora.builder.jobs.credentials import source_access
from triton_lora.errors import Refusal
from triton_lora.identity.jobs import (
    BuildStep,
    ExportStep,
    Fetch,
    InspectStep,
    JobResult,
    SnapshotStep,
    StackedFetch,
    stack_role,
)
from triton_lora.identity.keys import export_key, timing_cache_key
from triton_lora.identity.layout import PROBES_FILE
from triton_lora.identity.manifests import Artifact, BaseBundle, Bundle
from triton_lora.identity.parts import Part, own_part
from triton_lora.lora.stack import Entry
from triton_lora.sources import Fetched, Kind
from triton_lora.sources.fetching import stable_names
from triton_lora.sources.origin import NeedsRoom
from triton_lora.sources.selection import SAMPLES
from triton_lora.store.hashing import file_sha256
from triton_lora.verification.samples import SAMPLES_FILE, samples_to_bytes

log = logging.getLogger(__name__)


def snapshot(step: SnapshotStep, context: JobContext) -> JobResult:
    try:
        result = _store_base(step, context)
    except NeedsRoom as shortage:
        log.info("The source has %d bytes, so a Job that asks for them takes over", shortage.size)
        return JobResult(needs_room=shortage.size)
    assert result.digest
    files = context.store.require("bases", result.digest, Bundle).files.values()
    tensors = context.base(result.digest).index.tensors.values()
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    return result.replace(size=sum(file.size for file in files), parameters=parameters)


def _store_base(step: SnapshotStep, context: JobContext) -> JobResult:
    fetched, request = None, step.fetch
    if step.completes and (stored := context.store.find("bases", step.completes, Bundle)):
        fetched, note = _complete(stored, request, "base", context, step.room)
        if fetched is None:
            context.base(step.completes).require_usable()
            return JobResult(digest=step.completes, notes=[note] if note else [])
    elif step.completes and not request.source.is_versioned:
        # The store has lost it, and only the digest can refuse files that have changed since.
        source = request.source.replace(digest=step.completes)
        request = request.replace(source=source)
    fetched = fetched or context.fetch(request, "base", step.room)
    base = open_base(fetched.path)
    base.require_usable()
    if context.store.find("bases", fetched.digest, Bundle) is None:
        log.info("Storing %s", fetched.digest)
        upload = context.store.begin("bases", fetched.digest)
        files = upload.add_folder(fetched.path)
        index = upload.add_bytes("index.json", base.index.model_dump_json(by_alias=True).encode())
        upload.commit(BaseBundle(upload=upload.name, files=files, index=index))
    return JobResult(digest=fetched.digest, resolved=fetched.resolved)


def _adapter_files(step: InspectStep, context: JobContext) -> tuple[Path, JobResult]:
    """Returns the adapter's folder, from the store or the source, and where it came from."""
    store, earlier = context.store, step.pinned
    if step.pinned and (pinned := store.find("adapters", step.pinned, Bundle)):
        fetched, note = None, None
        if step.completion:
            fetched, note = _complete(pinned, step.completion, "adapter", context)
        if fetched is None:
            result = JobResult(digest=step.pinned)
            if note:
                result = JobResult(digest=step.pinned, unconfirmed=True, notes=[note])
            return context.download("adapters", step.pinned), result
    else:
        fetched = context.fetch(_pinned_fetch(step), "adapter")
        rejected = {each: store.find("adapters", each, Bundle) for each in step.rejected or ()}
        earlier = next((d for d, e in rejected.items() if e and _holds_all(fetched, e)), None)
    return fetched.path, JobResult(
        digest=fetched.digest,
        resolved=fetched.resolved,
        completed_from=None if earlier == fetched.digest else earlier,
    )


def _pinned_fetch(asked: InspectStep | StackedFetch) -> Fetch:
    return asked.fetch.replace(source=asked.pinned_at or asked.fetch.source)


def _pin(request: Fetch, fetched: Fetched) -> dict[str, str]:
    return {fetched.digest: fetched.resolved} if request.source.is_versioned else {}


def _stacked_files(
    number: int, entry: StackedFetch, context: JobContext, pins: dict[str, str]
) -> tuple[str, Path]:
    """Returns the digest and the folder of an entry of the stack. Adds its commit to `pins`."""
    if entry.pinned and context.store.find("adapters", entry.pinned, Bundle):
        return entry.pinned, context.download("adapters", entry.pinned)
    fetched = context.fetch(_pinned_fetch(entry), "adapter", role=stack_role(number))
    pins |= _pin(entry.fetch, fetched)
    return fetched.digest, fetched.path


def inspect(step: InspectStep, context: JobContext) -> JobResult:
    folder, result = _adapter_files(step, context)
    digest = result.digest
    assert digest
    log.info("Checking %s against the base", digest)
    base = context.base_to_inspect(step.base)
    pins: dict[str, str] = {}
    stacked = [_stacked_files(n, each, context, pins) for n, each in enumerate(step.stack or ())]
    further = [
        Entry(path, e.options) for (_, path), e in zip(stacked, step.stack or (), strict=True)
    ]
    given = (step.engine, step.task, step.mode, further, bool(step.scale_per_request))
    candidate = Candidate(base, folder, step.options, *given)
    fit, notes = pipeline.check(candidate, step.must_be_trained_on)
    if (fit.prebuilt or fit.quantised) and not (step.samples or step.keeps_samples):
        kind = "an engine" if fit.prebuilt else "quantised"
        raise Refusal(
            "SamplesRequired",
            f"The base is {kind}, so there are no weights to compute the right answers from. "
            "Give samples: a JSON file of prompts with the adapter's greedy completions.",
        )
    stack = [each for each, _ in stacked] or None
    result = result.replace(fit=fit, stack=stack, notes=[*result.notes, *notes])
    if step.samples:
        fetched = context.fetch(step.samples, "samples")
        data = samples_to_bytes(pipeline.read_samples(candidate, fit, fetched.path / SAMPLES))
        key = hashlib.sha256(data).hexdigest()
        if context.store.find("samples", key, Bundle) is None:
            upload = context.store.begin("samples", key)
            files = {SAMPLES_FILE: upload.add_bytes(SAMPLES_FILE, data)}
            upload.commit(Bundle(upload=upload.name, files=files))
        result = result.replace(samples_digest=fetched.digest, samples_key=key)
        pins |= _pin(step.samples, fetched)
    result = result.replace(pins=pins or None)
    folders = dict([(digest, folder), *stacked])
    for name, path in folders.items():
        if context.store.find("adapters", name, Bundle) is None:
            upload = context.store.begin("adapters", name)
            upload.commit(Bundle(upload=upload.name, files=upload.add_folder(path)))
    recipe = step.recipe(result)
    # Before the base's first export, a build Job does this later.
    if step.packs and context.store.find("exports", export_key(recipe), Bundle):
        is_new = _build(own_part(recipe, ANY_TARGET), folders.__getitem__, context)
        return result.replace(packed=is_new)
    return result


def export(step: ExportStep, context: JobContext) -> JobResult:
    from triton_lora.builder.onnx.export import export_base

    recipe, store, out = step.recipe, context.store, context.scratch / "export"
    if store.find("exports", export_key(recipe), Bundle) is None:
        base = context.download("bases", recipe.base)
        log.info("Exporting %s for %s", recipe.base, recipe.fit.task)
        export_base(base, recipe.fit, recipe.engine, out)
        upload = store.begin("exports", export_key(recipe))
        upload.commit(Bundle(upload=upload.name, files=upload.add_folder(out)))
    return JobResult()


def build(step: BuildStep, context: JobContext) -> JobResult:
    _build(Part(step.recipe, step.target), cache(partial(context.download, "adapters")), context)
    return JobResult()


def _build(part: Part, adapter: Callable[[str], Path], context: JobContext) -> bool:
    """Returns False if the store has the artifact already."""
    (recipe, target), store, key = part, context.store, part.key
    if store.find("artifacts", key, Bundle):
        return False
    timings = timing_cache_key(recipe, target)
    inputs = BuildInputs(
        recipe,
        target,
        context.base(recipe.base),
        adapter=adapter,
        export=partial(context.download, "exports", export_key(recipe)),
        read_timings=partial(context.read_timings, timings),
        write_timings=partial(context.write_timings, timings),
    )
    built = pipeline.build(inputs, context.scratch / "model")

    log.info("Uploading")
    # Bytes that are in the store already are referred to where they lie, and not sent again.
    stored = {n: context.stored[path] for n, path in built.files.items() if path in context.stored}
    if built.from_base:
        files = store.require("bases", recipe.base, Bundle).files
        stored |= {n: file for n, file in files.items() if n.startswith(f"{built.from_base}/")}
    upload = store.begin("artifacts", key)
    new = upload.add_files({n: path for n, path in built.files.items() if n not in stored})
    artifact = Artifact(
        upload=upload.name,
        files=stored | new,
        recipe=recipe,
        target=target,
        signature=built.signature,
        probes=upload.add_bytes(PROBES_FILE, built.probes.to_bytes()),
        toolchain=built.toolchain,
        inconclusive=built.inconclusive,
        job=context.job,
        device_memory=built.device_memory,
        llm=built.llm,
        task_id=built.task_id,
        members=built.members,
    )
    upload.commit(artifact)
    return True


class Completion(NamedTuple):
    fetched: Fetched | None = None
    """None if the stored files are kept as they are."""
    note: str | None = None


def _complete(
    stored: Bundle, request: Fetch, kind: Kind, context: JobContext, room: int | None = None
) -> Completion:
    """Fetches the files that an earlier release did not read, if the stored ones are unchanged.

    To follow a source that has changed would be an update that nobody asked for.
    """
    source = request.source
    unpinned = request.replace(source=source.replace(digest=None))
    try:
        access = source_access(request, context.spec, "source")
        names = stable_names(source.uri, context.scratch, kind=kind, access=access)
        if names is not None and names <= stored.files.keys():
            return Completion()
        fetched = context.fetch(unpinned, kind, room)
    except Refusal as error:
        return _unconfirmed(f"could not be read again ({error.reason})", kind, context)
    if not _holds_all(fetched, stored):
        return _unconfirmed("has other files now", kind, context)
    if source.digest not in (None, fetched.digest):
        raise Refusal(
            "DigestMismatch",
            f"This release reads more files of the {kind} than source.digest covers. The others "
            f"are unchanged. To serve it whole, set source.digest to {fetched.digest}.",
        )
    return Completion(fetched)


def _holds_all(fetched: Fetched, stored: Bundle) -> bool:
    paths = {name: fetched.path / name for name in stored.files}
    return all(p.is_file() and file_sha256(p) == stored.files[n].sha256 for n, p in paths.items())


def _unconfirmed(cause: str, kind: Kind, context: JobContext) -> Completion:
    shutil.rmtree(context.scratch / kind, ignore_errors=True)
    note = (
        f"The source {cause}, so the files that an earlier release stored are kept. They lack any "
        "sentence-transformers modules, and any weights that lay beside the adapter's file. "
        "Restore or allow the source, and retry."
    )
    log.warning("%s", note)
    return Completion(note=note)
