"""How a container starts Triton, which decides whether TensorRT-LLM can swap large engines."""

import re

from triton_lora.api.containers import command_line
from triton_lora.api.model import Json

_MPI = re.compile(r"\b(mpirun|mpiexec)\b(.*)", re.DOTALL)
_RANKS = re.compile(r"\s--?(?:n|np|c)[\s=]+(\S+)")
_VARIABLE = re.compile(r"\b(TRTLLM_ORCHESTRATOR\w*)=[\"']?(\w*)")
# NVIDIA's launch script runs mpirun with that many ranks, and sets the variables itself.
_LAUNCHER = "launch_triton_server.py"
_WORLD_SIZE = re.compile(r"--world_size[\s=]+(\S+)")


def orchestrates(container: Json) -> bool:
    """Whether Triton starts workers for each engine. If not, its ranks are fixed at the start."""
    line = command_line(container)
    variables = {each["name"]: each.get("value") for each in container.get("env", [])}
    variables |= dict(_VARIABLE.findall(line))
    is_on = variables.get("TRTLLM_ORCHESTRATOR") == "1"
    spawns = variables.get("TRTLLM_ORCHESTRATOR_SPAWN_PROCESSES", "1") == "1"
    if _LAUNCHER in line and "--multi-model" in line:
        is_on, spawns = True, "--disable-spawn-processes" not in line
    return is_on and spawns and _is_one_rank(line)


def _is_one_rank(line: str) -> bool:
    if _LAUNCHER in line:
        return set(_WORLD_SIZE.findall(line)) <= {"1"}
    # Without a count, mpirun starts a rank for each core. A colon begins a further program.
    mpi = _MPI.search(line)
    return mpi is None or (_RANKS.findall(mpi[2])[:1] == ["1"] and ":" not in mpi[2].split())
