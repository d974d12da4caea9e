"""Which ways of starting Triton let TensorRT-LLM hold several engines, and who says so."""

import pytest

from tests.decide.world import POOL
from tests.export.commands import exported
from tests.llm import tiny
from tests.plugin.test_doctor import pod, unwell
from triton_lora.api.pool import Builder
from triton_lora.backends.checks import BackendPool
from triton_lora.backends.tensorrt_llm.doctor import check_pool
from triton_lora.backends.tensorrt_llm.rules import orchestrates

ON = [{"name": "TRTLLM_ORCHESTRATOR", "value": "1"}]
LAUNCHER = "python3 /app/scripts/launch_triton_server.py"


@pytest.mark.parametrize(
    ("line", "env", "expected"),
    [
        ("tritonserver", ON, True),
        ("tritonserver", [], False),
        ("mpirun --allow-run-as-root -n 1 tritonserver", ON, True),
        ("mpiexec -np 1 -x TRTLLM_ORCHESTRATOR=1 tritonserver", [], True),
        ("mpirun -n 1 tritonserver", [], False),
        ("mpirun -n 12 tritonserver", ON, False),
        ("mpirun tritonserver", ON, False),
        ("mpirun -n 1 tritonserver : -n 1 tritonserver", ON, False),
        ("TRTLLM_ORCHESTRATOR_SPAWN_PROCESSES=0 tritonserver", ON, False),
        (f"{LAUNCHER} --multi-model", [], True),
        (f"{LAUNCHER} --world_size 1", ON, True),
        (f"{LAUNCHER} --world_size=2", ON, False),
        (f"{LAUNCHER} --multi-model --disable-spawn-processes", [], False),
    ],
)
def test_orchestrator_mode_is_one_rank_that_may_spawn(line, env, expected):
    assert orchestrates({"command": ["sh", "-c"], "args": [line], "env": env}) is expected


def test_an_export_with_two_engines_starts_in_orchestrator_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_LORA_LLM_STAND_IN", "1")
    base = tiny.write_base(tmp_path / "base")
    adapters = {f"a{n}": tiny.write_adapter(base, tmp_path / f"a{n}", n, False) for n in (1, 2)}

    exported(base, adapters, tmp_path / "out")

    assert orchestrates({"args": [(tmp_path / "out" / "start.sh").read_text()]})


@pytest.mark.parametrize(
    ("release", "llmapi", "env", "expected"),
    [
        ("26.07", None, ON, {}),
        ("26.07", None, [], {"LLM ranks": "warning"}),
        ("26.08", None, ON, {"LLM image": "warning"}),
        ("26.08", False, ON, {}),
        ("26.08", True, [], {}),
    ],
)
def test_doctor_warns_of_one_process_and_of_a_later_release(release, llmapi, env, expected):
    image = f"tritonserver:{release}-trtllm-python-py3"
    pool = POOL.spec.model_copy(update={"builders": [Builder(server_image=image, llmapi=llmapi)]})
    triton = pod(image=image, env=env, command=["tritonserver", "--http-thread-count=32"])

    found = unwell(check_pool(BackendPool(pool, [triton], [], 1, None)))

    assert found == expected | {"LLM delivery": "fail"}
