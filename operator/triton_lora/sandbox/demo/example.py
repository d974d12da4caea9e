"""What the demo's story needs to know of the model that it shows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from triton_lora.api.model import Json
from triton_lora.sandbox.demo.screen import Screen
from triton_lora.sandbox.traffic import Client
from triton_lora.verification.probes import Tensors


@dataclass(frozen=True)
class Example:
    about: str
    base_name: str
    base_spec: Json
    adapter_spec: Json
    versions: Mapping[str, Path]
    """The folders of v1 and v2."""
    protocols: Mapping[str, type[Client]]
    inputs: Tensors
    recognise: Callable[[Tensors], str | None]
    """Returns the version for which PEFT gives this answer."""
    describe: Callable[[Tensors], list[str]]
    encore: Callable[[Screen], None] = lambda screen: None
    """What else it shows, once the story has ended."""
    text_call: tuple[str, Json] | None = None
    """An endpoint of the gateway, and what to send there."""
