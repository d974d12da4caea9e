"""No library reports to its maker from a process of ours, unless the user asks for that."""

import subprocess
import sys

import pytest

from triton_lora import NO_REPORTS

# Nothing here opens a connection, even where the reports are on.
ASK = """
import importlib, subprocess, sys
importlib.import_module(sys.argv[1])
import hf_xet
from huggingface_hub import constants
print(constants.HF_HUB_DISABLE_TELEMETRY, hf_xet.XetConfig()["telemetry.enabled"], flush=True)
subprocess.run(["/usr/bin/env"])
"""


def started(module, **environment):
    command = [sys.executable, "-c", ASK, module]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


@pytest.mark.parametrize("module", ["triton_lora.cli.main", "triton_lora.sources.schemes.hub"])
def test_the_libraries_and_subprocesses_find_reports_switched_off(module):
    libraries, *inherited = started(module)
    assert libraries == "True False"
    assert {"ORT_DISABLE_TELEMETRY=1", "TRTLLM_NO_USAGE_STATS=1"} <= set(inherited)


def test_a_users_setting_wins():
    libraries, *inherited = started("triton_lora", **dict.fromkeys(NO_REPORTS, "0"))
    assert libraries == "False True"
    assert {f"{name}=0" for name in NO_REPORTS} <= set(inherited)
