"""Asks a loaded model its probes and samples, and refuses it for a wrong answer."""

import asyncio
from collections.abc import Sequence

from triton_lora.artifacts.generations import judge_completions, judge_generations
from triton_lora.artifacts.probes import Probe, Tensors, Verdict, judge
from triton_lora.artifacts.samples import judge_sample, require_sendable
from triton_lora.clients.llm_requests import generate
from triton_lora.clients.triton import TritonError
from triton_lora.controller.delivery import rebuild_advice
from triton_lora.controller.replica import Replica
from triton_lora.controller.store_session import Delivery, StoreSession
from triton_lora.decide.actions import ModelRef
from triton_lora.errors import Refusal


async def probe(replica: Replica, name: str, model: ModelRef, delivery: Delivery) -> Verdict:
    """The first probe of a runtime adapter also brings its weights into the engine's cache."""
    subject, probes = f"{model.name} is loaded on pod {replica.pod.pod}, but", delivery.probes
    try:
        answers = await _ask(replica, name, model, probes.requests)
        return await asyncio.to_thread(
            judge_generations if model.build.engine else judge, probes, answers
        )
    except TritonError as error:
        raise TritonError("ProbeFailed", f"{subject} it fails its probes: {error}") from error
    except Refusal as error:
        raise Refusal(error.reason, f"{subject} {error}. {rebuild_advice(delivery.own)}") from error


async def check_samples(
    replica: Replica, store: StoreSession, model: ModelRef, delivery: Delivery
) -> None:
    if (pinned := model.revision.samples) is None:
        return
    subject = f"{model.name} passes its probes on pod {replica.pod.pod}, but"
    samples = await store.samples(pinned.key)
    try:
        if model.build.engine:
            answers = await _ask(replica, model.name, model, samples)
            judge_completions(samples, answers, pinned.tolerance)
            return
        require_sendable(samples, delivery.artifact.signature)
        for number, sample in enumerate(samples, start=1):
            answer = await replica.triton.infer(model.name, sample.inputs)
            judge_sample(number, sample, answer, pinned.tolerance, delivery.probes)
    except TritonError as error:
        raise TritonError("ProbeFailed", f"{subject} it fails on the samples: {error}") from error
    except Refusal as error:
        raise Refusal(error.reason, f"{subject} {error}.") from error


async def check_batching(replica: Replica, model: ModelRef) -> None:
    if model.revision.serving.dynamic_batching.enabled:
        return
    if "dynamic_batching" in (await replica.triton.config(model.name) or {}):
        raise Refusal(
            "BatchingForced",
            f"Triton on pod {replica.pod.pod} turns dynamic batching on by itself: start it with "
            "--disable-auto-complete-config, or enable serving.dynamicBatching.",
        )


async def _ask(
    replica: Replica, name: str, model: ModelRef, requests: Sequence[Probe]
) -> list[Tensors]:
    if model.build.engine:
        async with replica.housekeeping.calling_router():
            return await generate(replica.triton, name, requests)
    return [await replica.triton.infer(name, each.inputs) for each in requests]
