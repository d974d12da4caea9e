"""The swap protocol on one replica. docs/architecture.md gives the reason for each step."""

import asyncio
import re
from contextlib import suppress
from datetime import UTC, datetime

from triton_lora.artifacts.names import scratch_front
from triton_lora.artifacts.probes import Verdict, judge
from triton_lora.artifacts.samples import judge_sample, require_sendable
from triton_lora.clients.triton import NoAnswer, Triton, TritonError
from triton_lora.clients.triton_config import FRONT_FILES, front_config, front_target, reloadable
from triton_lora.controller.replica import Replica
from triton_lora.controller.store_session import Delivery, StoreSession
from triton_lora.decide.actions import ModelRef
from triton_lora.decide.targets import engine_mismatch
from triton_lora.errors import Refusal, TritonLoraError

_ABOUT_THE_STORE = re.compile(r"failed to poll|s3://|MetaData for bucket")


async def stage(replica: Replica, store: StoreSession, adapter: str, model: ModelRef) -> Verdict:
    delivery = await store.publish(model)
    # A second load would reload a live model, unverified, if its folder had been touched.
    loaded_before = await replica.triton.is_loaded(model.name)
    if not loaded_before:
        async with replica.load_slots:
            await _load(replica, store, model, delivery)
    try:
        verdict = await _probe(replica, model.name, model, delivery)
        await _check_samples(replica, store, model, delivery)
        await _check_batching(replica, model)
    except Refusal:
        if not loaded_before:
            with suppress(TritonError):
                await replica.triton.unload(model.name)
        raise
    replica.activity[adapter].verified.add(model.name)
    return verdict


async def flip(replica: Replica, store: StoreSession, adapter: str, model: ModelRef) -> None:
    triton, delivery = replica.triton, await store.delivery(model)
    signature, trial = delivery.artifact.signature, scratch_front(adapter)
    # A front would load a missing target by itself, and nobody would have probed it.
    if not await triton.is_loaded(model.name):
        raise TritonError("FlipFailed", f"{model.name} has left pod {replica.pod.pod}.")
    try:
        # A flip that fails takes the serving front down, so fail under another name first.
        await triton.load_inline(trial, front_config(trial, model.name, signature), FRONT_FILES)
        try:
            await _probe(replica, trial, model, delivery)
        finally:
            await triton.unload(trial)
        await _switch(replica, adapter, model, delivery)
    except TritonError as error:
        await store.check()
        message = f"Pod {replica.pod.pod} did not switch to {model.name}: {error}"
        raise TritonError("FlipFailed", message) from error


async def _load(replica: Replica, store: StoreSession, model: ModelRef, delivery: Delivery) -> None:
    try:
        await replica.triton.load(model.name)
    except TritonError as error:
        # The first line is the cause. A backend may add a stack trace.
        cause = error.message.strip().partition("\n")[0][:600]
        message = f"{model.name} does not load on pod {replica.pod.pod}: {cause}"
        if isinstance(error, NoAnswer):
            advice = "Triton stopped answering: see whether it crashed or ran out of memory."
        elif mismatch := engine_mismatch(error.message, delivery.artifact):
            advice = f"Then delete {delivery.manifest_uri} and retry."
            raise Refusal(mismatch.reason, f"{mismatch.message} {advice} {message}") from error
        elif "unable to find backend library" in error.message:
            advice = "Use a Triton image that has this backend, or change engine.backend."
            raise Refusal("LoadFailed", f"{message} {advice}") from error
        elif "unable to load plan file to auto complete" in error.message:
            advice = "Start Triton with --disable-auto-complete-config to see TensorRT's reason."
            raise Refusal("LoadFailed", f"{message}. {advice}") from error
        elif _ABOUT_THE_STORE.search(error.message):
            await store.check()
            advice = (
                f"Check that Triton's --model-repository is {store.uri}, that it may read it and "
                f"that it has the {model.revision.recipe.engine.backend} backend. "
                "Its log has the cause."
            )
        else:
            raise Refusal("LoadFailed", f"{message} {_rebuild_advice(delivery)}") from error
        raise TritonError("LoadFailed", f"{message}. {advice}") from error


async def _probe(replica: Replica, name: str, model: ModelRef, delivery: Delivery) -> Verdict:
    subject = f"{model.name} is loaded on pod {replica.pod.pod}, but"
    try:
        answers = [
            await replica.triton.infer(name, probe.inputs) for probe in delivery.probes.requests
        ]
        return await asyncio.to_thread(judge, delivery.probes, answers)
    except TritonError as error:
        raise TritonError("ProbeFailed", f"{subject} it fails its probes: {error}") from error
    except Refusal as error:
        raise Refusal(error.reason, f"{subject} {error}. {_rebuild_advice(delivery)}") from error


async def _check_samples(
    replica: Replica, store: StoreSession, model: ModelRef, delivery: Delivery
) -> None:
    if (pinned := model.revision.samples) is None:
        return
    subject = f"{model.name} passes its probes on pod {replica.pod.pod}, but"
    samples = await store.samples(pinned.key)
    try:
        require_sendable(samples, delivery.artifact.signature)
        for number, sample in enumerate(samples, start=1):
            answer = await replica.triton.infer(model.name, sample.inputs)
            judge_sample(number, sample, answer, pinned.tolerance, delivery.probes)
    except TritonError as error:
        raise TritonError("ProbeFailed", f"{subject} it fails on the samples: {error}") from error
    except Refusal as error:
        raise Refusal(error.reason, f"{subject} {error}.") from error


async def _check_batching(replica: Replica, model: ModelRef) -> None:
    if model.revision.serving.dynamic_batching.enabled:
        return
    if "dynamic_batching" in (await replica.triton.config(model.name) or {}):
        raise Refusal(
            "BatchingForced",
            f"Triton on pod {replica.pod.pod} turns dynamic batching on by itself: start it with "
            "--disable-auto-complete-config, or enable serving.dynamicBatching.",
        )


async def _switch(replica: Replica, adapter: str, model: ModelRef, delivery: Delivery) -> None:
    triton = replica.triton
    before = await triton.config(adapter)
    if before and front_target(before) is None:
        raise TritonError("NameTaken", f"it has a model {adapter} that the operator did not load.")
    config = front_config(adapter, model.name, delivery.artifact.signature)
    error = await _point(replica, adapter, config)
    try:
        # A flip can return an error and still take effect, so only what is read back counts.
        if await _front_of(triton, adapter) != model.name:
            raise error or TritonError("FlipFailed", "the name leads elsewhere.")
        await _probe(replica, adapter, model, delivery)
    except TritonLoraError:
        if before is None:
            await triton.unload(adapter)
        elif front_target(before) != model.name:
            await _point(replica, adapter, reloadable(before))
        raise


async def _point(replica: Replica, adapter: str, config: str) -> TritonError | None:
    activity = replica.activity[adapter]
    try:
        await replica.triton.load_inline(adapter, config, FRONT_FILES)
    except TritonError as error:
        activity.flip_state = "overdue" if isinstance(error, NoAnswer) else "settled"
        return error
    else:
        activity.flip_state = "settled"
        return None
    finally:
        activity.flipped_at = datetime.now(UTC)


async def _front_of(triton: Triton, adapter: str) -> str | None:
    config = await triton.config(adapter)
    return front_target(config) if config else None


def _rebuild_advice(delivery: Delivery) -> str:
    return f"If the stored files are damaged, delete {delivery.manifest_uri} and retry."
