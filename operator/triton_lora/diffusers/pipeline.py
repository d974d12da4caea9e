"""Replaces the calls of a pipeline's denoiser and text encoders by calls to Triton.

Each gets a subclass with another `__call__`. Offloading hooks replace `forward` at every image,
and pipelines share their modules, so neither can hold what belongs to one pipeline.
"""

import functools
import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.clip.modeling_clip import CLIPTextModelOutput
from tritonclient.grpc import InferenceServerClient

from triton_lora.diffusers.names import PART_ENDINGS
from triton_lora.diffusers.served import DENOISER, Revision, RevisionGone, current_revisions
from triton_lora.errors import Refusal

_ATTRIBUTE, _USERS = "_triton_lora", "_triton_lora_users"
# Seconds before an image begins again. gRPC itself waits a second before it reconnects.
_PAUSES = (0, 2, 5)
_WITH_SCALE = ("cross_attention_kwargs", "joint_attention_kwargs")
_PER_ROW = ("timestep", "guidance")
_POSITIONS = ("img_ids", "txt_ids")


@dataclass(frozen=True)
class _Link:
    client: Any
    adapter: str


class _Image(NamedTuple):
    """What holds for one call of a pipeline."""

    revisions: dict[str, Revision]
    scale: float


_image: ContextVar[_Image | None] = ContextVar("image", default=None)


def attach(pipeline: Any, url: str, adapter: str, client_options: dict[str, Any]) -> Any:
    if "://" in url:
        raise _invalid("Give Triton's gRPC endpoint as host:port, as in triton:8001")
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    if denoiser is None:
        raise _invalid("The pipeline has no unet and no transformer")
    link = _Link(InferenceServerClient(url, **client_options), adapter)
    current_revisions(link.client, adapter)
    _override(pipeline, __call__=_generate, encode_prompt=_encode_prompt)
    _override(denoiser, __call__=_denoise)
    for component in PART_ENDINGS:
        if (encoder := getattr(pipeline, component, None)) is not None:
            _override(encoder, __call__=functools.partial(_encode, component))
            vars(encoder).setdefault(_USERS, {})[id(pipeline)] = link
    setattr(pipeline, _ATTRIBUTE, link)
    return pipeline


def _override(thing: Any, **methods: Callable[..., Any]) -> None:
    """Each new method is given the one that it replaces, bound, and the arguments."""
    kind = type(thing)
    if hasattr(kind, _ATTRIBUTE):
        return

    def method(original: Any, new: Callable[..., Any]) -> Any:
        @functools.wraps(original)
        def call(self: Any, *arguments: Any, **options: Any) -> Any:
            return new(original.__get__(self), arguments, options)

        return call

    members = {name: method(getattr(kind, name), new) for name, new in methods.items()}
    members |= {"__module__": kind.__module__, _ATTRIBUTE: None}
    thing.__class__ = type(kind.__name__, (kind,), members)


