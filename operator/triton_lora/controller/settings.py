"""The operator's settings, which the chart passes as TRITON_LORA_* variables."""

from typing import Annotated, Literal

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from triton_lora.api.recipe import Backend
from triton_lora.backends.registry import Defaults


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
    namespaces: list[str] = []
    """The namespaces to serve. An empty list stands for all."""
    cluster_reads: bool = True
    """Whether nodes and the namespace kube-system may be read."""
    lease_name: str = ""
    """Without it there is no leader election, and only one operator may run."""
    lease_namespace: str = "default"
    lease_seconds: Annotated[int, Field(ge=3)] = 15
    identity: str = ""
    """Must differ between any two processes that run at the same time."""
    http_host: str = ""
    """The address of the probes and the metrics. Without it, nothing listens."""
    http_port: int = 8479
    log_format: Literal["json", "text"] = "json"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    def builder_image_of(self, backend: Backend | None) -> str:
        """Returns the setting named after the backend. Each that builds on a GPU has one."""
        return str(getattr(self, f"{backend}_image".replace("-", "_")))

    @property
    def defaults(self) -> Defaults:
        return Defaults(self.default_backend, self.tensorrt_rtx, self.llm_stand_in)
