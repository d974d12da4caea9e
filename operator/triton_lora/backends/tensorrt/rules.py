"""The pure rules of the backend tensorrt."""

import re

from triton_lora.api.conditions import Failure
from triton_lora.api.pool import PoolSpec
from triton_lora.api.recipe import Target
from triton_lora.backends.interface import JobSize, Rules
from triton_lora.backends.releases import release_of
from triton_lora.identity.manifests import Artifact

_OTHER_VERSION = re.compile("not compatible with this version of TensorRT|Version tag does not")


class TensorRtRules(Rules):
    matching_builder = "a builder and its tensorrtVersion"

    def target(self, server: Target, pool: PoolSpec) -> Target:
        builder = pool.builder_for(server.image)
        return server.replace(tensorrt=builder.tensorrt_version if builder else None)

    def builder_release(self, server_image: str) -> str | None:
        return release_of(server_image)

    def build_size(self, fp32_bytes: int, served_bytes: int) -> JobSize:
        return JobSize(2**30 + 3 * served_bytes, 2 * served_bytes)

    def mismatch(self, load_error: str, artifact: Artifact) -> Failure | None:
        target, version = artifact.target, artifact.toolchain.get("tensorrt", "of another version")
        if _OTHER_VERSION.search(load_error):
            message = (
                f"The builder has TensorRT {version}, and {target.image} has another. In the "
                f"TritonPool's builders, give this image {self.matching_builder}."
            )
            return Failure(reason="TensorRtMismatch", message=message)
        if "generated on an incompatible device" in load_error:
            message = (
                "The engine was built on another GPU than this pod's "
                f"({target.gpu or 'no label'}). Label the nodes by their GPU, and check the "
                "TritonPool's targets."
            )
            return Failure(reason="GpuMismatch", message=message)
        return None


RULES = TensorRtRules()
