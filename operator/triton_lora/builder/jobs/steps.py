"""The four steps. Each looks in the store first, so running one twice costs nothing."""

import hashlib
import logging
import math
from pathlib import Path

from triton_lora.api.recipe import Fit
from triton_lora.backends.registry import rules_of
from triton_lora.builder.bases import Base, open_base
from triton_lora.builder.detection import require_servable
from triton_lora.builder.jobs.completion import complete, holds_all
from triton_lora.builder.jobs.context import JobContext
from triton_lora.builder.onnx.fit import check_fit
from triton_lora.builder.probes.samples import read_samples
from triton_lora.builder.refusals import llm_only
from triton_lora.builder.tasks import task_definition
from triton_lora.builder.trained_on import require_trained_on
from triton_lora.errors import Refusal
from triton_lora.identity.jobs import BuildStep, ExportStep, InspectStep, JobResult, SnapshotStep
from triton_lora.identity.keys import artifact_key, export_key
from triton_lora.identity.manifests import BaseBundle, Bundle
from triton_lora.sources.origin import NeedsRoom
from triton_lora.sources.selection import SAMPLES
from triton_lora.store.model_store import ModelStore
from triton_lora.verification.probes import Probe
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
    tensors = context.base_index(result.digest).tensors.values()
    measured = {
        "size": sum(file.size for file in files),
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
    }
    return result.model_copy(update=measured)


def _store_base(step: SnapshotStep, context: JobContext) -> JobResult:
    fetched, request = None, step.fetch
    if step.completes and (stored := context.store.find("bases", step.completes, Bundle)):
        fetched, note = complete(stored, request, "base", context, step.room)
        if fetched is None:
            _require_usable(context.base(step.completes))
            return JobResult(digest=step.completes, notes=[note] if note else [])
    elif step.completes and not request.source.is_versioned:
        # The store has lost it, and only the digest can refuse files that have changed since.
        source = request.source.replace(digest=step.completes)
        request = request.replace(source=source)
    fetched = fetched or context.fetch(request, "base", step.room)
    base = open_base(fetched.path)
    _require_usable(base)
    index = base.index
    if context.store.find("bases", fetched.digest, Bundle) is None:
        log.info("Storing %s", fetched.digest)
        upload = context.store.begin("bases", fetched.digest)
        upload.commit(
            BaseBundle(
                upload=upload.name,
                files=upload.add_folder(fetched.path),
                index=upload.add_bytes("index.json", index.model_dump_json(by_alias=True).encode()),
            )
        )
    return JobResult(digest=fetched.digest, resolved=fetched.resolved)


def _require_usable(base: Base) -> None:
    if base.engine:
        from triton_lora.backends.tensorrt_llm.fit import require_text

        require_text(base)
    else:
        require_servable(base.index)


def _adapter_files(step: InspectStep, context: JobContext) -> tuple[Path, JobResult]:
    """The folder, and what is known of where it came from."""
    store, earlier = context.store, step.pinned
    if step.pinned and (pinned := store.find("adapters", step.pinned, Bundle)):
        fetched, note = None, None
        if step.completion:
            fetched, note = complete(pinned, step.completion, "adapter", context)
        if fetched is None:
            result = JobResult(digest=step.pinned)
            if note:
                result = JobResult(digest=step.pinned, unconfirmed=True, notes=[note])
            return store.download(pinned, context.scratch / "adapter"), result
    else:
        fetched = context.fetch(step.fetch, "adapter")
        rejected = {each: store.find("adapters", each, Bundle) for each in step.rejected or ()}
        earlier = next((d for d, e in rejected.items() if e and holds_all(fetched, e)), None)
    return fetched.path, JobResult(
        digest=fetched.digest,
        resolved=fetched.resolved,
        completed_from=None if earlier == fetched.digest else earlier,
    )


def inspect(step: InspectStep, context: JobContext) -> JobResult:
    folder, result = _adapter_files(step, context)
    digest = result.digest
    assert digest
    log.info("Checking %s against the base", digest)
    base = context.base_to_inspect(step.base)
    if hub := step.must_be_trained_on:
        require_trained_on(folder, step.options, hub.uri, base.settings(), hub.endpoint)
    fit, notes = _check(step, base, folder)
    result = result.replace(fit=fit, notes=[*result.notes, *notes])
    if step.samples:
        fetched = context.fetch(step.samples, "samples")
        samples = _read_samples(fetched.path / SAMPLES, step, base, folder, fit)
        key = _store_samples(samples_to_bytes(samples), context.store)
        result = result.replace(samples_digest=fetched.digest, samples_key=key)
    if context.store.find("adapters", digest, Bundle) is None:
        upload = context.store.begin("adapters", digest)
        upload.commit(Bundle(upload=upload.name, files=upload.add_folder(folder)))
    return result


def _check(step: InspectStep, base: Base, adapter: Path) -> tuple[Fit, list[str]]:
    if step.engine.backend != "tensorrt-llm":
        if step.mode and not base.engine:
            raise llm_only("mode: Runtime", step.engine.backend)
        return check_fit(base, adapter, step.options, step.task, step.engine)
    from triton_lora.backends.tensorrt_llm.fit import check_llm_fit

    fit, notes = check_llm_fit(base, adapter, step.options, step.task, step.engine, step.mode)
    if fit.prebuilt and not (step.samples or step.keeps_samples):
        raise Refusal(
            "SamplesRequired",
            "The base is an engine, so there are no weights to compute the right answers from. "
            "Give samples: a JSON file of prompts with the adapter's greedy completions.",
        )
    return fit, notes


def _read_samples(
    path: Path, step: InspectStep, base: Base, adapter: Path, fit: Fit
) -> list[Probe]:
    if step.engine.backend == "tensorrt-llm":
        from triton_lora.builder.jobs.llm_steps import read_llm_samples

        return read_llm_samples(path, step, base, adapter)
    inputs = task_definition(fit.task).inputs(fit.config_of(base.index.config), step.engine)
    return read_samples(path, inputs, step.engine.max_batch_size)


def _store_samples(data: bytes, store: ModelStore) -> str:
    key = hashlib.sha256(data).hexdigest()
    if store.find("samples", key, Bundle) is None:
        upload = store.begin("samples", key)
        file = upload.add_bytes(SAMPLES_FILE, data)
        upload.commit(Bundle(upload=upload.name, files={SAMPLES_FILE: file}))
    return key


def export(step: ExportStep, context: JobContext) -> JobResult:
    from triton_lora.builder.onnx.export import export_base

    recipe, store, out = step.recipe, context.store, context.scratch / "export"
    if store.find("exports", export_key(recipe), Bundle) is None:
        base = context.download_shared(store.require("bases", recipe.base, Bundle), "base")
        log.info("Exporting %s for %s", recipe.base, recipe.fit.task)
        export_base(base, recipe.fit, recipe.engine, out)
        upload = store.begin("exports", export_key(recipe))
        upload.commit(Bundle(upload=upload.name, files=upload.add_folder(out)))
    return JobResult()


def build(step: BuildStep, context: JobContext) -> JobResult:
    key = artifact_key(step.recipe, step.target)
    if context.store.find("artifacts", key, Bundle):
        return JobResult()
    if rules_of(step.recipe.engine.backend).generates_text:
        from triton_lora.builder.jobs.llm_steps import build_llm

        build_llm(step, key, context)
    else:
        from triton_lora.builder.jobs.graph_steps import build_from_export

        build_from_export(step, key, context)
    return JobResult()
