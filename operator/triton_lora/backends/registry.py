"""Finds a backend's code by its name.

To add a backend, add its name to `api.recipe.Backend` and give it a folder of that name, with `_`
for `-`. The folder has one module for each place that it runs in:

- `rules.py` has `RULES`, a `Rules`. It is pure, and `decide` and `plan` ask it.
- `serve.py` has `model_folder`, which the operator and `export` call. It loads no ML library.
- `build.py` has `BUILDER`, a `builder.interface.Builder`, which `builder.pipeline` calls in Jobs
  and in local builds. It loads no Kubernetes or Triton client. It must have
  `check_fit` (what the adapter needs, or a refusal), `read_samples` and `build` (one artifact: a
  merged model, a shared engine or a runtime adapter). It may have `require_precision`,
  `require_toolchain` and `launch`.
- `doctor.py` is optional. It has `check_pool`, as `checks` describes.

A backend that starts from the ONNX export extends `builder.onnx.build.GraphBuilder`, and adds only
`package`. One that generates text extends `text.TextRules`, gets its probes from `builder.llm`,
and is served through the router.
"""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Literal, get_args

from triton_lora.api.recipe import Backend, Runtime
from triton_lora.backends.interface import Rules, Serve

if TYPE_CHECKING:
    from triton_lora.builder.interface import Builder


@dataclass(frozen=True)
class Defaults:
    """The operator's settings that choose a backend and its runtime."""

    backend: Backend = "tensorrt"
    tensorrt_rtx: bool = False
    llm_stand_in: bool = False

    def runtime_for(self, backend: Backend | None) -> Runtime | None:
        """Returns what replaces NVIDIA's own runtime on a machine without a GPU, if anything."""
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


def build_of(backend: Backend | None) -> "Builder":
    builder: Builder = module_of(backend, "build").BUILDER
    return builder


def text_backends() -> str:
    """Names the backends that generate text, for a message."""
    return " or ".join(each for each in get_args(Backend) if rules_of(each).generates_text)
