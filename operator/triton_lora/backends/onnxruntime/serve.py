"""Triton's config for a model of the backend onnxruntime."""

from triton_lora.backends.interface import ServedModel
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.triton.config import model_config_text


def model_folder(model: ServedModel) -> ModelFolder:
    given = (model.signature, model.serving, model.revision)
    return ModelFolder(config=model_config_text(model.name, "onnxruntime", *given))
