"""Starts the operator's process."""

import asyncio
import gc

from triton_lora.controller.runtime.fence import step_down_from_pid_1
from triton_lora.controller.settings import Settings


def run_operator(settings: Settings) -> None:
    # Before the libraries load, so that the waiting parent stays small.
    step_down_from_pid_1()
    from triton_lora.controller.runtime.logs import configure_logs
    from triton_lora.controller.runtime.process import run_process

    configure_logs(settings.log_format, settings.log_level)
    # By default the garbage collector scans every object many times a second under load.
    gc.freeze()
    gc.set_threshold(20_000)
    asyncio.run(run_process(settings))
