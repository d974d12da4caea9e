"""What a repository without an operator is made from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from triton_lora.api.adapter import check_name
from triton_lora.api.recipe import EngineSettings, MergeOptions, Target, Task
from triton_lora.api.serving import ServingSettings
from triton_lora.backends.registry import Defaults, rules_of, text_backends
from triton_lora.errors import Refusal

Report = Callable[[str], None]


@dataclass(frozen=True)
class Contents:
    base: str
    """A folder or an address, as is each adapter."""
    adapters: Mapping[str, str]
    """By the names that clients call."""
    engine: EngineSettings
    options: MergeOptions = field(default_factory=MergeOptions)
    serving: ServingSettings = field(default_factory=ServingSettings)
    task: Task | None = None
    mode: Literal["Runtime"] | None = None
    llmapi: bool = False
    stand_in: bool = False
    allow_other_base: bool = False
    further: Sequence[tuple[str, MergeOptions]] = ()
    """Adapters that are stacked on each of `adapters`."""
    scale_per_request: bool = False

    def __post_init__(self) -> None:
        for name in self.adapters:
            check_name(name)
        if not self.adapters:
            raise Refusal("InvalidOptions", "Name at least one --adapter.")
        for_runtime = {
            "--max-lora-rank or --lora-module": self.engine.lora,
            "--scale-per-request": self.scale_per_request,
        }
        for_llm = {
            "--lora-cache-memory": self.serving.lora_cache,
            "--llmapi": self.llmapi,
            "--max-num-tokens": self.engine.max_num_tokens,
            "--tensor-parallelism": self.engine.tensor_parallelism,
            "--kv-cache-tokens": self.serving.kv_cache_tokens,
        }
        _need(for_llm, self.generates_text, f"--backend {text_backends()}")
        for_engines = {"--llmapi": self.llmapi, "--lora-cache-memory": self.serving.lora_cache}
        _need(for_engines, self.engine.backend != "vllm", "another backend than vllm")
        onnx = {"--scale-per-request": self.scale_per_request}
        _need(onnx, not self.generates_text, "--backend tensorrt or onnxruntime")
        _need(
            for_runtime | {"--lora-cache-memory": self.serving.lora_cache},
            self.mode is not None,
            "--mode Runtime",
        )
        _need({"--llmapi": self.llmapi}, self.mode is None, "--mode Merged: it has no engine")

    @property
    def generates_text(self) -> bool:
        return rules_of(self.engine.backend).generates_text

    @property
    def target(self) -> Target:
        runtime = Defaults(llm_stand_in=self.stand_in).runtime_for(self.engine.backend)
        return Target(image="local", runtime=runtime, llmapi=self.llmapi or None)

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Puts the adapter's name before a refusal's message, if there are several adapters."""
        try:
            yield
        except Refusal as refusal:
            if len(self.adapters) == 1:
                raise
            raise Refusal(refusal.reason, f"{name}: {refusal.message}") from refusal


def _need(options: Mapping[str, object], holds: bool, requirement: str) -> None:
    for option, value in options.items():
        if value and not holds:
            raise Refusal("InvalidOptions", f"{option} needs {requirement}.")
