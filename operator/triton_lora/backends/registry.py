"""Finds a backend's code by its name.

To add a backend, add its name to `api.recipe.Backend` and give it a folder of that name, with `_`
for `-`. The folder has one module for each place that it runs in:

- `rules.py` has `RULES`, a `Rules`. It is pure, and `decide` and `plan` ask it.
- `serve.py` has `model_folder`, which the operator and `export` call. It loads no ML library.
- `build.py` runs in Jobs and in local builds. It loads no Kubernetes or Triton client.
"""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal

from triton_lora.api.recipe import Backend, Runtime
from triton_lora.backends.interface import Rules, Serve


@dataclass(frozen=True)
class Defaults:
    """The operator's settings that choose a backend and its runtime."""

    backend: Backend = "tensorrt"
    tensorrt_rtx: bool = False
    llm_stand_in: bool = False

    def runtime_for(self, backend: Backend | None) -> Runtime | None:
        """What takes the place of NVIDIA's own runtime on a machine without a GPU."""
        if backend == "tensorrt" and self.tensorrt_rtx:
            return "tensorrt-rtx"
        return "stand-in" if backend == "tensorrt-llm" and self.llm_stand_in else None


def module_of(backend: Backend | None, role: Literal["rules", "serve", "build"]) -> ModuleType:
    """Imports it on first use, so that each process loads only the libraries of its own role."""
    assert backend, "the default has been filled in"
    return import_module(f"{__package__}.{backend.replace('-', '_')}.{role}")


@cache
def rules_of(backend: Backend | None) -> Rules:
    rules: Rules = module_of(backend, "rules").RULES
    return rules


def serve_of(backend: Backend | None) -> Serve:
    serve: Serve = module_of(backend, "serve")
    return serve
