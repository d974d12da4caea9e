"""The demo, from a new environment outside the checkout."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl")).as_uri()


def git_url(folder):
    # Older releases of pip take no URL without a host.
    return f"git+{ROOT.as_uri()}".replace("file://", "file://localhost")


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """One for both origins, since the dependencies are the same and take minutes to install."""
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin"


def demo_from(origin, tools, folder, *options):
    subprocess.run([tools / "pip", "uninstall", "--yes", "triton-lora-operator"], check=True)
    requirement = f"triton-lora-operator[sandbox] @ {origin(folder)}"
    subprocess.run([tools / "pip", "install", "--quiet", requirement], check=True)
    demo = subprocess.run(
        [tools / "triton-lora", "demo", *options], cwd=folder, capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr
    return demo.stdout


@pytest.mark.release
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("origin", [wheel, git_url])
def test_the_demo_runs(tools, tmp_path, origin):
    shown = demo_from(origin, tools, tmp_path)

    assert '"label":"billing"' in shown
    assert re.findall(r'refund my last payment" -> (\w+)', shown) == [
        *("billing", "retention", "retention", "billing")
    ]
    assert re.search(r"[1-9][\d,]+ requests, 0 failed", shown)


@pytest.mark.release
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("more", [[], ["--vllm"]])
def test_the_llm_demo_runs_on_a_sandbox_without_the_options_of_the_tests(tools, tmp_path, more):
    shown = demo_from(wheel, tools, tmp_path, "--llm", *more)

    assert '"text":" Billing will refund you."' in shown
    assert re.findall(r"Agent:'\s+->\s+'\s+(\w+)", shown) == ["Billing", "Stay", "Stay", "Billing"]
    assert re.search(r"[1-9][\d,]* requests, 0 failed", shown)


@pytest.mark.release
@pytest.mark.timeout(1200)
def test_the_diffusion_demo_ends_with_images(tools, tmp_path):
    shown = demo_from(wheel, tools, tmp_path, "--diffusion")

    assert shown.count("No pixel differs from diffusers' own image") == 2
    assert re.search(r"[1-9][\d,]* requests, 0 failed", shown)
