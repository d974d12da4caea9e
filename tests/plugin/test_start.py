import subprocess
import sys


def test_the_command_starts_without_the_cluster_s_libraries():
    code = "import sys, triton_lora.cli.main; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)

    heavy = {"aiohttp", "asyncio", "boto3", "celpy", "kubernetes", "triton_lora.plugin", "yaml"}
    assert heavy & set(done.stdout.split()) == set()
