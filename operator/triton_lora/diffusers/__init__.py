"""From a folder of diffusion LoRAs to images: their manifests, and a pipeline that calls Triton."""

from typing import Any


def use_triton(pipeline: Any, url: str, adapter: str, **client_options: Any) -> Any:
    """Makes a diffusers pipeline generate through the adapter's served models, and returns it.

    `url` is the `host:port` of Triton's gRPC endpoint. `client_options`, such as `ssl`, go to
    tritonclient. Call it again to change the adapter.
    """
    # It loads torch, which `triton-lora manifests` does without.
    from triton_lora.diffusers.pipeline import attach

    return attach(pipeline, url, adapter, client_options)
