"""The operator's settings, which the chart passes as TRITON_LORA_* variables."""

from pydantic_settings import BaseSettings, SettingsConfigDict

from triton_lora.api.recipe import Backend
from triton_lora.decide.observation import Defaults


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TRITON_LORA_")

    builder_image: str
    tensorrt_image: str
    tensorrt_llm_image: str = "triton-lora-tensorrt-llm-builder:latest"
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: list[str] = []
    default_backend: Backend = "tensorrt"
    tensorrt_rtx: bool = False
    llm_stand_in: bool = False

    @property
    def defaults(self) -> Defaults:
        return Defaults(self.default_backend, self.tensorrt_rtx, self.llm_stand_in)
