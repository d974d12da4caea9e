"""The three kinds of artifact of a language model, built with the stand-in toolchain."""

from triton_lora.api.recipe import EngineSettings, Fit, MergeOptions, Recipe, Target
from triton_lora.backends.tensorrt_llm.engine.toolchain import toolchain_of
from triton_lora.builder import pipeline
from triton_lora.builder.bases import open_base
from triton_lora.builder.interface import BuildInputs
from triton_lora.identity.parts import NO_ADAPTER

TARGET = Target(image="triton", runtime="stand-in")
STAND_IN = toolchain_of(TARGET)


def build_merged(base, adapter, out, **settings):
    return _build(base, adapter, out, None, **settings)


def build_packed(base, adapter, out, **settings):
    return _build(base, adapter, out, "Runtime", **settings)


def build_shared(base, out, **settings):
    return _build(base, None, out, "Runtime", **settings)


def _build(base, adapter, out, mode, scale=1.0, llmapi=None, **settings):
    recipe = Recipe(
        base="base",
        adapter="adapter" if adapter else NO_ADAPTER,
        options=MergeOptions(scale=scale),
        fit=Fit(task="causal-lm"),
        engine=EngineSettings(backend="tensorrt-llm", **settings),
        mode=mode,
    )
    target = TARGET.replace(llmapi=llmapi)
    return pipeline.build(
        BuildInputs(recipe, target, open_base(base), lambda _: adapter, None), out
    )
