"""How Triton runs a built model. A change makes a new revision, and needs no build.

These settings are hashed into model names. A new field must be optional and default to None.
"""

from typing import Annotated

from pydantic import Field

from triton_lora.api.memory import Size
from triton_lora.api.model import Model


class DynamicBatching(Model):
    enabled: bool = True
    """Whether Triton joins waiting requests of equal shape into batches."""
    max_queue_delay_microseconds: Annotated[int, Field(ge=0, le=60_000_000)] = 0
    """How long a request may wait for others to join it."""
    preferred_batch_sizes: Annotated[
        list[Annotated[int, Field(ge=1, le=4096)]], Field(max_length=16)
    ] = []
    """Batch sizes that run as soon as they are reached. None may exceed `engine.maxBatchSize`."""


class LoraCache(Model):
    host_memory: Size = "1Gi"
    """For `tensorrt-llm`: host memory for cached adapters. It is raised if it cannot hold one
    adapter of `engine.lora.maxRank`."""
    gpu_fraction: Annotated[float, Field(gt=0, le=0.9)] = 0.05
    """For `tensorrt-llm`: the share of free GPU memory that holds the adapters of running requests.
    It is raised if it cannot hold one adapter of `engine.lora.maxRank`."""
    max_adapters: Annotated[int, Field(ge=1, le=256)] | None = None
    """For `vllm`: how many adapters the engine holds at once. Each reserves the GPU memory of an
    adapter of `engine.lora.maxRank`. The default is `engine.maxBatchSize`, up to 16."""


class ServingSettings(Model):
    instances: Annotated[int, Field(ge=1, le=64)] = 1
    """Copies of the model that run side by side on each GPU of a replica."""
    dynamic_batching: DynamicBatching = DynamicBatching()
    """How requests are joined into batches."""
    kv_cache_tokens: Annotated[int, Field(ge=64, le=2**31 - 1)] | None = None
    """For language models: how many tokens an engine's key-value cache holds. The default is
    `maxBatchSize` times `maxSequenceLength`."""
    lora_cache: LoraCache | None = None
    """For language models: the engine's cache of runtime adapters. An evicted adapter is sent to
    the engine again with its next request."""
