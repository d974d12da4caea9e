"""Calls one revision of a served model, however its adapter is updated meanwhile."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import InferInput
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from triton_lora.api.adapter import PARTS_ANNOTATION
from triton_lora.diffusers.names import PART_ENDINGS
from triton_lora.errors import Outage, Refusal
from triton_lora.triton.config import alias_target, signature_of

DENOISER = "denoiser"
SCALE = "lora_scale"
_CONFIG_SECONDS, _INFER_SECONDS = 30, 600
# Triton's answers for a model that has left, and for a replica that has.
_GONE = ("StatusCode.NOT_FOUND", "StatusCode.UNAVAILABLE")


class RevisionGone(Outage):
    """The revision has been unloaded, or the connection has moved to a replica without it."""


class Revision:
    """What an adapter's name led to when an image was begun."""

    def __init__(self, client: Any, name: str, config: Mapping[str, Any]) -> None:
        self._client, self.name = client, name
        # An export has no alias, and never changes.
        self._model = alias_target(dict(config)) or name
        self.signature = signature_of(dict(config))
        parts = config.get("parameters", {}).get(PARTS_ANNOTATION, {}).get("string_value")
        self.parts = [each.strip() for each in parts.split(",")] if parts else None

    def infer(self, tensors: Mapping[str, NDArray[Any]], scale: float) -> dict[str, NDArray[Any]]:
        """Sends the rows in as few requests as the model takes."""
        inputs = {each.name: each.datatype for each in self.signature.inputs}
        rows, step = len(next(iter(tensors.values()))), self.signature.max_batch_size
        if SCALE in inputs:
            tensors = {**tensors, SCALE: np.full((rows, 1), scale)}
        elif scale != 1:
            raise Refusal(
                "InvalidOptions",
                f"{self.name} has a fixed strength. Set scalePerRequest on its LoraAdapter, or "
                "pass no scale.",
            )
        if tensors.keys() != inputs.keys():
            raise Refusal(
                "InvalidOptions",
                f"{self.name} takes {', '.join(inputs)}, and the pipeline gives "
                f"{', '.join(tensors)}. Load the pipeline of the adapter's base.",
            )
        answers = []
        for start in range(0, rows, step):
            sent = []
            for name, datatype in inputs.items():
                values = tensors[name][start : start + step].astype(triton_to_np_dtype(datatype))
                sent.append(InferInput(name, values.shape, datatype).set_data_from_numpy(values))
            try:
                answers.append(self._client.infer(self._model, sent, client_timeout=_INFER_SECONDS))
            except InferenceServerException as error:
                if error.status() in _GONE:
                    raise RevisionGone("NotServed", f"{self.name} has left: {error}") from error
                raise
        names = (each.name for each in self.signature.outputs)
        return {name: np.concatenate([each.as_numpy(name) for each in answers]) for name in names}


def current_revisions(client: Any, adapter: str) -> dict[str, Revision]:
    """Returns the revision of each component that Triton serves for the adapter."""

    def required(name: str) -> Revision:
        if revision := _current_revision(client, name):
            return revision
        message = f"Triton does not serve {name}. Wait until its LoraAdapter is Ready."
        raise Refusal("NotServed", message)

    found = {DENOISER: required(adapter)}
    listed = found[DENOISER].parts
    for component, ending in PART_ENDINGS.items():
        # A list is complete, so a part that an earlier file left behind is not used.
        if listed and component in listed:
            found[component] = required(adapter + ending)
        elif not listed and (revision := _current_revision(client, adapter + ending)):
            found[component] = revision
    return found


def _current_revision(client: Any, name: str) -> Revision | None:
    """Returns None if the replica serves no model of this name."""
    try:
        if not client.is_model_ready(name, client_timeout=_CONFIG_SECONDS):
            return None
        config = client.get_model_config(name, as_json=True, client_timeout=_CONFIG_SECONDS)
    except InferenceServerException as error:
        raise RevisionGone(
            "NotServed",
            f"Cannot ask Triton for {name}: {error}. Check that the address is its gRPC endpoint, "
            "which usually has the port 8001.",
        ) from error
    return Revision(client, name, config["config"])
