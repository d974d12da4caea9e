"""How Triton runs a built model. A change makes a new revision, and needs no build.

These settings are hashed into model names. A new field must be optional and default to None.
"""

from typing import Annotated

from pydantic import Field

from triton_lora.api.model import Model


class DynamicBatching(Model):
    enabled: bool = True
    """Whether Triton joins waiting requests into batches."""
    max_queue_delay_microseconds: Annotated[int, Field(ge=0, le=60_000_000)] = 0
    """How long a request may wait for others to join it."""
    preferred_batch_sizes: Annotated[
        list[Annotated[int, Field(ge=1, le=4096)]], Field(max_length=16)
    ] = []
    """Batch sizes that run as soon as they are reached. None may exceed `engine.maxBatchSize`."""


class ServingSettings(Model):
    instances: Annotated[int, Field(ge=1, le=64)] = 1
    """Copies of the model that run side by side on each GPU of a replica."""
    dynamic_batching: DynamicBatching = DynamicBatching()
    """How requests are joined into batches."""