def _named(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    given = dict(inspect.signature(function).bind(*arguments, **options).arguments)
    more: dict[str, Any] = given.pop("kwargs", {})
    return given | more


@contextmanager
def _pinned(link: _Link, scale: float) -> Iterator[None]:
    token = _image.set(_Image(current_revisions(link.client, link.adapter), scale))
    try:
        yield
    finally:
        _image.reset(token)


def _generate(original: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Holds every step to the revisions that served when the image began."""
    given, link = _named(original, arguments, options), getattr(original.__self__, _ATTRIBUTE)
    scale = next((given[e].get("scale", 1) for e in _WITH_SCALE if given.get(e)), 1)
    generators = given.get("generator") or []
    generators = generators if isinstance(generators, list) else [generators]
    states, pauses = [each.get_state() for each in generators], list(_PAUSES)
    while True:
        try:
            with _pinned(link, scale):
                return original(*arguments, **options)
        except RevisionGone:
            if not pauses:
                raise
        time.sleep(pauses.pop(0))
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _encode_prompt(original: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if _image.get():
        return original(*arguments, **options)
    scale = _named(original, arguments, options).get("lora_scale")
    with _pinned(getattr(original.__self__, _ATTRIBUTE), 1 if scale is None else scale):
        return original(*arguments, **options)


def _denoise(original: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    model = _uncompiled(original.__self__)
    if (image := _image.get()) is None:
        raise _invalid(
            "This model is served by Triton, and was called by a pipeline that does not know. Call "
            "use_triton on each pipeline that shares it"
        )
    _require_unchanged(model)
    given = _named(type(model).forward.__get__(model), arguments, options)
    as_object = given.pop("return_dict", True)
    for name in ("added_cond_kwargs", *_WITH_SCALE):
        given |= given.pop(name, None) or {}
    scale, revision = given.pop("scale", 1.0), image.revisions[DENOISER]
    latents, taken = next(iter(given.values())), {e.name for e in revision.signature.inputs}
    tensors = {}
    for name, value in given.items():
        if value is None:
            continue
        if name not in taken:
            raise _invalid(
                f"The pipeline passes {name}, which {revision.name} does not take. Generate "
                "without ControlNet, IP-Adapter and masks, with the pipeline of the adapter's base"
            )
        value = torch.as_tensor(value).detach().float().cpu()
        if name in _PER_ROW:
            value = value.reshape(-1, 1).expand(len(latents), 1)
        elif name in _POSITIONS and value.ndim == 2:
            value = value.expand(len(latents), *value.shape)
        tensors[name] = value.numpy()
    sample = torch.from_numpy(revision.infer(tensors, scale)["out_sample"]).to(latents)
    kind = UNet2DConditionOutput if "sample" in given else Transformer2DModelOutput
    return kind(sample=sample) if as_object else (sample,)


def _uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def _require_unchanged(model: Any) -> None:
    """Refuses what a program has done to its own copy of a model, which Triton would not do."""
    if getattr(model, "peft_config", None):
        raise _invalid(
            "The pipeline has LoRAs of its own, which Triton would leave out. Call "
            "unload_lora_weights, and list them in the LoraAdapter's stack"
        )
    if any(getattr(block, "s1", None) for block in getattr(model, "up_blocks", ())):
        raise _invalid("The served UNet has no FreeU. Call disable_freeu")


class _LastStates(tuple[Any, ...]):
    """Stands for a text encoder's hidden states, of which only the last but one is served."""

    def __getitem__(self, index: Any) -> Any:
        if index != -2:
            raise _invalid("Only a text encoder's last two layers are served. Lower clip_skip")
        return super().__getitem__(0)


def _encode(
    component: str, original: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    encoder = original.__self__
    if (image := _image.get()) is None:
        # Libraries for weighted prompts call the encoder themselves.
        link, *others = vars(encoder)[_USERS].values()
        if any(each.adapter != link.adapter for each in others):
            raise _invalid(
                "Pipelines with different adapters share this encoder: use encode_prompt"
            )
        image = _Image(current_revisions(link.client, link.adapter), 1)
    if (revision := image.revisions.get(component)) is None:
        return original(*arguments, **options)
    _require_unchanged(model := _uncompiled(encoder))
    given = _named(type(model).forward.__get__(model), arguments, options)
    if given.get("attention_mask") is not None:
        raise _invalid("A served text encoder takes no attention mask")
    ids = given["input_ids"]
    answer = revision.infer({"input_ids": ids.cpu().numpy()}, image.scale)
    found = {name: torch.from_numpy(e).to(ids.device, model.dtype) for name, e in answer.items()}
    penultimate = found.pop("penultimate_hidden_state")
    kind = CLIPTextModelOutput if "text_embeds" in found else BaseModelOutputWithPooling
    return kind(**found, hidden_states=_LastStates([penultimate]))


def _invalid(message: str) -> Refusal:
    return Refusal("InvalidOptions", f"{message}.")
