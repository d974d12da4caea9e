"""The peak memory of exporting a Flux or SD3 transformer, at two sizes over ten times apart.

    python -m benchmarks.export_memory [--models flux sd3] [--precision bf16] [--width 1280]

The bases have random weights, and are stored in bf16 as the published ones are. The memory is what
the kernel cannot drop, read 100 times a second. Its growth between the sizes is the figure to
compare with the growth of the weights in fp32, since the libraries take the rest.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import psutil

from tests.builder import tiny_models

_HEAD, _MIB, _LONGEST_SECONDS = 32, 2**20, 1800
_EXPORT = """
import sys
from pathlib import Path
from triton_lora.api.recipe import EngineSettings, Fit
from triton_lora.builder.onnx.export import export_base
base, engine = Path(sys.argv[1]), EngineSettings(precision=sys.argv[2])
export_base(base, Fit(task="diffusion-transformer"), engine, base / "out")
"""


def measure(model: str, width: int, precision: str) -> tuple[int, int]:
    """Returns the bytes of the weights in fp32, and the export's peak."""
    sizes = {"attention_head_dim": _HEAD, "num_attention_heads": width // _HEAD}
    own = {
        "flux": {"axes_dims_rope": (8, 12, 12), "num_layers": 3, "num_single_layers": 3},
        "sd3": {"caption_projection_dim": width // _HEAD * _HEAD, "num_layers": 4},
    }
    base = getattr(tiny_models, model)(**sizes, **own[model]).bfloat16()
    with tempfile.TemporaryDirectory() as folder:
        base.save_pretrained(folder)
        export = psutil.Popen([sys.executable, "-c", _EXPORT, folder, precision])
        peak, deadline = 0, time.monotonic() + _LONGEST_SECONDS
        while export.poll() is None and time.monotonic() < deadline:
            memory = export.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.01)
        if export.poll() != 0:
            export.kill()
            raise subprocess.SubprocessError("the export failed")
    return 4 * base.num_parameters(), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=["flux", "sd3"], default=["flux", "sd3"])
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--width", type=int, default=1280, help="of the larger base")
    arguments = parser.parse_args()
    print("| Base | MiB in fp32 | Peak | Larger | Peak | Growth, in fp32 copies |")
    print("|---" * 6 + "|")
    for model in arguments.models:
        widths = (round(arguments.width / 10**0.5), arguments.width)
        small, large = (measure(model, each, arguments.precision) for each in widths)
        sizes = " | ".join(f"{each / _MIB:,.0f}" for each in (*small, *large))
        print(f"| {model} | {sizes} | {(large[1] - small[1]) / (large[0] - small[0]):.2f} |")


if __name__ == "__main__":
    main()
