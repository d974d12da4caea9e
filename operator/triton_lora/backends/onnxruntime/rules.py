"""The pure rules of the backend onnxruntime."""

from triton_lora.api.pool import PoolSpec
from triton_lora.api.recipe import ANY_TARGET, Target
from triton_lora.backends.interface import JobSize, Rules


class OnnxRuntimeRules(Rules):
    needs_gpu = False

    def target(self, server: Target, pool: PoolSpec) -> Target:
        return ANY_TARGET

    def build_size(self, fp32_bytes: int, served_bytes: int) -> JobSize:
        return JobSize(1.5 * fp32_bytes, served_bytes)


RULES = OnnxRuntimeRules()
