import subprocess
import sys
from pathlib import Path

import pytest

from triton_lora.api.adapter import AdapterStatus

UPDATES = """
from triton_lora.api.adapter import AdapterStatus
AdapterStatus().replace(pods="1/2", observed_generation=2)
AdapterStatus().replace(failur=None)
AdapterStatus().replace(pods=3)
"""


def test_a_name_that_is_no_field_is_refused():
    with pytest.raises(TypeError, match="no field failur"):
        AdapterStatus().replace(failur=None)


@pytest.mark.slow
def test_mypy_checks_the_names_and_types_of_an_update(tmp_path):
    # A file, because mypy refuses `-c` beside the `packages` of pyproject.toml.
    (tmp_path / "updates.py").write_text(UPDATES)
    command = [sys.executable, "-m", "mypy", "--no-error-summary", tmp_path / "updates.py"]
    found = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    lines = [line.split(":")[1] for line in found.stdout.splitlines() if "error" in line]
    assert lines == ["4", "5"], found.stdout + found.stderr
