"""The model folders of an adapter for an ONNX or TensorRT engine that takes factors as an input.

The adapter is an ensemble. Its model `factors` supplies them, the shared engine computes, and for
a classifier its model `head` turns the engine's hidden states into the adapter's own labels.
"""

from collections.abc import Mapping

from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.names import Member, member_model
from triton_lora.identity.signature import Signature
from triton_lora.triton.config import as_text, ensemble_config, member_config

_FOLDER_FORMAT = 2
CUDA_POOL_BYTES = 2**29
"""For the factors on their way to the engine. Triton's own 64 MiB hold no SDXL adapter."""


def member_folders(digest: str, members: Mapping[Member, Signature]) -> dict[str, ModelFolder]:
    """Returns the folders by their models' names."""
    names = {member: member_model(member, digest) for member in members}
    return {
        name: ModelFolder(
            format=_FOLDER_FORMAT, config=member_config(name, members[member]), member=member
        )
        for member, name in names.items()
    }


def ensemble_folder(
    name: str,
    digest: str,
    engine: str,
    signature: Signature,
    members: Mapping[Member, Signature],
    revision: str | None = None,
) -> ModelFolder:
    """`revision` is for a model that clients call without an alias."""

    def tensors(of: Signature) -> tuple[list[str], list[str]]:
        return [each.name for each in of.inputs], [each.name for each in of.outputs]

    steps = {member_model(member, digest): tensors(each) for member, each in members.items()}
    (sent, answered), (_, supplied) = tensors(signature), tensors(members["factors"])
    hidden, from_head = tensors(members["head"]) if "head" in members else ([], [])
    computed = [each for each in answered + hidden if each not in from_head + sent]
    steps[engine] = (sent + supplied, computed)
    config = as_text(ensemble_config(name, steps, signature, revision))
    # The file keeps the version folder, which an ensemble needs, in an object store and in Git.
    return ModelFolder(format=_FOLDER_FORMAT, config=config, texts={".keep": ""})
