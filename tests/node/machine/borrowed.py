"""TEST-ONLY OVERRIDE: Triton, MinIO and the Jobs' Python come from this machine, by hostPath.

Their images cannot be pulled, and torch alone would take minutes to put into one. The operator
and the sidecar borrow nothing: they run from the Dockerfile's image.
"""

import sys
from pathlib import Path

import triton_lora


def for_servers(toolchain):
    return _volumes(toolchain.root)


def for_jobs():
    """A BaseModel's `build.podTemplate`."""
    packages = [each for each in sys.path if each.endswith("-packages")]
    source = Path(triton_lora.__file__).parents[1]
    volumes, mounts = _volumes(sys.base_prefix, sys.prefix, source, *packages)
    return {"spec": {"volumes": volumes, "containers": [{"name": "job", "volumeMounts": mounts}]}}


def _volumes(*folders):
    """Each read-only, and at the path that it has here."""
    wanted = {Path(each) for each in ("/usr", *folders)}
    outermost = sorted(each for each in wanted if wanted.isdisjoint(each.parents))
    named = {f"borrowed-{number}": str(path) for number, path in enumerate(outermost)}
    return (
        [{"name": name, "hostPath": {"path": path}} for name, path in named.items()],
        [{"name": name, "mountPath": path, "readOnly": True} for name, path in named.items()],
    )
