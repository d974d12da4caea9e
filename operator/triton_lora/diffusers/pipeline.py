"""Replaces the forward passes of a pipeline's denoiser and text encoders by calls to Triton."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.clip.modeling_clip import CLIPTextModelOutput
from tritonclient.grpc import InferenceServerClient

from triton_lora.diffusers.names import PART_ENDINGS
from triton_lora.diffusers.served import Revision, RevisionGone, current_revision
from triton_lora.errors import Refusal

_ATTRIBUTE = "_triton_lora"
# An image begins again if its revision leaves. Three times means that something is wrong.
_ATTEMPTS = 3
_WITH_SCALE = ("cross_attention_kwargs", "joint_attention_kwargs")
_PER_ROW = ("timestep", "guidance")
_POSITIONS = ("img_ids", "txt_ids")


@dataclass
class _Link:
    client: Any
    adapter: str
    pinned: dict[str, Revision] | None = None
    """By component, during one call of the pipeline."""
    scale: float = 1.0

    def revisions(self) -> dict[str, Revision]:
        """Returns the revision of each component that Triton serves. The denoiser's key is ""."""
        if self.pinned:
            return self.pinned
        if (denoiser := current_revision(self.client, self.adapter)) is None:
            raise _not_served(self.adapter)
        found = {"": denoiser}
        for component, ending in PART_ENDINGS.items():
            if revision := current_revision(self.client, self.adapter + ending):
                found[component] = revision
            elif component in denoiser.parts:
                raise _not_served(self.adapter + ending)
        return found


def _not_served(name: str) -> Refusal:
    return Refusal(
        "NotServed", f"Triton does not serve {name}. Wait until its LoraAdapter is Ready."
    )


def attach(pipeline: Any, url: str, adapter: str, client_options: dict[str, Any]) -> Any:
    if "://" in url:
        raise Refusal(
            "InvalidOptions", "Give Triton's gRPC endpoint as host:port, as in triton:8001."
        )
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    if denoiser is None:
        raise Refusal("InvalidOptions", "The pipeline has no unet and no transformer.")
    link = _Link(InferenceServerClient(url, **client_options), adapter)
    link.revisions()
    if not hasattr(pipeline, _ATTRIBUTE):
        _wrap_call(pipeline)
        denoiser.forward = functools.partial(_denoise, pipeline, denoiser)
        for component in PART_ENDINGS:
            if (encoder := getattr(pipeline, component, None)) is not None:
                encoder.forward = functools.partial(_encode, pipeline, component, encoder.forward)
    setattr(pipeline, _ATTRIBUTE, link)
    return pipeline


def _wrap_call(pipeline: Any) -> None:
    """Holds every step of one call to the revisions that served when it began."""
    original = type(pipeline)

    @functools.wraps(original.__call__)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        link: _Link = getattr(self, _ATTRIBUTE)
        given = inspect.signature(original.__call__).bind(self, *arguments, **options).arguments
        scale = next((given[e].get("scale", 1) for e in _WITH_SCALE if given.get(e)), 1)
        generators = given.get("generator") or []
        generators = generators if isinstance(generators, list) else [generators]
        states = [each.get_state() for each in generators]
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                link.pinned, link.scale = link.revisions(), scale
                return original.__call__(self, *arguments, **options)
            except RevisionGone:
                if attempt == _ATTEMPTS:
                    raise
                for generator, state in zip(generators, states, strict=True):
                    generator.set_state(state)
            finally:
                link.pinned, link.scale = None, 1.0
        return None

    # Python looks for __call__ on the class.
    members = {"__call__": call, "__module__": original.__module__}
    pipeline.__class__ = type(original.__name__, (original,), members)


def _denoise(pipeline: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    link: _Link = getattr(pipeline, _ATTRIBUTE)
    given = inspect.signature(type(model).forward).bind(model, *arguments, **options).arguments
    del given["self"]
    as_object = given.pop("return_dict", True)
    given |= given.pop("added_cond_kwargs", None) or {}
    for name in _WITH_SCALE:
        given |= given.pop(name, None) or {}
    scale = given.pop("scale", 1.0)
    latents, revision = next(iter(given.values())), link.revisions()[""]
    taken, tensors = {each.name for each in revision.signature.inputs}, {}
    for name, value in given.items():
        if value is None:
            continue
        if name not in taken:
            raise Refusal(
                "InvalidOptions",
                f"The pipeline passes {name}, which {link.adapter} does not take. Generate without "
                "ControlNet, IP-Adapter and masks, with the pipeline of the adapter's base.",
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


class _LastStates(tuple[Any, ...]):
    """Stands for a text encoder's hidden states, of which only the last but one is served."""

    def __getitem__(self, index: Any) -> Any:
        if index != -2:
            message = "Of the text encoder's layers only the last two are served. Lower clip_skip."
            raise Refusal("InvalidOptions", message)
        return super().__getitem__(0)


def _encode(pipeline: Any, component: str, local: Any, input_ids: Any, **options: Any) -> Any:
    link: _Link = getattr(pipeline, _ATTRIBUTE)
    if (revision := link.revisions().get(component)) is None:
        return local(input_ids, **options)
    if options.get("attention_mask") is not None:
        raise Refusal("InvalidOptions", "A served text encoder takes no attention mask.")
    encoder = getattr(pipeline, component)
    answer = revision.infer({"input_ids": input_ids.cpu().numpy()}, link.scale)
    found = {n: torch.from_numpy(e).to(input_ids.device, encoder.dtype) for n, e in answer.items()}
    penultimate = found.pop("penultimate_hidden_state")
    kind = CLIPTextModelOutput if "text_embeds" in found else BaseModelOutputWithPooling
    return kind(**found, hidden_states=_LastStates([penultimate]))
