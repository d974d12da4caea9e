"""The cold start of an earlier commit, measured by that commit's own benchmark."""

import subprocess
import sys
import venv
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def cold_start_of(commit: str, adapters: int, folder: Path) -> list[str]:
    """Returns the cells of its row."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=_ROOT)
    subprocess.run(["tar", "--extract"], input=archive, cwd=folder, check=True)
    # The sandbox's pods run whichever code its Python finds first. The libraries are ours.
    venv.create(folder / "venv", symlinks=True)
    (packages,) = (folder / "venv").glob("lib/python*/site-packages")
    paths = [folder / "operator", *(e for e in sys.path if e.endswith("site-packages"))]
    (packages / "earlier.pth").write_text("".join(f"{each}\n" for each in paths))
    options = [f"--adapters={adapters}", "--rest=1", "--updates=1"]
    command = [folder / "venv" / "bin" / "python", "-m", "benchmarks.scale", *options]
    tables = subprocess.check_output(command, cwd=folder, text=True)
    (row,) = (line for line in tables.splitlines() if line.startswith("| Cold start"))
    return [cell.strip() for cell in row.strip("|").split("|")]
