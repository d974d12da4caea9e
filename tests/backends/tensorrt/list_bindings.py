"""Prints the names and signatures in NVIDIA's TensorRT bindings, whose libraries are not here."""

import json
import re
import sys

import tensorrt_bindings


def members(owner, path, depth=0):
    for name in dir(owner):
        member = getattr(owner, name)
        if name == "__init__" or not name.startswith("_") or name == "__version__":
            doc = getattr(member, "__doc__", None) or ""
            yield f"{path}.{name}", re.findall(rf"^(?:\d+\. )?{name}\((.*)\) -> ", doc, re.M)
            if isinstance(member, type) and depth < 2:
                yield from members(member, name, depth + 1)


json.dump(dict(members(tensorrt_bindings, "trt")), sys.stdout)
