"""The build step of the backends that start from an ONNX export."""

import logging
from contextlib import suppress

from triton_lora.backends.tensorrt.build import require_match
from triton_lora.builder.jobs.context import JobContext
from triton_lora.builder.onnx.build import build_model
from triton_lora.errors import Outage
from triton_lora.identity.jobs import BuildStep
from triton_lora.identity.keys import export_key, timing_cache_key
from triton_lora.identity.layout import PROBES_FILE
from triton_lora.identity.manifests import Artifact, Bundle
from triton_lora.verification.probes import is_conclusive

log = logging.getLogger(__name__)


def build_from_export(step: BuildStep, key: str, context: JobContext) -> None:
    recipe, store = step.recipe, context.store
    timings_key, timings = timing_cache_key(recipe, step.target), b""
    if recipe.engine.backend == "tensorrt":
        require_match(step.target)
        with suppress(Outage):
            timings = store.read_timings(timings_key)
    log.info("Downloading the export and the adapter")
    exported = store.require("exports", export_key(recipe), Bundle)
    export_folder = context.download_shared(exported, "export")
    adapter = store.download(
        store.require("adapters", recipe.adapter, Bundle), context.scratch / "adapter"
    )
    log.info("Building for %s in %s", recipe.engine.backend, recipe.engine.precision)
    index, out = context.base_index(recipe.base), context.scratch / "model"
    model = build_model(export_folder, index, adapter, recipe.options, recipe.engine, out, timings)
    if model.timings and model.timings != timings:
        with suppress(Outage):  # it only saves time, and the engine has taken minutes
            store.write_timings(timings_key, model.timings)

    log.info("Uploading")
    # The base's unchanged bytes are referred to where they lie, and not sent again.
    unchanged = {
        name: exported.files[path.relative_to(export_folder).as_posix()]
        for name, path in model.files.items()
        if path.is_relative_to(export_folder)
    }
    upload = store.begin("artifacts", key)
    new = upload.add_files({n: path for n, path in model.files.items() if n not in unchanged})
    upload.commit(
        Artifact(
            upload=upload.name,
            files=unchanged | new,
            recipe=recipe,
            target=step.target,
            signature=model.signature,
            probes=upload.add_bytes(PROBES_FILE, model.probes.to_bytes()),
            toolchain=model.toolchain,
            inconclusive=not is_conclusive(model.probes),
            job=context.job,
            device_memory=model.device_memory,
        )
    )
