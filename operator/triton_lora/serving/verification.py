"""Verifies a loaded model with its probes and samples."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from triton_lora.decide.actions import ModelRef
from triton_lora.decide.rollout.load_errors import rebuild_advice
from triton_lora.errors import Refusal
from triton_lora.router.client import generate
from triton_lora.serving.loading import load, models_of
from triton_lora.serving.models import Models, StoredModel
from triton_lora.serving.server import Server
from triton_lora.triton.errors import TritonError
from triton_lora.verification.generations import judge_completions, judge_generations
from triton_lora.verification.probes import Probe, Tensors, Verdict, judge
from triton_lora.verification.samples import judge_sample, require_sendable


async def stage(replica: Server, store: Models, model: ModelRef) -> Verdict:
    """Loads a model beside what serves and verifies it. One that is refused is unloaded again."""
    async with replica.engines.holding(*models_of(model)):
        is_new = await load(replica, store, model)
        stored = await store.model(model)
        try:
            verdict = await probe(replica, model.name, model, stored)
            await _check_samples(replica, store, model, stored)
            await _check_batching(replica, model)
        except Refusal:
            if is_new:
                with suppress(TritonError):
                    await replica.triton.unload(model.name)
            raise
    return verdict


async def probe(replica: Server, name: str, model: ModelRef, stored: StoredModel) -> Verdict:
    """Sends the probes to `name`. For a runtime adapter, that also caches its weights."""
    subject, probes = f"{model.name} is loaded on pod {replica.name}, but", stored.probes
    try:
        answers = await _ask(replica, name, model, probes.requests)
        return await asyncio.to_thread(
            judge_generations if model.generates_text else judge, probes, answers
        )
    except TritonError as error:
        raise TritonError("ProbeFailed", f"{subject} it fails its probes: {error}") from error
    except Refusal as error:
        raise Refusal(error.reason, f"{subject} {error}. {rebuild_advice(stored.own)}") from error


async def _check_samples(
    replica: Server, store: Models, model: ModelRef, stored: StoredModel
) -> None:
    if (pinned := model.revision.samples) is None:
        return
    subject = f"{model.name} passes its probes on pod {replica.name}, but"
    samples = await store.samples(pinned.key)
    try:
        if model.generates_text:
            answers = await _ask(replica, model.name, model, samples)
            judge_completions(samples, answers, pinned.tolerance)
            return
        require_sendable(samples, stored.own.artifact.signature)
        for number, sample in enumerate(samples, start=1):
            answer = await replica.triton.infer(model.name, sample.inputs)
            judge_sample(number, sample, answer, pinned.tolerance, stored.probes)
    except TritonError as error:
        raise TritonError("ProbeFailed", f"{subject} it fails on the samples: {error}") from error
    except Refusal as error:
        raise Refusal(error.reason, f"{subject} {error}.") from error


async def _check_batching(replica: Server, model: ModelRef) -> None:
    if model.revision.serving.dynamic_batching.enabled:
        return
    engine = model.build.engine
    computing = engine.model if engine and not model.generates_text else model.name
    if "dynamic_batching" in (await replica.triton.config(computing) or {}):
        raise Refusal(
            "BatchingForced",
            f"Triton on pod {replica.name} turns dynamic batching on by itself: start it with "
            "--disable-auto-complete-config, or enable serving.dynamicBatching.",
        )


async def _ask(
    replica: Server, name: str, model: ModelRef, requests: Sequence[Probe]
) -> list[Tensors]:
    if model.generates_text:
        async with replica.engines.calling_router():
            return await generate(replica.triton, name, requests)
    return [await replica.triton.infer(name, each.inputs) for each in requests]
