"""Converts a Hugging Face checkpoint for trtllm-build, and records the toolchain's versions.

This is a script for TensorRT-LLM's own Python, which may not have our package.
"""

import json
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path


def main(source: str, out: str, dtype: str, ranks: int) -> None:
    import tensorrt_llm
    from tensorrt_llm.models.modeling_utils import QuantConfig

    Path(out).mkdir()
    for rank in range(ranks):
        mapping = tensorrt_llm.Mapping(world_size=ranks, rank=rank, tp_size=ranks)
        model = tensorrt_llm.AutoModelForCausalLM.from_hugging_face(
            source, dtype, mapping=mapping, quant_config=QuantConfig()
        )
        model.save_checkpoint(out, save_config=rank == 0)
        del model  # before the next rank's weights are read
    versions = {"tensorrt-llm": tensorrt_llm.__version__}
    with suppress(metadata.PackageNotFoundError):
        versions["tensorrt"] = metadata.version("tensorrt")
    Path("versions.json").write_text(json.dumps(versions))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
