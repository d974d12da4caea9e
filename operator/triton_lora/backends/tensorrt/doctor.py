"""What a pool needs for the backend tensorrt."""

from triton_lora.backends.checks import BackendPool, Finding
from triton_lora.backends.releases import release_of

# Earlier images have Python 3.10, in which the builder does not install.
_OLDEST = "24.11"


def check_pool(pool: BackendPool) -> list[Finding]:
    return [
        Finding(
            "TensorRT builder",
            "fail",
            f"The builder needs release {_OLDEST} or later, and {image} is older.",
            "Upgrade Triton, or use the onnxruntime backend.",
        )
        for image in pool.images
        if (release_of(image) or _OLDEST) < _OLDEST
        and not (pool.runtime or pool.spec.builder_for(image))
    ]
